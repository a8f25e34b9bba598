"""`itc generate` and `itc perplexity`, on a tiny checkpoint in a folder."""

import io
import re

import pytest
import torch
from support.language_models import tiny_model, tiny_seq2seq, word_tokenizer

from itc_mlir.cli.main import main

TEMPLATE = "{% for turn in messages %}w1 {{ turn.content }} {% endfor %}w2"


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", num_hidden_layers=1)


@pytest.fixture(scope="module")
def name(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    word_tokenizer(chat_template=TEMPLATE, pad_token=None).save_pretrained(folder)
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


@pytest.mark.slow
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
        (["generate", "{name}", "--prompt", "w1", "--set", "min_p"], "NAME=VALUE"),
        (["generate", "{name}", "--prompt", "w1", "--set", "min_p=2"], "min_p cannot be 2"),
        (["generate", "hf:missing", "--set", "minp=0.1"], "minp is not an option"),
        (["generate", "model.pt2", "--prompt", "w1"], "hf:org/name"),
        (["perplexity", "{name}", "missing.txt"], "cannot read missing.txt"),
    ],
)
def test_bad_arguments_get_one_clear_error(name, arguments, message, capsys):
    assert main([argument.format(name=name) for argument in arguments]) == 1
    assert re.search(f"^error: .*{message}", capsys.readouterr().err, re.MULTILINE)


def test_a_chat_with_a_saved_model_stops_at_a_text(model, name, tmp_path, capsys, monkeypatch):
    saved, options = str(tmp_path / "m.itc"), ["--system", "w5", "--max-new-tokens", "6"]
    assert main(["generate", name, "--prompt", "w7", "--save", saved, *options]) == 0
    answer = capsys.readouterr().out.strip()
    expected = model.generate(torch.tensor([[1, 5, 1, 7, 2]]), max_new_tokens=6)[0, 5:]
    assert answer.split() == [f"w{n}" for n in expected]
    monkeypatch.setattr("sys.stdin", io.StringIO("w7\r\n"))
    stop = " ".join(answer.split()[3:5])
    assert main(["generate", saved, "--tokenizer", name, "--stop", stop, *options]) == 0
    assert capsys.readouterr().out == answer.partition(stop)[0] + "\n"


def test_generate_follows_the_checkpoint_unless_told_otherwise(tmp_path, capsys):
    model, saved = tiny_model("llama", num_hidden_layers=1), str(tmp_path / "m.itc")
    model.generation_config.update(max_new_tokens=9, repetition_penalty=5.0, num_beams=2)
    words = [f"w{n}" for n in model.generate(torch.tensor([[7]]), num_beams=1)[0, 1:]]
    model.generation_config.stop_strings = [words[6]]
    model.save_pretrained(tmp_path)
    word_tokenizer(pad_token=None).save_pretrained(tmp_path)
    assert main(["generate", f"hf:{tmp_path}", "--prompt", "w7", "--save", saved]) == 1
    assert "num_beams=2" in capsys.readouterr().err
    command = ["generate", saved, f"--tokenizer=hf:{tmp_path}", "--prompt=w7", "--set=num_beams=1"]
    assert main(command) == 0
    assert capsys.readouterr().out.split() == words[:6]
    assert main([*command, "--set", "stop_strings=None"]) == 0
    assert capsys.readouterr().out.split() == words


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_takes_an_encoder_decoder(beams, tmp_path, capsys):
    (model := tiny_seq2seq("t5")).generation_config.update(num_beams=beams, repetition_penalty=3.0)
    model.save_pretrained(tmp_path)
    word_tokenizer(pad_token=None).save_pretrained(tmp_path)
    assert main(["generate", f"hf:{tmp_path}", "--prompt", "w7 w8", "--max-new-tokens", "5"]) == 0
    expected = model.generate(torch.tensor([[7, 8]]), max_new_tokens=5)[0, 1:]
    assert capsys.readouterr().out.split() == [f"w{n}" for n in expected]
