import pytest
import torch
from torch import nn

import itc_mlir as itc
from itc_mlir.ir.storage import parse


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x)
        return self.second(hidden.relu()) @ hidden.T, hidden


def test_a_compile_says_why_a_layer_is_not_fused_even_with_a_warm_cache():
    model, x = Model().eval(), torch.randn(4, 8)
    itc.compile(model, (x,))
    with itc.remarks() as remarks:
        itc.compile(model, (x,))
    (remark,) = (one for one in remarks if one.module == "first")
    assert "is not fused: it has several readers" in remark.message
    assert str(remark).startswith(f"{remark.file}:{remark.line}: remark: itc.linear in first ")


def test_quantization_says_why_a_layer_stays_in_float():
    module = itc.import_torch(Model().eval(), (x := torch.randn(4, 8),))
    with itc.remarks() as remarks:
        itc.quantize(module, itc.Recipe("w8a8", [{"module": "second", "float": True}]), [x])
    assert [remark.text for remark in remarks] == [
        "itc.linear in second stays in float: the recipe leaves the layer second in float",
        "itc.matmul stays in float: it has no constant weight matrix",
    ]


@pytest.mark.parametrize("use", [itc.compile, itc.interpret, lambda m: itc.export(m, "unused")])
def test_what_needs_the_values_of_a_parameter_names_it(use):
    module = parse(
        """func.func @main() -> tensor<2xf32> {
          %w = itc.parameter "gain" : tensor<2xf32>
          return %w : tensor<2xf32>
        }"""
    )
    with pytest.raises(itc.FormatError, match="'gain' has no values"):
        use(module)
