"""A profile as data, and as a table, JSON and a trace."""

from dataclasses import asdict, dataclass
from itertools import accumulate, takewhile
from typing import Literal

from itc_mlir.analysis.output import cell, table, write_json
from itc_mlir.support.files import PathLike

_VERSION = 1


@dataclass(frozen=True)
class Peaks:
    """The most that a machine does in a second, on all the threads of a profile."""

    float_multiply_adds: float
    integer_multiply_adds: float
    bytes: float

    def __str__(self) -> str:
        return (
            f"{self.float_multiply_adds / 1e9:.0f} G multiply-adds/s in fp32, "
            f"{self.integer_multiply_adds / 1e9:.0f} in int8, {self.bytes / 1e9:.0f} GB/s"
        )


@dataclass(frozen=True)
class KernelProfile:
    name: str
    modules: tuple[str, ...]
    """The paths of the PyTorch modules that it covers."""
    time: float
    """In the profile's unit."""
    multiply_adds: int | None = None
    integer: bool = False
    bytes: int | None = None
    share_of_peak: float | None = None
    share_of_bandwidth: float | None = None


@dataclass(frozen=True)
class Profile:
    kernels: tuple[KernelProfile, ...]
    """In the order in which they run."""
    machine: str
    peaks: Peaks | None = None
    unit: Literal["seconds", "cycles"] = "seconds"

    @property
    def time(self) -> float:
        return sum(kernel.time for kernel in self.kernels)

    def __str__(self) -> str:
        unit, factor = self.shown_unit
        rows = [
            (
                kernel.name,
                f"{kernel.time * factor:,.1f}",
                f"{kernel.time / (self.time or 1):.1%}",
                cell(kernel.multiply_adds or None, ","),
                ("int" if kernel.integer else "float") if kernel.multiply_adds else "-",
                cell(kernel.share_of_peak, ".0%"),
                cell(kernel.bytes, ","),
                cell(kernel.share_of_bandwidth, ".0%"),
                abbreviated(kernel.modules),
            )
            for kernel in self.kernels
        ]
        work = ("multiply-adds", "type", "of peak", "bytes", "of bandwidth")
        lines = [
            table(("kernel", unit, "of time", *work, "modules"), rows, ("kernel", "modules")),
            f"total: {self.time * factor:,.1f} {unit} on {self.machine}",
        ]
        return "\n".join([*lines, f"peaks: {self.peaks}"] if self.peaks else lines)

    def save_json(self, path: PathLike) -> None:
        header = {"format": "itc-profile", "version": _VERSION, "time": self.time}
        write_json(header | asdict(self), path)

    def save_trace(self, path: PathLike) -> None:
        """Write the kernels end to end in the Trace Event format, which Perfetto opens."""
        # Whole nanoseconds, or else rounding makes neighbours overlap and Perfetto drops them.
        lengths = [round(kernel.time * self.shown_unit[1] * 1000) for kernel in self.kernels]
        events = [
            {"name": kernel.name, "ph": "X", "pid": 1, "tid": 1, "args": asdict(kernel)}
            | {"ts": (end - length) / 1000, "dur": length / 1000}
            for kernel, length, end in zip(self.kernels, lengths, accumulate(lengths), strict=True)
        ]
        title = {"name": "process_name", "ph": "M", "pid": 1, "args": {"name": self.machine}}
        write_json({"traceEvents": [title, *events], "otherData": {"version": _VERSION}}, path)

    @property
    def shown_unit(self) -> tuple[str, float]:
        return ("us", 1e6) if self.unit == "seconds" else (self.unit, 1)


def abbreviated(modules: tuple[str, ...]) -> str:
    """`block.conv` and `block.relu` give `block.{conv, relu}`."""
    levels = zip(*(module.split(".")[:-1] for module in modules), strict=False)
    parent = "".join(f"{parts[0]}." for parts in takewhile(lambda p: len(set(p)) == 1, levels))
    if len(modules) < 2 or not parent:
        return ", ".join(modules)
    return f"{parent}{{{', '.join(module.removeprefix(parent) for module in modules)}}}"
