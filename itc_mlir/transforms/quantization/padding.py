"""Finds a batch's padding, from what its attention hides."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.types import BOOL, Array, shape_of
from itc_mlir.ir.interpreter import interpret
from itc_mlir.support.errors import ExecutionError
from itc_mlir.transforms.driver import remove_dead_ops

_HIDDEN = -5e3
"""Older models mask with -10,000, to which scores are added."""


def real_positions(module: ModuleOp) -> Callable[[Sequence[Array]], list[Array]]:
    """For some inputs, arrays of `[batch, length]`, false where a token may not see itself."""
    if not any(isinstance(op, itc.AttentionOp | itc.SoftmaxOp) for op in module.walk()):
        return lambda _: []
    main = main_function(masks_only := module.clone())
    *ops, terminator = main.body.ops
    masks = [op.mask for op in ops if isinstance(op, itc.AttentionOp) and op.mask]
    scores = [op.input for op in ops if isinstance(op, itc.SoftmaxOp)]
    # Each score takes all the layers before it to compute, and the first tells as much as any.
    wanted = [*dict.fromkeys(masks), *[x for x in scores if len(shape_of(x)) == 4][:1]]
    terminator.operands, main.res_attrs = wanted, None
    main.update_function_type()
    remove_dead_ops(masks_only)

    def find(inputs: Sequence[Array]) -> list[Array]:
        found = list[Array]()
        with suppress(ExecutionError):
            for mask in interpret(masks_only, *inputs):
                seen = mask if mask.dtype == BOOL else mask > _HIDDEN
                if seen.ndim == 4 and seen.shape[2] in (1, seen.shape[3]):
                    square = np.broadcast_to(seen.any(1), (len(seen), *seen.shape[3:] * 2))
                    found.append(square.diagonal(axis1=1, axis2=2))
        return [real for real in found if real.any()]

    return find
