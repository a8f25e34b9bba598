"""The passes that `itc.compile` runs."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from itc_mlir.support.collector import collecting_late
from itc_mlir.transforms.fusion import FuseEpilogues
from itc_mlir.transforms.layouts import AssignLayouts
from itc_mlir.transforms.quantization.integers import LowerQuantization
from itc_mlir.transforms.simplify import Simplify


@dataclass(frozen=True)
class FuseAndLayOut(ModulePass):
    """The second half of the default pipeline: `fuse-epilogues`, then `assign-layouts`."""

    name = "fuse-and-lay-out"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        FuseEpilogues().apply(ctx, op)
        AssignLayouts().apply(ctx, op)


@dataclass(frozen=True)
class DefaultPipeline(ModulePass):
    """What `itc.compile` runs: `simplify`, `lower-quantization`, then `fuse-and-lay-out`."""

    name = "default-pipeline"

    @collecting_late()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        Simplify().apply(ctx, op)
        LowerQuantization().apply(ctx, op)
        FuseAndLayOut().apply(ctx, op)
