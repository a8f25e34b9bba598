"""Lowering from `itc` to linalg on tensors.

Only these ops are emitted, so that a back end has little to cover:

- `linalg.generic` with linear indexing maps, whose leading loops are parallel and index its
  one result, and whose body holds arith, math, `linalg.index`, `tensor.extract` and `cf.assert`;
- `linalg.fill`, `tensor.empty` and `arith.constant`;
- from `convert-itc-to-linalg` alone, `tensor.pad`, `linalg.transpose`, and the named matrix
  products, channels-first convolutions and pools;
- `tensor.collapse_shape`, `expand_shape`, `extract_slice` and `insert_slice`;
- `itc.extent` for each size that varies, and an `scf.for` of these ops over time steps that vary;
- from `lower_op` alone, for scans and scatters, `scf.for` nests of scalar `tensor.extract` and
  `tensor.insert`, which carry a tensor that nothing else reads.
"""

from itc_mlir.lowering.linalg import (  # noqa: F401 (registers the rules)
    cache,
    contraction,
    elementwise,
    indexing,
    movement,
    normalization,
    packed,
    pooling,
    quantization,
    recurrent,
    reduction,
    scanning,
    sorting,
)
from itc_mlir.lowering.linalg.conversion import ConvertItcToLinalg, lower_op

__all__ = ["ConvertItcToLinalg", "lower_op"]
