"""Check a compiled model's results against eager PyTorch's.

Most results pass a plain tolerance. The rest may still be right: cancellation, a near tie or a
threshold can turn one rounding into a large difference. So eager runs again with rounding-sized
noise in every operand, and an element may differ by as much as that noise moves it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from itc_mlir.importers.torch.examples import as_real, eager_result
from itc_mlir.importers.torch.private import name_of, pytree, schema_of
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.watching import Watcher
from itc_mlir.support.errors import InputError, MismatchError

_TOLERANCE = 5e-4
_FLOOR = 1e-6
_RANKINGS = ("topk", "sort", "kthvalue", "median", "nanmedian")
_NOISY_RUNS = 16
_NOISE_ULPS = 8
_NOISE_MARGIN = 4
_LARGEST_EXACT_INTEGER = 256

NamedTensors = dict[str, Tensor]


def run_eager(model: torch.nn.Module, call: Arguments) -> Any:
    return eager_result(model, *call.unflattened())


def named_tensors(result: Any) -> NamedTensors:
    leaves, _ = pytree.tree_flatten_with_path(result)
    return {
        f"output{pytree.keystr(path)}": as_real(x) for path, x in leaves if isinstance(x, Tensor)
    }


def verify_call(model: torch.nn.Module, call: Arguments, result: Any, eager: Any = None) -> None:
    """Raise MismatchError unless `result` is the model's `eager` one, but for rounding."""
    eager = run_eager(model, call) if eager is None else eager
    expected, got = named_tensors(eager), named_tensors(result)
    _refuse(_type_faults(expected, got))
    doubts = [_Comparison(name, expected[name], got[name]) for name in expected]
    for run in range(_NOISY_RUNS):
        doubts = [comparison for comparison in doubts if comparison.wrong.any()]
        if not doubts:
            return
        # Runs come in opposite pairs, so that both sides of every threshold are tried.
        try:
            with _RoundingNoise(seed=run // 2, sign=(-1) ** run):
                noisy = named_tensors(run_eager(model, call))
        except InputError:  # The noise has pushed an index out of its range, say.
            continue
        for comparison in doubts:
            comparison.excuse(noisy[comparison.name])
    if faults := [comparison.fault() for comparison in doubts if comparison.wrong.any()]:
        with _TieFinder() as ties:
            run_eager(model, call)
        _refuse(faults, ties.hint)


def _type_faults(expected: NamedTensors, got: NamedTensors) -> list[str]:
    if expected.keys() != got.keys():
        return [f"the outputs are {list(got)}, but eager gives {list(expected)}"]
    return [
        f"{name} is {_type(got[name])}, but eager gives {_type(expected[name])}"
        for name in expected
        if _type(got[name]) != _type(expected[name])
    ]


def _type(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _refuse(faults: Sequence[str], hint: str = "") -> None:
    if faults:
        raise MismatchError(
            "the compiled model disagrees with eager PyTorch\n"
            + "".join(f"  {fault}\n" for fault in faults)
            + f"hint: {hint or 'unless the model is random or keeps state, this is a fault in ITC'}"
            "; verify=False skips the check"
        )


class _TieFinder(Watcher):
    hint = ""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if name_of(func) in _RANKINGS and isinstance(result, tuple):
            x, chosen = args[0], result[0]
            values, counts = x.unique(return_counts=True)
            if torch.isin(chosen, values[counts > 1]).any():
                self.hint = (
                    f"{name_of(func)} has a tie among equal values, where PyTorch leaves the index "
                    "open and ITC takes the first; try an example without ties"
                )
        return result


class _Comparison:
    """One output, and which of its elements are wrong as far as is known."""

    def __init__(self, name: str, expected: Tensor, got: Tensor) -> None:
        self.name, self._expected, self._got = name, expected, got
        self._distance = self._distance_to(got)
        self.wrong = self._distance > self._tolerance()

    def excuse(self, noisy: Tensor) -> None:
        if noisy.shape == self._expected.shape:
            self.wrong &= self._distance > _NOISE_MARGIN * self._distance_to(noisy)

    def fault(self) -> str:
        worst = torch.where(self.wrong, self._distance, -1).argmax()
        index = tuple(int(i) for i in torch.unravel_index(worst, self.wrong.shape))
        return (
            f"{self.name}: {int(self.wrong.sum())} of {self.wrong.numel()} elements differ; at "
            f"{list(index)} it is {self._got[index].item()}, "
            f"but eager gives {self._expected[index].item()}"
        )

    def _distance_to(self, other: Tensor) -> Tensor:
        """Infinite between unequal integers, and wherever NaN or infinity does not match."""
        expected = self._expected
        same = (other == expected) | (other.isnan() & expected.isnan())
        if not expected.is_floating_point():
            return torch.where(same, 0.0, math.inf)
        difference = (_widened(other) - _widened(expected)).abs()
        return difference.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(same, 0)

    def _tolerance(self) -> Tensor | float:
        if not self._expected.is_floating_point():
            return 0.0
        limits = torch.finfo(self._expected.dtype)
        size = _widened(self._expected).abs().nan_to_num_(nan=0, posinf=0)
        relative = max(_TOLERANCE, 2 * limits.eps)
        return relative * size + _absolute_tolerance(size, relative) + limits.tiny


def _absolute_tolerance(size: Tensor, relative: float) -> float:
    """Follows the typical element, so that masks and outliers do not hide errors in the rest."""
    ordinary = size[(size > 0) & (size < size.max())] if size.numel() else size
    if not ordinary.numel():
        return 0.0
    return relative * float(ordinary.median()) + _FLOOR * float(ordinary.double().mean())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


class _RoundingNoise(Watcher):
    """Moves the floats that each op reads by a few units in the last place."""

    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self._frequency, self._sign = 1e7 * math.sqrt(2 + seed), sign

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Views and in-place ops must get the very tensor that they alias.
        aliased = {i for i, argument in enumerate(schema_of(func).arguments) if argument.alias_info}
        noisy = [
            arg if i in aliased else pytree.tree_map_only(Tensor, self._moved, arg)
            for i, arg in enumerate(args)
        ]
        result = func(*noisy, **(kwargs or {}))
        if aliased or torch.Tag.pointwise not in func.tags or not _is_float32(result):
            return result
        # Eager approximates too, as in GELU's tail, and float64 shows by how much.
        doubled = [arg.double() if _is_float32(arg) else arg for arg in noisy]
        precise = func(*doubled, **(kwargs or {})).float()
        return torch.where(precise.isfinite(), precise, result)

    def _moved(self, tensor: Tensor) -> Tensor:
        """The noise is a function of the value and spares small integers, so exact ties stay."""
        if not tensor.is_floating_point():
            return tensor
        limits, exact = torch.finfo(tensor.dtype), tensor.double()
        # Half precision is computed in float32, so only eager's own rounding is in doubt.
        size = limits.eps * (_NOISE_ULPS if limits.bits > 16 else 1)
        noise = self._sign * size * torch.sin(torch.frexp(exact).mantissa * self._frequency)
        moved = (exact * (1 + noise)).to(tensor.dtype)
        whole = (exact == exact.round()) & (exact.abs() <= _LARGEST_EXACT_INTEGER)
        return torch.where(whole | ~moved.isfinite(), tensor, moved)
