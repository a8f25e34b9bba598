"""A compiled model's `quantization`. A warm start makes one, so nothing here imports xDSL."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantizationReport:
    sqnr: float | None
    """In dB, of the worst float output against the float model. None if it was not measured."""
    integer_share: float
    """The share of the multiply-adds that run in integers, from 0 to 1."""

    def __str__(self) -> str:
        quality = "SQNR not measured" if self.sqnr is None else f"SQNR {self.sqnr:.1f} dB"
        return f"{quality}, {self.integer_share:.1%} of multiply-adds in integers"
