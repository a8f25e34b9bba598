"""Imports a model so that axes of its inputs vary, as far as that is sure to be right.

`torch.export` fixes an axis whose example is 1, and takes every other to be at least 2. So the
trace runs on a larger example, and size 1 is allowed only if eager PyTorch agrees with the module.
An axis that something needs to be fixed is given up, and the model is traced again. Where several
may be at fault, the least used go first: an image's sides, then a length, and last the batch.
"""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.types import F64
from itc_mlir.dialects.varying import axes_of, state_axes
from itc_mlir.importers.torch import probes
from itc_mlir.importers.torch.budget import Budget, OverBudget
from itc_mlir.importers.torch.dynamic import Axis, Wishes
from itc_mlir.importers.torch.examples import as_real, eager_result
from itc_mlir.importers.torch.exporting import export, trace
from itc_mlir.importers.torch.private import original_expression
from itc_mlir.importers.torch.probes import Call, tensors_of
from itc_mlir.importers.torch.program import ImportedProgram, Pinned, imported, input_symbols
from itc_mlir.importers.torch.symbols import Symbols
from itc_mlir.ir.interpreter import interpret
from itc_mlir.support.arrays import as_array
from itc_mlir.support.errors import InputError, ItcError, StateError, UnsupportedError, summary
from itc_mlir.support.sizes import Axes, Dim, NeedsFixedSize, bind, is_fixed, roots_of, symbols_in

_TOLERANCE = 1e-3
_FIRST_SIDE = 2


class _GivenUp(Exception):
    """These axes cannot vary, for these reasons. It is no news if that is how the model is."""

    def __init__(self, axes: dict[Axis, str], are_news: bool = True) -> None:
        self.axes, self.are_news = axes, are_news


def import_varying(model: Any, call: Call, wishes: Wishes, copy_weights: bool) -> ImportedProgram:
    module = model if isinstance(model, torch.nn.Module) else model.module()
    attempt, notes = _Attempt(module, call, dict(wishes), copy_weights), list[str]()
    while attempt.wishes:
        try:
            return replace(attempt.run(), notes=tuple(notes))
        except _GivenUp as given_up:
            for axis, reason in given_up.axes.items():
                message = f"{attempt.describe(axis)}: {reason}"
                if attempt.wishes.pop(axis).required:
                    eager_result(module, *call)  # It raises if the inputs are at fault.
                    raise UnsupportedError(f"{message}\nhint: leave it out of dynamic=") from None
                notes += [message] if given_up.are_news else []
    return replace(imported(export(model, *call), Symbols(), copy_weights), notes=tuple(notes))


class _Attempt:
    def __init__(
        self, model: torch.nn.Module, call: Call, wishes: Wishes, copy_weights: bool
    ) -> None:
        self.wishes = wishes
        self._model, self._call, self._copy_weights = model, call, copy_weights
        self._shapes = [tuple(tensor.shape) for tensor in tensors_of(call)]
        self._names: list[str] = []
        self._ties = {(axis, wish.same_as) for axis, wish in wishes.items() if wish.same_as}

    def describe(self, axis: Axis) -> str:
        number, position = axis
        name = self._names[number] if self._names else number
        return f"axis {position} of input {name} is fixed at {self._shapes[number][position]}"

    def run(self) -> ImportedProgram:
        ones = [(n, axis) for n, axis in self.wishes if self._shapes[n][axis] == 1]
        ties = [pair for pair in self._ties if all(axis in self.wishes for axis in pair)]
        try:
            # The user has asked for the required axes, whatever they cost.
            with Budget() if self._optional(self.wishes) else nullcontext():
                exported = trace(self._model, *self._enlarged(ones), self.wishes, ties)
        except OverBudget as error:
            raise _GivenUp(self._least_used(dict.fromkeys(self.wishes, str(error)))) from None
        except StateError:
            raise
        except UnsupportedError as error:
            if stuck := sorted(set(ones) - set(self._enlargeable(ones))):
                raise _GivenUp(
                    dict.fromkeys(stuck, "the model takes no other size"), False
                ) from None
            raise _GivenUp(self._least_used(dict.fromkeys(self.wishes, summary(error)))) from None
        symbols, fakes, self._names = input_symbols(exported, self.wishes)
        shapes = list(map(symbols.shape, fakes))
        fixed = [(n, a) for n, a in self.wishes if is_fixed(shapes[n][a])]
        if any(axis in ones or self.wishes[axis].required for axis in fixed):
            raise _GivenUp({(n, a): _fixer(fakes[n].shape[a]) for n, a in fixed}, False)
        try:
            if unbound := symbols.example.keys() - roots_of(shapes).keys():
                raise NeedsFixedSize(unbound, "a product of axes")
            program = imported(exported, symbols, self._copy_weights)
            self._settle_range(program, symbols, shapes, ones)
        except (Pinned, NeedsFixedSize) as pin:
            if hidden := set(symbols.hidden_ties()) - self._ties:
                self._ties |= hidden
                return self.run()
            reasons = (
                pin.reasons if isinstance(pin, Pinned) else dict.fromkeys(pin.symbols, str(pin))
            )
            pinned = {
                (n, a): reasons[s]
                for n, a in self.wishes
                for s in symbols_in(shapes[n][a]) & reasons.keys()
            }
            raise _GivenUp(
                self._least_used(pinned or dict.fromkeys(self.wishes, str(pin)))
            ) from None
        return program

    def _optional(self, axes: Iterable[Axis]) -> list[Axis]:
        return [axis for axis in axes if not self.wishes[axis].required]

    def _least_used(self, suspects: dict[Axis, str]) -> dict[Axis, str]:
        """Fixing these may be enough to let the others vary."""
        axes = self._optional(suspects) or [*suspects]
        last = min(max(position for _, position in axes), _FIRST_SIDE)
        return {axis: suspects[axis] for axis in axes if axis[1] >= last}

    def _enlarged(self, ones: list[Axis]) -> Call:
        """The new size is none of the example's, so that no two axes are equal by chance."""
        size = next(n for n in count(2) if not any(n in shape for shape in self._shapes))
        shapes = [
            [size if (number, axis) in ones else extent for axis, extent in enumerate(shape)]
            for number, shape in enumerate(self._shapes)
        ]
        return probes.resized(self._call, shapes)

    def _enlargeable(self, ones: list[Axis]) -> list[Axis]:
        """Those on which the model still runs. An axis is first tried in all inputs at once."""
        accepted = list[Axis]()
        together = [[axis for axis in ones if axis[1] == at] for at in sorted({a for _, a in ones})]
        for group in [*together, *([axis] for axis in ones)]:
            if not set(group) <= set(accepted):
                with suppress(InputError):
                    eager_result(self._model, *self._enlarged(accepted + group))
                    accepted += group
        return accepted

    def _settle_range(
        self,
        program: ImportedProgram,
        symbols: Symbols,
        shapes: list[tuple[Dim, ...]],
        ones: list[Axis],
    ) -> None:
        main, (needed, above_one) = main_function(program.module), symbols.conditions()
        state_axes(main, Axes(symbols.example).requiring(needed))
        axes = axes_of(program.module)
        try:
            axes = replace(axes, example=bind(axes, shapes, self._shapes, self._names))
        except InputError as error:
            if not ones:
                raise
            raise _GivenUp({ones[-1]: str(error)}, False) from None
        state_axes(main, axes)
        other, strict = probes.other_sizes(axes), Axes(axes.example).requiring(above_one)
        if same := [name for name, size in axes.example.items() if other[name] == size]:
            raise NeedsFixedSize(same, "a test in the model")
        tried = list[dict[str, int]]()
        for names in [*([name] for name in other), list(other)]:
            sizes = probes.smallest(axes, other, names)
            if sizes not in tried and strict.broken_by(sizes) is not None:
                tried.append(sizes)
                if not self._agrees(program, probes.at_sizes(self._call, shapes, sizes)):
                    broken = (
                        m for m in strict.conditions if Axes({}, (m,)).broken_by(sizes) is not None
                    )
                    axes = axes.requiring(broken)
        if (broken := axes.broken_by(axes.example)) is not None:
            raise NeedsFixedSize(symbols_in(broken), "the model's own way with size 1")
        state_axes(main, axes)

    def _agrees(self, program: ImportedProgram, call: Call) -> bool:
        """This tells branches apart. Verification, which is far stricter, looks for faults."""
        try:
            expected = tensors_of(eager_result(self._model, *call))
            got = interpret(program.module, *tensors_of(call))
        except ItcError:
            return False
        return len(expected) == len(got) and all(map(_is_close, map(as_real, expected), got))


def _is_close(expected: Tensor, got: Any) -> bool:
    tolerance = (
        max(_TOLERANCE, 4 * torch.finfo(expected.dtype).eps) if expected.is_floating_point() else 0
    )
    wanted, got = as_array(expected).astype(F64), got.astype(F64)
    ordinary = np.abs(wanted[np.isfinite(wanted)])
    scale = float(np.median(ordinary)) if ordinary.size else 0.0
    return wanted.shape == got.shape and np.allclose(
        got, wanted, tolerance, tolerance * (scale + tolerance), True
    )


def _fixer(extent: Any) -> str:
    """PyTorch notes where the size of a symbol was settled."""
    node = getattr(extent, "node", None)
    place = node and node.shape_env.replacements_slocs.get(original_expression(node))
    return f"the model needs that size, at {place}" if place else "the model needs that size"
