"""Scalar math as arith and math ops, defined once for linalg bodies and kernel epilogues."""

from itc_mlir.lowering.scalar.builder import Element, ScalarBuilder, signless_type
from itc_mlir.lowering.scalar.functions import (
    apply_elementwise,
    checked_index,
    combine,
    identity_of,
)

__all__ = [
    "Element",
    "ScalarBuilder",
    "apply_elementwise",
    "checked_index",
    "combine",
    "identity_of",
    "signless_type",
]
