"""Models whose axes vary, on every path: interpreted, as linalg, native, and in other tools."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from distributed import LocalCluster
from support.external_tools import mlir_opt, needs_mlir_opt, run_in_iree
from support.hard_cases import CASES, Net
from support.onnx_files import exported, onnx, run_onnx
from support.small_models import cnn, encoder
from torch import nn

import itc_mlir as itc
from examples import embed_folder
from itc_mlir.dialects.itc import AttentionOp
from itc_mlir.dialects.module import input_types
from itc_mlir.dialects.types import shape_of
from itc_mlir.dialects.varying import axes_of
from itc_mlir.importers.torch.probes import verification_calls
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.verification import run_eager, verify_call
from itc_mlir.support.arrays import as_array, as_tensor
from tools import random_graphs
from tools.guard_pages import Guarded
from tools.zoo.check import LOWEST_SQNR_DB, check
from tools.zoo.models import ZOO

R = torch.randn


def assert_paths_agree(model, module, calls):
    lowered = module.clone()
    itc.run_pipeline(lowered, "default-pipeline")
    native = Guarded(lowered.clone())
    itc.run_pipeline(lowered, "convert-itc-to-linalg")
    for inputs in calls:
        call, arrays = Arguments.of(inputs, {}), [as_array(x) for x in inputs]
        try:
            expected = run_eager(model, call)
        except itc.InputError:  # It holds indices, which the cut has put out of range.
            continue
        expected = [x for x in torch.utils._pytree.tree_leaves(expected) if torch.is_tensor(x)]
        flat = Net(
            lambda _, *xs: [
                y for y in torch.utils._pytree.tree_leaves(model(*xs)) if torch.is_tensor(y)
            ]
        )
        for results in (
            itc.interpret(module, *arrays),
            itc.interpret(lowered, *arrays),
            native(*arrays),
        ):
            verify_call(flat, call, list(map(as_tensor, results)), expected)


@pytest.mark.filterwarnings("ignore:axis")
@pytest.mark.sampled(12)
@pytest.mark.parametrize("name", CASES)
def test_hard_cases(name):
    model, inputs = CASES[name]()
    module = itc.import_torch(model, inputs, dynamic=True)
    shapes = [*map(shape_of, input_types(module))]
    others = [args for args, _ in verification_calls(axes_of(module), shapes, (inputs, {}))]
    assert_paths_agree(model, module, [inputs, *others])


def resize(**options):
    return lambda x: F.interpolate(x, **options)


OPS = {
    "nearest": resize(scale_factor=1.5),
    "nearest to a size": resize(size=(7, 10), mode="nearest-exact"),
    "bilinear": resize(scale_factor=2, mode="bilinear"),
    "aligned": lambda x: F.interpolate(
        x[..., :1, :], size=x.shape[2:], mode="bilinear", align_corners=True
    ),
    "bicubic": resize(size=(5, 9), mode="bicubic"),
    "pads": lambda x: [
        F.pad(x, (2, 1, -1, 1), mode) for mode in ("reflect", "replicate", "circular", "constant")
    ],
    "pad to a multiple": lambda x: F.pad(x, (0, -x.shape[3] % 4)),
    "windows": lambda x: x.unflatten(3, (-1, 2)).amax(4),
    "pools": lambda x: [
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(x, 3),
        F.adaptive_max_pool2d(x, 1),
    ],
    "transposed": lambda x: F.conv_transpose2d(
        x, torch.linspace(-1, 1, 96).view(3, 2, 4, 4), stride=2, padding=1
    ),
    "moves": lambda x: [
        x.flip(2),
        x.roll(-1, 3),
        x.unfold(3, 2, 1),
        x[:, :, -2:, 1::2],
        x[..., -1],
        x.tril(),
        x.repeat(1, 1, 2, 1),
    ],
    "statistics": lambda x: [
        x.var(3),
        x.cumsum(2),
        x.cummax(3).values,
        x.argmax(2),
        F.group_norm(x, 1),
        x.logsumexp(3),
    ],
    "numbers": lambda x: (
        x / x.shape[2] * x.shape[3] ** -0.5 + (torch.arange(1, x.shape[3] + 1) < x.shape[2])
    ),
    "indexing": lambda x: [
        x.gather(3, x.argmin(3, keepdim=True)),
        x.scatter_add(3, (x > 0).long(), x),
        x @ torch.eye(x.shape[3]),
    ],
}


@pytest.mark.filterwarnings("error:axis")
@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", OPS)
def test_ops_that_would_hold_a_table_of_the_shape(name):
    model, axes = Net(lambda _, x: OPS[name](x)).eval(), {0: "n", 2: "height", 3: "width"}
    module = itc.import_torch(model, R(2, 3, 6, 8), dynamic=([axes],))
    assert_paths_agree(model, module, [(R(1, 3, 5, 4),), (R(3, 3, 17, 22),)])


@pytest.mark.parametrize("first", range(0, 200, 10))
@pytest.mark.slow
def test_random_graphs(first):
    assert random_graphs.check_varying(range(first, first + 10)) >= 3


@pytest.mark.filterwarnings("error:axis")
@pytest.mark.sampled(15)
@pytest.mark.parametrize("name", ZOO)
def test_a_saved_zoo_model_agrees_on_unseen_shapes(name):
    assert check(ZOO[name], small=True, dynamic=True).sqnr_db >= LOWEST_SQNR_DB


def test_a_decoders_mask_is_still_known_to_be_causal():
    entry = ZOO["smollm2-135m"]
    module = itc.import_torch(entry.model(True)[0], (), entry.draw_inputs(True), dynamic=True)
    itc.run_pipeline(module, "simplify")
    layers = [op for op in module.walk() if isinstance(op, AttentionOp)]
    assert layers and all(op.causal is not None for op in layers)


def recurrent():
    net = nn.LSTM(6, 9, batch_first=True, bidirectional=True)
    return Net(lambda m, x: m.gru(m.net(x)[0])[0], net=net, gru=nn.GRU(18, 5)).eval(), R(2, 4, 6)


EXPORTS = [(cnn, (2, 3, 11, 30)), (encoder, (3, 1, 24)), (recurrent, (3, 7, 6))]


@needs_mlir_opt
@pytest.mark.sampled(3)
@pytest.mark.parametrize(("build", "shape"), EXPORTS)
def test_mlir_opt_and_iree_run_the_export(build, shape, tmp_path):
    (model, example), x, path = build(), R(shape), tmp_path / "model.mlir"
    itc.export(module := itc.import_torch(model, example, dynamic=True), path)
    assert "tensor<?x" in path.read_text() and "itc.dims" not in path.read_text()
    (got,) = run_in_iree(mlir_opt(path), module, x)
    np.testing.assert_allclose(got, model(x).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("build", "shape"), EXPORTS)
def test_onnx_has_named_axes(build, shape, tmp_path):
    (model, example), x = build(), R(shape)
    path = exported(itc.import_torch(model, example, dynamic=True), tmp_path)
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_param.endswith("_0")
    np.testing.assert_allclose(run_onnx(path, x)[0], model(x).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_example_embeds_a_folder_here_and_on_a_cluster(tmp_path):
    words, encoder_folder = (
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"],
        tmp_path / "bert",
    )
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).eval()
    tokenizer.save_pretrained(encoder_folder), bert.save_pretrained(encoder_folder)
    texts = ["a b c d e f a", "b", "c d a", "e f", ""]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.TXT").write_text(text + "\r\n", "utf-8-sig")
    encoded = tokenizer(texts, padding=True, return_tensors="pt")
    expected = embed_folder.Embedder(bert)(encoded["input_ids"], encoded["attention_mask"]).detach()
    options = [
        str(tmp_path),
        "-o",
        str(tmp_path / "e.npz"),
        "--model",
        str(encoder_folder),
        "--batch",
        "2",
    ]
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        for extra in ([], ["--scheduler", cluster.scheduler_address]):
            embed_folder.main(options + extra)
            np.testing.assert_allclose(
                np.load(tmp_path / "e.npz")["embeddings"], expected, atol=1e-5
            )
