"""A compiled model's `quantization`. A warm start makes one, so nothing here imports xDSL."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantizationReport:
    sqnr: float | None
    """In dB, of the worst float output against the float model. None if it was not measured."""
    integer_share: float
    """The share of the multiply-adds that run in integers, from 0 to 1."""
    bf16_share: float = 0
    """The same for bfloat16."""

    def __str__(self) -> str:
        quality = "SQNR not measured" if self.sqnr is None else f"SQNR {self.sqnr:.1f} dB"
        shares = {"integers": self.integer_share, "bfloat16": self.bf16_share}
        kinds = [kind for kind, share in shares.items() if share] or ["integers"]
        return ", ".join([quality, *(f"{shares[x]:.1%} of multiply-adds in {x}" for x in kinds)])
