"""New tensors, copies and casts."""

from typing import Any

from itc_mlir.dialects.types import BOOL, F64, FLOATS, I64
from itc_mlir.importers.graph.control import require, require_margin
from itc_mlir.importers.graph.values import Operand, Value
from itc_mlir.importers.torch.converters.registry import Call, converts
from itc_mlir.importers.torch.numbers import SizeTest
from itc_mlir.importers.torch.tensors import computed_array


@converts("alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg")
@converts("alias_copy detach_copy prims::view_of prims::clone")
def identity(call: Call, x: Value) -> Value:
    return x


@converts("to.dtype to.dtype_layout to.device to.other _to_copy type_as")
@converts("prims::convert_element_type")
def cast(call: Call, x: Value, *_placement: Any, copy: bool = False) -> Value:
    dtype = call.results[0].dtype
    return x if dtype == call.fake_args[0].dtype else call.rounded(x, dtype)


@converts("copy")
def copy(call: Call, _destination: Value, source: Value, _non_blocking: bool) -> Value:
    dtype = call.results[0].dtype
    value = source if dtype == call.fake_args[1].dtype else call.rounded(source, dtype)
    return value.broadcast(call.shape)


def _filled(call: Call, fill: Operand) -> Value:
    return call.rounded(fill, call.results[0].dtype).broadcast(call.shape)


@converts("zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty")
@converts("empty_strided new_empty_strided empty_permuted")
def zeros(call: Call, *_shape: Any) -> Value:
    return _filled(call, 0)


@converts("ones ones_like new_ones")
def ones(call: Call, *_shape: Any) -> Value:
    return _filled(call, 1)


@converts("full full_like new_full scalar_tensor fill.Scalar fill.Tensor")
def full(call: Call, *shape_then_fill: Any) -> Value:
    return _filled(call, shape_then_fill[-1])


@converts("arange arange.start arange.start_step linspace logspace eye eye.m")
@converts("tril_indices triu_indices fft_fftfreq fft_rfftfreq prims::iota")
@converts("bartlett_window blackman_window hamming_window hann_window kaiser_window")
@converts("bartlett_window.periodic blackman_window.periodic hamming_window.periodic")
@converts("hann_window.periodic kaiser_window.periodic kaiser_window.beta")
def table(call: Call, *numbers: Any, **named: Any) -> Value:
    """An op on fixed numbers alone runs now, in PyTorch."""
    if call.symbols and call.name in ("arange", "iota"):
        start, _, step = (0, 0, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
        steps = call.builder.arange(call.shape[0]).cast(F64 if call.dtype in FLOATS else I64)
        start, step = named.get("start", start), named.get("step", step)
        return call.rounded((steps if step == 1 else steps * step) + start, call.results[0].dtype)
    if call.symbols and call.name == "eye":
        rows, columns = map(call.builder.arange, call.shape)
        return call.promote(rows.along(0, 2).eq(columns))
    call.require_fixed_sizes()
    keywords = {**call.fake_kwargs, "dtype": call.results[0].dtype}
    return call.builder.constant(computed_array(call.op(*call.fake_args, **keywords), copy=False))


@converts("_assert_async _assert_async.msg _assert_scalar")
def assertion(call: Call, condition: Value | SizeTest, message: str = "") -> None:
    failure = f"a check of the model failed: {message}".removesuffix(": ")
    if isinstance(condition, SizeTest):
        require_margin(call.builder, condition.margin(), failure)
        condition.establish()
    else:
        require(call.builder.value(condition, BOOL), failure)
