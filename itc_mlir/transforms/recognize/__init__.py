"""Finds the ops that have kernels, where a model spells them out in smaller ones."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from itc_mlir.transforms import canonicalize
from itc_mlir.transforms.driver import Rule, apply_rules
from itc_mlir.transforms.recognize import attention, gelu, norms, rotary, softmax

RULES: list[Rule] = [
    softmax.recognize_softmax,
    attention.recognize_attention,
    attention.share_repeated_heads,
    norms.recognize_rms_norm,
    norms.recognize_layer_norm,
    rotary.recognize_rotary,
    gelu.recognize_gelu,
]


@dataclass(frozen=True)
class RecognizePatterns(ModulePass):
    """Recognize softmax, attention, grouped heads, RMS and layer norm, rotary embedding and GELU.

    The patterns match canonical ops, so this pass also canonicalizes.
    """

    name = "recognize-patterns"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rules(op, [*canonicalize.RULES, *RULES])
