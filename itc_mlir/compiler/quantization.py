"""A model's quantizer, which a warm start makes only if another shape needs it."""

import warnings
from typing import TYPE_CHECKING, Any

import msgspec

from itc_mlir.support.progress import say
from itc_mlir.transforms.quantization.quality import QuantizationReport

if TYPE_CHECKING:
    from itc_mlir.compiler.quantizer import Quantizer
    from itc_mlir.transforms.quantization.recipe import RecipeLike


class Announcement(msgspec.Struct):
    """What a compile told the user about its quantization."""

    preset: str
    sqnr: str | None
    """As text, since JSON has no infinity."""
    shares: tuple[float, float]
    spared: tuple[str, ...]
    complaint: str | None


class Quantization:
    def __init__(self, recipe: "RecipeLike", calibration: Any) -> None:
        self._recipe, self._calibration = recipe, calibration
        self._quantizer: Quantizer | None = None
        self._restored: tuple[QuantizationReport, bytes] | None = None

    @property
    def report(self) -> QuantizationReport | None:
        return self._restored[0] if self._restored else self._quantizer and self._quantizer.report

    @property
    def sources(self) -> tuple[Any, ...]:
        """What the first variant's integers follow from. The data goes once it has been read."""
        return self._recipe, self._calibration

    def quantizer(self) -> "Quantizer":
        """It takes over the calibration data, or else the stored plan."""
        from itc_mlir.compiler.plans import decode_plan
        from itc_mlir.compiler.quantizer import Quantizer

        if self._quantizer is None:
            quantizer = Quantizer(self._recipe, self._calibration)
            if self._restored:
                quantizer.report, quantizer.plan = self._restored[0], decode_plan(self._restored[1])
            self._quantizer, self._calibration, self._restored = quantizer, None, None
        return self._quantizer

    def saved(self) -> tuple[Announcement, bytes]:
        from itc_mlir.compiler.plans import encode_plan

        quantizer = self.quantizer()
        report, preset = quantizer.report, quantizer.recipe.preset
        assert report is not None and quantizer.plan is not None
        sqnr = None if report.sqnr is None else str(report.sqnr)
        told = Announcement(
            preset,
            sqnr,
            (report.integer_share, report.bf16_share),
            report.spared,
            quantizer.complaint,
        )
        return told, encode_plan(quantizer.plan)

    def restore(self, told: Announcement, plan: bytes) -> None:
        """Be as after the compile that `saved` came from, and say what that said."""
        sqnr = None if told.sqnr is None else float(told.sqnr)
        report = QuantizationReport(sqnr, *told.shares, told.spared)
        self._recipe, self._calibration, self._restored = told.preset, None, (report, plan)
        say(f"itc: {told.preset}: {report}")
        if told.complaint:
            warnings.warn(told.complaint, stacklevel=2)
