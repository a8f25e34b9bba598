"""A saved pipeline gives what the checkpoint's own library gives."""

from pathlib import Path

import msgspec
import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from support.pipelines import TEXTS, checkpoint, greedy_chat
from tokenizers import Tokenizer, decoders, models

import itc_mlir as itc
from itc_mlir.runtime import load
from itc_mlir.runtime.artifact import Artifact, read_artifact, write_artifact
from itc_mlir.runtime.pipelines.answers import AnswerText
from itc_mlir.runtime.pipelines.templates import render
from itc_mlir.support.targets import TARGETS, missing_features

DATA = Path(__file__).parents[1] / "runtime/data"
PAIRS = [(query, text) for query in (TEXTS[0], TEXTS[4], "") for text in TEXTS]


def require_same(task, pipeline, original):
    if task == "embed":
        for name in None, "query":
            expected = original.encode(TEXTS, prompt_name=name)
            np.testing.assert_allclose(pipeline.encode(TEXTS, name), expected, atol=1e-4)
    elif task == "rerank":
        np.testing.assert_allclose(pipeline.score(PAIRS), original.predict(PAIRS), atol=1e-4)
    else:
        for text in TEXTS:
            turns = [{"role": "user", "content": text}]
            assert pipeline.chat(turns, 24) == greedy_chat(*original, turns, 24)


@pytest.mark.parametrize("task", ["embed", "rerank", "generate"])
def test_results_are_the_librarys(folder, originals, task):
    require_same(task, load(folder / f"{task}.itc"), originals[task])


@pytest.mark.skipif(bool(missing_features(TARGETS["avx2"])), reason="the files hold AVX2 code")
@pytest.mark.parametrize("task", ["embed", "rerank", "generate"])
def test_version_1_still_loads(task, tmp_path):
    require_same(task, load(DATA / f"{task}_pipeline_1.itc"), checkpoint(task, tmp_path))


def test_one_text_and_none(folder, originals):
    embedder = load(folder / "embed.itc")
    assert (embedder.encode("A text.").shape, embedder.encode([]).shape) == ((16,), (0, 16))


@pytest.mark.parametrize(
    ("task", "method", "arguments", "message"),
    [
        ("embed", "encode", [["a", 3]], "text 1 must be a string"),
        ("embed", "encode", [["\ud800"]], "text 0 is not valid Unicode"),
        ("embed", "encode", [["a"], "qery"], "prompt_name must be one of"),
        ("rerank", "score", [["ab"]], "pair 0 must be a query and a passage"),
        ("generate", "chat", [[{"role": "user"}]], "the content of message 0"),
        ("generate", "chat", [[{"role": "user", "content": "refuse"}]], "template refuses.*No"),
        ("generate", "chat", [[{"role": "user", "content": "x" * 3000}]], "max_length is 2048"),
    ],
)
def test_bad_input_is_refused(folder, originals, task, method, arguments, message):
    with pytest.raises(itc.InputError, match=message):
        getattr(load(folder / f"{task}.itc"), method)(*arguments)


def test_a_damaged_pipeline_is_refused(folder, originals, tmp_path):
    whole, path = read_artifact(folder / "embed.itc"), tmp_path / "damaged.itc"
    for change, message in ({"tokenizer": "{"}, "tokenizer"), ({"version": 2}, "version 2"):
        write_artifact(path, Artifact(whole.kind, whole.executables, whole.metadata | change))
        with pytest.raises(itc.FormatError, match=message):
            load(path)
    data = (folder / "embed.itc").read_bytes()
    word = msgspec.json.encode("query: ")
    for damaged in data[:-100], data.replace(word, word.upper()):
        path.write_bytes(damaged)
        with pytest.raises(itc.FormatError):
            load(path)


def test_an_embedder_is_not_taken_for_a_reranker(folder, originals):
    with pytest.raises(itc.InputError, match="no trained classifier"):
        itc.compile_pipeline(folder / "embed", "rerank")


def test_a_template_cannot_leave_the_sandbox():
    with pytest.raises(itc.InputError, match="unsafe"):
        render("{{ messages.__class__.__mro__ }}", [], {})


def test_text_is_held_back_only_while_it_may_begin_a_stop(folder, originals):
    tokenizer = load(folder / "generate.itc").tokenizer
    text = AnswerText(tokenizer, ["abc"])
    pieces = [text.add(n) for n in tokenizer.encode("xabé abc", add_special_tokens=False).ids]
    assert [*pieces, text.finish()] == ["x", "", "", "", "abé", " ", "", "", "", ""]


def test_a_tokenizer_with_byte_tokens_keeps_its_spaces_and_survives_a_broken_character():
    words = ["▁Paris", "<0x0A>", "<0xF0>", "<0x9F>", "▁is", "a"]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    parts = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*parts, decoders.Strip(" ", 1, 0)])
    for goes_on in False, True:
        text = AnswerText(tokenizer, goes_on=goes_on)
        assert (
            "".join([*map(text.add, range(5)), text.finish()]) == " " * goes_on + "Paris\n\ufffd is"
        )


def test_long_pairs_are_cut_as_the_library_cuts_them_and_keep_little(folder, originals):
    reranker, lengths = load(folder / "rerank.itc"), (0, 20, 33, 62, 63, 64, 65, 66, 300)
    pairs = [(("abcdefg" * 50)[:m], ("hij" * 100)[:n]) for m in lengths for n in lengths]
    for pair, ours in zip(pairs, reranker.tokenize(pairs), strict=True):
        theirs = originals["rerank"].preprocess([pair])
        assert [ours.ids, ours.type_ids] == [
            theirs[x][0].tolist() for x in ("input_ids", "token_type_ids")
        ]
    assert len(reranker.tokenize([("a" * 3000, "b" * 3000)])[0].overflowing) < 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("embed", "sentence-transformers/all-MiniLM-L6-v2"),
        ("embed", "intfloat/e5-small-v2"),
        ("embed", "sentence-transformers/all-mpnet-base-v2"),
        ("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"),
        ("generate", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_trained_checkpoints(task, name, tmp_path):
    texts = [*TEXTS, "Far too long. " * 300]
    if task == "generate":
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        original = model, transformers.AutoTokenizer.from_pretrained(name)
    itc.compile_pipeline(name, task).save(tmp_path / "p.itc")
    pipeline = load(tmp_path / "p.itc")
    if task == "embed":
        expected = SentenceTransformer(name).encode(texts)
        np.testing.assert_allclose(pipeline.encode(texts), expected, atol=1e-5)
    elif task == "rerank":
        pairs = [(query, text) for query in texts[::3] for text in texts]
        np.testing.assert_allclose(
            pipeline.score(pairs), CrossEncoder(name).predict(pairs), atol=1e-3
        )
    else:
        require_same(task, pipeline, original)
