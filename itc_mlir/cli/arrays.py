"""Inputs and outputs as `.npy` and `.npz` files, which never hold pickles."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from ml_dtypes import bfloat16

from itc_mlir.runtime import TensorSpec
from itc_mlir.runtime.made_up import Array, Run, made_up_inputs
from itc_mlir.support.array_files import read_arrays
from itc_mlir.support.errors import InputError
from itc_mlir.support.files import has_suffix, replacing

_UNNAMED = re.compile(r"arr_\d+")


@dataclass
class GivenInputs:
    in_order: list[Array] = field(default_factory=list)
    by_name: dict[str, Array] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.in_order or self.by_name)

    def arranged(self, names: Sequence[str]) -> tuple[list[Array], dict[str, Array]]:
        """The arrays for as many of the leading `names` as there are, and the remaining ones."""
        leading, rest = list(self.in_order), dict(self.by_name)
        while len(leading) < len(names) and names[len(leading)] in rest:
            leading.append(rest.pop(names[len(leading)]))
        return leading, rest


def read_inputs(paths: Sequence[str]) -> GivenInputs:
    given = GivenInputs()
    for path in paths:
        for name, array in read_arrays(path).items():
            if _UNNAMED.fullmatch(name):
                given.in_order.append(array)
            elif given.by_name.setdefault(name, array) is not array:
                raise InputError(f"{path} gives the input {name!r} a second time")
    return given


def write_outputs(outputs: dict[str, Array], path: str) -> None:
    # These formats have no bfloat16, and float32 holds every value of it.
    arrays = {
        name: a.astype(np.float32) if a.dtype == bfloat16 else a for name, a in outputs.items()
    }
    is_single = has_suffix(path, ".npy")
    if is_single and len(arrays) != 1:
        raise InputError(f"the model has {len(arrays)} outputs, so {path} must be a .npz")
    with replacing(path) as temporary, temporary.open("wb") as file:
        if is_single:
            np.save(file, *arrays.values(), allow_pickle=False)
        else:
            np.savez(file, allow_pickle=False, **arrays)


def inputs_for(
    names: Sequence[str],
    specs: Sequence[TensorSpec],
    options: argparse.Namespace,
    run: Run | None = None,
) -> list[Array]:
    if not (given := read_inputs(options.inputs)):
        return list(made_up_inputs(specs, run))
    arrays, rest = given.arranged(names)
    if rest and any(names):
        raise InputError(
            f"cannot place {', '.join(rest)}: the model's inputs are {', '.join(names)}"
        )
    return [*arrays, *rest.values()]
