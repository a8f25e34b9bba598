"""Ops that take or give complex tensors. One that is not listed is decomposed, or refused."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch

from itc_mlir.dialects import itc
from itc_mlir.importers.graph.fourier import Complex, transform
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.torch.converters import CONVERTERS
from itc_mlir.importers.torch.converters.registry import Call
from itc_mlir.importers.torch.private import overload_of, pytree

Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}
_ON_EACH_PART = """
    alias as_strided cat clone constant_pad_nd contiguous detach expand flip gather index
    index_select mean neg permute repeat reshape resolve_conj resolve_neg roll select slice
    slice_scatter split split_with_sizes squeeze sum t transpose unbind unfold unsqueeze view
    _unsafe_view where copy _to_copy lift_fresh_copy zeros zeros_like new_zeros
""".split()  # noqa: SIM905
"""They move or add up elements, so the real and the imaginary parts never meet."""


def is_complex(leaf: Any) -> bool:
    return isinstance(leaf, Complex | complex) or (torch.is_tensor(leaf) and leaf.is_complex())


def real_part(leaf: Any) -> Any:
    """Of a fake tensor."""
    return leaf.real if is_complex(leaf) else leaf


def convert_complex(call: Call, args: Sequence[Any], kwargs: Any) -> Any:
    """None if there is no rule for the op."""
    fakes = pytree.tree_map(real_part, (list(call.results), list(call.fake_args)))
    real = replace(call, results=fakes[0], fake_args=fakes[1])
    if call.name in _RULES and "rounding_mode" not in kwargs:
        return _RULES[call.name](real, *args, **kwargs)
    if call.name not in _ON_EACH_PART or call.op not in CONVERTERS:
        return None
    refuse_if(overload_of(call.op) == "dtype", "it reads a complex tensor's bits")
    refuse_if(
        call.name == "constant_pad_nd" and any(args[2:]), "it pads with another number than 0"
    )
    refuse_if(not is_complex(call.results[0]), "it drops the imaginary part")

    def side(part: str) -> list[Value]:
        def chosen(leaf: Any) -> Any:
            # Masks and indices serve both parts.
            is_data = isinstance(leaf, Complex) or (isinstance(leaf, Value) and leaf.is_float)
            return getattr(_complex(real, leaf), part) if is_data else leaf

        given = list(args)
        if call.name in ("_to_copy", "where", "copy"):
            first = call.name == "where"
            given[first : 3 if first else 2] = [
                _complex(real, x) for x in given[first : 3 if first else 2]
            ]
        return pytree.tree_leaves(real.convert(pytree.tree_map(chosen, given), kwargs))

    return list(map(Complex, side("real"), side("imag")))


def _rule(names: str) -> Callable[[Rule], Rule]:
    return lambda rule: _RULES.update(dict.fromkeys(names.split(), rule)) or rule


def _complex(call: Call, x: Any) -> Complex:
    """In the precision of the result."""
    if isinstance(x, Complex | complex):
        return Complex(call.promote(x.real), call.promote(x.imag))  # pyright: ignore
    real = call.promote(x)
    return Complex(real, real.like(0).broadcast(real.shape))


def _whole(call: Call, z: Complex) -> Complex:
    return z.map(lambda part: part.broadcast(call.shape))


_rule("real")(lambda _, z: z.real)
_rule("imag")(lambda _, z: z.imag)
_rule("_conj conj conj_physical _conj_physical")(lambda _, z: z.conj())
_rule("view_as_real")(lambda _, z: z.pairs())
_rule("angle")(lambda _, z: z.imag.atan2(z.real))
_rule("complex")(lambda call, real, imag: _whole(call, Complex(real, imag)))


@_rule("view_as_complex")
def _view_as_complex(call: Call, x: Value) -> Complex:
    return Complex(*(x.narrow(-1, side, 1).reshape(call.shape) for side in (0, 1)))


@_rule("polar")
def _polar(call: Call, size: Value, angle: Value) -> Complex:
    return Complex(size * angle.apply(itc.CosOp), size * angle.apply(itc.SinOp))


@_rule("exp")
def _exp(call: Call, z: Complex) -> Complex:
    return _polar(call, z.real.apply(itc.ExpOp), z.imag)


@_rule("abs")
def _abs(call: Call, z: Complex) -> Value:
    """Scaled by the larger part, so that no square overflows or vanishes."""
    x, y = abs(z.real), abs(z.imag)
    larger = x.maximum(y)
    ratio = (x.minimum(y) / larger).where(x.ne(y), 1)
    size = larger * (ratio * ratio + 1).apply(itc.SqrtOp)
    return size.where(x.ne(np.inf) & y.ne(np.inf), np.inf)


@_rule("add sub")
def _add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Complex:
    factor = alpha if call.name == "add" else -alpha
    x, y = (
        _complex(call, a),
        _complex(call, b) if factor == 1 else _mul(call, _complex(call, b), factor),
    )
    return _whole(call, Complex(x.real + y.real, x.imag + y.imag))


@_rule("mul")
def _mul(call: Call, a: Any, b: Any) -> Complex:
    a, b = (a, b) if is_complex(a) else (b, a)
    if is_complex(b):
        return _complex(call, a).times(_complex(call, b))
    return _complex(call, a).map(lambda part: part * b)


@_rule("div")
def _div(call: Call, a: Any, b: Any) -> Complex:
    if not is_complex(b):
        return _complex(call, a).map(lambda part: part / b)
    size = _abs(call, b := _complex(call, b))
    direction = b.conj().map(lambda part: part / size)
    return _complex(call, a).times(direction).map(lambda part: part / size)


@_rule("mm bmm")
def _matmul(call: Call, a: Complex, b: Complex) -> Complex:
    return a.times(b, lambda x, y: x.apply(itc.MatmulOp, y))


def _along(x: Complex | Value, dim: int, kept: int | None = None) -> Complex:
    def last(part: Value) -> Value:
        return part.move_axis(dim, -1)

    moved = x.map(last) if isinstance(x, Complex) else last(x)
    return transform(moved, kept).map(lambda part: part.move_axis(-1, dim))


def _normalized(z: Complex, lengths: Sequence[int], normalization: int) -> Complex:
    """It is 0 for none, 1 for the square root of the length, and 2 for the length."""
    return z.map(lambda part: part * prod(lengths) ** (-normalization / 2)) if normalization else z


@_rule("_fft_r2c")
def _real_to_complex(call: Call, x: Value, dims: list[int], normalization: int, _: bool) -> Complex:
    z = _along(x, dims[-1], call.shape[dims[-1]])
    for dim in dims[:-1]:
        z = _along(z, dim)
    return _normalized(z, [x.shape[dim] for dim in dims], normalization)


@_rule("_fft_c2c")
def _complex_to_complex(
    call: Call, z: Complex, dims: list[int], normalization: int, is_forward: bool
) -> Complex:
    z = z if is_forward else z.conj()
    for dim in dims:
        z = _along(z, dim)
    z = z if is_forward else z.conj()
    return _normalized(z, [call.shape[dim] for dim in dims], normalization)


@_rule("_fft_c2r")
def _complex_to_real(
    call: Call, z: Complex, dims: list[int], normalization: int, size: int
) -> Value:
    """Each term stands for its mirror image too, except the first and any middle one."""
    last, count = dims[-1], int(size) // 2 + 1
    z = _complex_to_complex(call, z, dims[:-1], 0, False)
    weights = z.real.like(np.where(np.arange(count) * 2 % size, 2, 1)).along(last, z.real.rank)
    z = z.map(lambda part: (part.narrow(last, 0, count) * weights).pad(last, 0, size - count))
    return _normalized(_along(z.conj(), last), [call.shape[d] for d in dims], normalization).real
