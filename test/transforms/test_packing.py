"""A packed batch gives what the padded one gives, for any mask."""

import pytest
import torch
import transformers
from support.hard_cases import Net
from support.pipelines import TEXTS, checkpoint

import itc_mlir as itc
from itc_mlir.pytorch.pooling import pools_through_mask
from itc_mlir.support.errors import ExecutionError

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 50}
SIZES |= {"num_hidden_layers": 2, "initializer_range": 0.3, "pad_token_id": 0}
READERS = {
    "first": lambda hidden, mask: hidden[:, 0],
    "mean": lambda hidden, mask: (hidden * mask[..., None]).sum(1),
    "max": lambda hidden, mask: hidden.masked_fill(mask[..., None] == 0, -9).amax(1),
    "padding": lambda hidden, mask: (hidden * (1 - mask[..., None])).sum(1),
    "all": lambda hidden, mask: hidden.mean(1),
}
slow = pytest.mark.slow


def masks(length):
    """Padded on the right, whole, of one token, empty, padded on the left, and with holes."""
    at = torch.arange(length)
    rows = at < length // 2, at >= 0, at < 1, at < 0, at > length // 2, (at % 3 == 1) & (at < 20)
    return torch.stack(rows).long()


def compiled(name, attention, reader, **options):
    torch.manual_seed(0)
    more = {"local_attention": 8} if name == "modernbert" else {"use_cache": False}
    config = transformers.AutoConfig.for_model(name, **SIZES, **more)
    inner = transformers.AutoModel.from_config(config, attn_implementation=attention)

    def forward(m, ids, mask):
        return READERS[reader](m.inner(input_ids=ids, attention_mask=mask)[0], mask)

    model, example = Net(forward, inner=inner).eval(), (torch.randint(50, (6, 9)), masks(9))
    return model, itc.compile(model, example, dynamic=True, **options)


def is_packed(executable):
    return bool(executable.program.axes.bounds)


@pytest.mark.parametrize(
    ("name", "attention", "reader"),
    [
        ("bert", "sdpa", "mean"),
        ("bert", "eager", "first"),
        *(pytest.param("bert", "sdpa", one, marks=slow) for one in ("max", "padding", "all")),
        pytest.param("roberta", "sdpa", "first", marks=slow),
        pytest.param("mpnet", "eager", "mean", marks=slow),
        pytest.param("modernbert", "sdpa", "mean", marks=slow),
        pytest.param("modernbert", "eager", "first", marks=slow),
        pytest.param("llama", "sdpa", "mean", marks=slow),
    ],
)
@torch.no_grad()
def test_any_mask_gives_eager_results(name, attention, reader):
    model, fast = compiled(name, attention, reader)
    assert is_packed(fast.executable) == (reader != "all")
    for length in 2, 37, 170:
        ids, mask = torch.randint(50, (6, length)), masks(length)
        for rows in slice(None), slice(1):
            inputs = ids[rows], mask[rows]
            torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=1e-3, atol=1e-3)
    ids[0, -1] = 50
    with pytest.raises(ExecutionError, match="out of range"):
        fast(ids, mask)


@slow
@pytest.mark.parametrize("preset", ["w8a8-dynamic", "w4a8-dynamic", "bf16"])
def test_a_quantized_sequence_gives_what_it_gives_alone(preset):
    _, fast = compiled("bert", "sdpa", "mean", quantize=preset)
    assert is_packed(fast.executable)
    ids, mask = torch.randint(50, (6, 40)), masks(40)
    torch.testing.assert_close(fast(ids, mask)[:1], fast(ids[:1, :20], mask[:1, :20]))


def test_encode_is_packed_only_where_nothing_else_sees_the_padding(tmp_path):
    model = checkpoint("embed", tmp_path)
    fast = itc.accelerate(model, dump_dir=(dump := tmp_path / "dump"))
    for _ in range(2):
        got, expected = (one.encode(TEXTS, convert_to_tensor=True) for one in (fast, model))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert "itc.packed_attention" in (dump / "1" / "03-fused.mlir").read_text()

    seen = []
    model[1].register_forward_pre_hook(lambda _, x: seen.append(x[0]["token_embeddings"]))
    for one in fast, fast, model:
        one.encode(TEXTS)
    torch.testing.assert_close(seen[1], seen[2], rtol=1e-4, atol=1e-4)


def attended(m, x, mask):
    heads = m.linear(x)[:, None]
    scores = (heads @ heads.mT).masked_fill(mask == 0, -torch.inf)
    return x + (scores.softmax(-1) @ heads)[:, 0]


def plus(term):
    def forward(m, ids, mask):
        return attended(m, m.table(ids) + term(m, *ids.shape), mask[:, None, None])[:, 0]

    return forward


def read_after_each_layer(m, ids, mask):
    hidden = attended(m, m.table(ids), mask[:, None, None])
    first = hidden[:, 0].tanh()
    return first + READERS["mean"](attended(m, hidden, mask[:, None, None]), mask)


CORNERS = {
    "two_readers": read_after_each_layer,
    "count": plus(lambda m, b, t: torch.arange(b * t).view(b, t, 1) / 99),
    "slice": plus(lambda m, b, t: m.table.weight.view(10, 40, 8)[:b, :t]),
    "blind_queries": lambda m, ids, mask: READERS["mean"](
        attended(m, m.table(ids), mask[:, None, None] * mask[:, None, :, None]), mask
    ),
    "infinite_last_token": lambda m, ids, mask: (
        (attended(m, m.table(ids), mask[:, None, None]) / (ids != 7)[..., None]) * mask[..., None]
    ),
}


@pytest.mark.parametrize("name", CORNERS)
@pytest.mark.sampled(2)
@torch.no_grad()
def test_corners(name):
    torch.manual_seed(0)
    parts = {"table": torch.nn.Embedding(400, 8), "linear": torch.nn.Linear(8, 8)}
    model, ids = Net(CORNERS[name], **parts).eval(), torch.randint(8, 400, (3, 12))
    fast = itc.compile(model, (ids, torch.ones_like(ids)), dynamic=True)
    assert is_packed(fast.executable)
    ids[0, 5], mask = 7, masks(12)[:3]
    got, expected = fast(ids, mask), model(ids, mask)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    work = [
        sum(x.multiply_adds for x in itc.profile(fast, (ids, m), seconds=0.01).kernels)
        for m in (mask, mask * 0 + 1)
    ]
    assert (work[0] < work[1]) == (name != "blind_queries")


def test_a_patched_pooling_sees_the_padding(tmp_path, monkeypatch):
    def unmasked(self, features):
        return features | {"sentence_embedding": features["token_embeddings"].mean(1)}

    model = checkpoint("embed", tmp_path)
    assert pools_through_mask(model)
    monkeypatch.setattr(type(model[1]), "forward", unmasked)
    assert not pools_through_mask(model)
