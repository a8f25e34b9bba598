"""A compiled model's `quantization`. A warm start makes one, so nothing here imports xDSL."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantizationReport:
    sqnr: float | None
    """In dB, centred, of the worst output against the float model. None if not measured."""
    integer_share: float
    """The share of the multiply-adds that run in integers, from 0 to 1."""
    bf16_share: float = 0
    """The same for bfloat16."""
    spared: tuple[str, ...] = ()
    """The layers that stay in float because dynamic ranges would serve them badly."""

    def __str__(self) -> str:
        quality = "SQNR not measured" if self.sqnr is None else f"SQNR {self.sqnr:.1f} dB"
        shares = {"integers": self.integer_share, "bfloat16": self.bf16_share}
        kinds = [kind for kind, share in shares.items() if share] or ["integers"]
        text = ", ".join([quality, *(f"{shares[x]:.1%} of multiply-adds in {x}" for x in kinds)])
        more = f" and {len(self.spared) - 3} more" * (len(self.spared) > 3)
        return text + f"; in float: {', '.join(self.spared[:3])}{more}" * bool(self.spared)
