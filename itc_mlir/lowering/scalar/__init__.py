"""Scalar math as arith and math ops, defined once for linalg bodies and kernel epilogues."""

from itc_mlir.lowering.scalar.builder import ScalarBuilder, Value, signless_type
from itc_mlir.lowering.scalar.functions import (
    apply_elementwise,
    checked_index,
    combine,
    identity_of,
)

__all__ = [
    "ScalarBuilder",
    "Value",
    "apply_elementwise",
    "checked_index",
    "combine",
    "identity_of",
    "signless_type",
]
