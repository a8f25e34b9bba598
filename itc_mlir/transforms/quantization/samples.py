"""A user's calibration data as inputs of a module."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp, TensorType

from itc_mlir.dialects.module import input_names, input_types
from itc_mlir.dialects.types import FLOATS, Array, dtype_of, shape_of
from itc_mlir.dialects.varying import axes_of
from itc_mlir.support.array_files import read_arrays
from itc_mlir.support.arrays import as_array
from itc_mlir.support.errors import InputError
from itc_mlir.support.files import has_suffix
from itc_mlir.support.sizes import bind, is_fixed, may_be

Sample = tuple[Array, ...]


@dataclass(frozen=True)
class _Row:
    """An item of a PyTorch dataset, which usually has no batch axis."""

    item: Any


def is_array_file(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) and has_suffix(data, ".npy", ".npz")


def items_of(data: Any, role: str = "calibration") -> Iterable[Any]:
    """A tensor, a dict or a file of arrays on its own is one batch."""
    if is_array_file(data):
        return [read_arrays(data)]
    if hasattr(data, "shape") or isinstance(data, Mapping):
        return [data]
    if not isinstance(data, Iterable) and hasattr(data, "__getitem__") and isinstance(data, Sized):
        return (_Row(data[index]) for index in range(len(data)))  # pyright: ignore[reportIndexIssue]
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise InputError(f"{role} data must be an iterable of inputs, not {type(data).__name__}")
    return data


def samples_for(
    module: ModuleOp, items: Iterable[Any], role: str = "calibration"
) -> Iterator[Sample]:
    """Check each item, and cut or join batches of other sizes to the size that `module` takes.

    Where that size varies, a batch is only cut, so that memory does not grow with it.
    """
    types, names, axes = input_types(module), input_names(module), axes_of(module)
    size, waiting = _batch_size(types), list[Sample]()
    for index, item in enumerate(items):
        place = f"{role} sample {index}"
        if isinstance(item, _Row):
            row = list(item.item) if isinstance(item.item, tuple) else item.item
            pairs = zip(_arrays(row, names, len(types), place), map(shape_of, types), strict=True)
            item = [x[None] if x.ndim == len(shape) - 1 else x for x, shape in pairs]
        sample = _checked(_arrays(item, names, len(types), place), types, place)
        parts = [sample] if size is None or is_fixed(size) else _cut(sample, axes.typical(size))
        for part in parts if axes else ():
            given = [array.shape for array in part]
            given = [(size, *shape[1:]) for shape in given] if size and is_fixed(size) else given
            try:
                bind(axes, list(map(shape_of, types)), given, names)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
        if size is None or not is_fixed(size) or len(sample[0]) == size:
            yield from parts
            continue
        if waiting and [row.shape for row in waiting[0]] != [array.shape[1:] for array in sample]:
            yield _stacked(waiting, size)
            waiting.clear()
        for row in zip(*sample, strict=True):
            waiting.append(row)
            if len(waiting) == size:
                yield _stacked(waiting, size)
                waiting.clear()
    if waiting and size:
        yield _stacked(waiting, size)


def _cut(sample: Sample, size: int) -> list[Sample]:
    """Into parts of at least the example's size, and so of sizes that the module takes."""
    count = max(1, len(sample[0]) // size)
    return list(zip(*(np.array_split(array, count) for array in sample), strict=True))


def _batch_size(types: Sequence[TensorType]) -> int | None:
    leading = {(*shape_of(type_), 0)[0] for type_ in types}
    return (leading.pop() or None) if len(leading) == 1 else None


def _stacked(rows: list[Sample], size: int) -> Sample:
    """A short batch is filled with its own rows, since zeros would bias the statistics."""
    repeated = (rows[index % len(rows)] for index in range(size))
    return tuple(map(np.stack, zip(*repeated, strict=True)))


def _arrays(item: Any, names: Sequence[str], count: int, place: str) -> list[Array]:
    if isinstance(item, Mapping) and names and all(name in item for name in names):
        item = [item[name] for name in names]
    elif isinstance(item, Mapping) and any(name in item for name in names):
        missing = ", ".join(name for name in names if name not in item)
        raise InputError(f"{place} lacks the input {missing}")
    leaves = list(_tensors_in(item))
    # A DataLoader gives a list, with the labels after the inputs.
    if isinstance(item, list) and len(leaves) == count + 1:
        leaves.pop()
    if len(leaves) != count:
        raise InputError(f"{place} has {len(leaves)} tensors, but the model takes {count}")
    try:
        return list(map(as_array, leaves))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{place} does not hold dense tensors: {error}") from error


def _tensors_in(item: Any) -> Iterator[Any]:
    """Other leaves, such as flags, are compiled into the module."""
    if hasattr(item, "shape"):
        yield item
    elif isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _tensors_in(part)


def _checked(arrays: Sequence[Array], types: Sequence[TensorType], place: str) -> Sample:
    batch = arrays[0].shape[:1] if _batch_size(types) else ()
    for position, (array, type_) in enumerate(zip(arrays, types, strict=True)):
        shape, dtype = shape_of(type_), dtype_of(type_)
        if array.dtype != dtype or not may_be(array.shape, (*batch, *shape[len(batch) :])):
            raise InputError(
                f"input {position} of {place} must be {dtype} of shape {[*shape]}, "
                f"not {array.dtype} of shape {[*array.shape]}"
            )
        if dtype in FLOATS and np.isnan(array).any():
            raise InputError(f"input {position} of {place} holds NaN")
    return tuple(arrays)
