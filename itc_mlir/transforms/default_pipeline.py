"""The passes that `itc.compile` runs."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from itc_mlir.support.collector import collecting_late
from itc_mlir.transforms.fusion import FuseEpilogues
from itc_mlir.transforms.layouts import AssignLayouts
from itc_mlir.transforms.packing import PackTokens
from itc_mlir.transforms.quantization.integers import LowerQuantization
from itc_mlir.transforms.running import run_pass
from itc_mlir.transforms.simplify import Simplify


@dataclass(frozen=True)
class FuseAndLayOut(ModulePass):
    """The second half of the default pipeline: `fuse-epilogues`, then `assign-layouts`."""

    name = "fuse-and-lay-out"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        run_pass(op, FuseEpilogues())
        run_pass(op, AssignLayouts())


@dataclass(frozen=True)
class DefaultPipeline(ModulePass):
    """What `itc.compile` runs: `simplify`, `lower-quantization`, then `fuse-and-lay-out`.

    With `pack`, which native code is built with, `pack-tokens` comes before the last of them.
    """

    name = "default-pipeline"
    pack: bool = False

    @collecting_late()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        run_pass(op, Simplify())
        run_pass(op, LowerQuantization())
        if self.pack:
            run_pass(op, PackTokens())
        run_pass(op, FuseAndLayOut())
