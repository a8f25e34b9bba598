"""`itc generate` and `itc perplexity`, on a tiny checkpoint in a folder."""

import re

import pytest
import torch
from support.language_models import VOCABULARY, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from itc_mlir.cli.main import main

TEMPLATE = "{% for turn in messages %}w1 {{ turn.content }} {% endfor %}w2"


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", num_hidden_layers=1)


@pytest.fixture(scope="module")
def name(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    model.save_pretrained(folder)
    return f"hf:{folder}"


def test_generate_holds_a_conversation_until_the_cache_is_full(model, name, capsys):
    limits = ["--max-new-tokens", "4", "--max-length", "14"]
    assert main(["generate", name, "--prompt", "w7 w8", "--prompt", "w9", *limits]) == 0
    first = model.generate(torch.tensor([[1, 7, 8, 2]]), max_new_tokens=4)[0, 4:].tolist()
    second = model.generate(torch.tensor([[1, 7, 8, 1, *first, 1, 9, 2]]), max_length=14)[0, 11:]
    out, err = capsys.readouterr()
    assert out.splitlines() == [" ".join(f"w{n}" for n in answer) for answer in (first, second)]
    assert re.search(r"4 new at [\d.]+ tokens/s\n.*3 new.*\n.*the cache is full", err)


def test_perplexity_measures_the_quantized_model(model, name, tmp_path, capsys):
    ids, text = torch.arange(3, 43)[None], tmp_path / "text.txt"
    text.write_text(" ".join(f"w{n}" for n in ids[0]))
    assert main(["perplexity", name, str(text), "--quantize=w8a16", f"--calibration={text}"]) == 0
    measured = float(capsys.readouterr().out.split()[1])
    assert measured == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "{name}", "--prompt", ""], "the prompt is empty"),
        (["generate", "{name}", "--prompt", "w1", "--top-p", "7"], "top_p"),
        (["generate", "model.pt2", "--prompt", "w1"], "hf:org/name"),
        (["perplexity", "{name}", "missing.txt"], "cannot read missing.txt"),
    ],
)
def test_bad_arguments_get_one_clear_error(name, arguments, message, capsys):
    assert main([argument.format(name=name) for argument in arguments]) == 1
    assert re.search(f"^error: .*{message}", capsys.readouterr().err, re.MULTILINE)
