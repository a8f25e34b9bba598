"""The `itc` dialect: a model as ops on tensors."""

from xdsl.ir import Dialect

from itc_mlir.dialects.dims import BindSizeOp, DimsAttr, ExtentOp
from itc_mlir.dialects.itc.base import ItcOp
from itc_mlir.dialects.itc.cache import CachedAttentionOp, PagedAttentionOp, UpdateCacheOp
from itc_mlir.dialects.itc.constants import (
    ConstantOp,
    ParameterOp,
    Weight,
    WeightAttr,
    constant_op,
    constant_value,
    parameter_of_type,
)
from itc_mlir.dialects.itc.contraction import (
    AttentionOp,
    ConvOp,
    LinearOp,
    MatmulOp,
    PackedAttentionOp,
    RotaryOp,
    WeightedOp,
)
from itc_mlir.dialects.itc.elementwise import (
    AbsOp,
    AddOp,
    AndOp,
    Atan2Op,
    BinaryOp,
    BitcastOp,
    CastOp,
    CeilOp,
    ClampOp,
    CompareOp,
    CosOp,
    DivOp,
    ElementwiseOp,
    ErfOp,
    Expm1Op,
    ExpOp,
    FloorOp,
    GeluOp,
    Log1pOp,
    LogOp,
    MaximumOp,
    MinimumOp,
    MishOp,
    MulOp,
    NegOp,
    OrOp,
    PowOp,
    ReluOp,
    RemOp,
    RoundOp,
    RsqrtOp,
    SigmoidOp,
    SiluOp,
    SinOp,
    SqrtOp,
    SubOp,
    TanhOp,
    TruncOp,
    UnaryOp,
    WhereOp,
    XorOp,
)
from itc_mlir.dialects.itc.fused import FusedOp, YieldOp, inputs_of
from itc_mlir.dialects.itc.indexing import CheckIndexOp, GatherOp, ScatterOp
from itc_mlir.dialects.itc.layout import layout_of, set_layout
from itc_mlir.dialects.itc.movement import (
    ArangeOp,
    BroadcastOp,
    ConcatOp,
    PadOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
)
from itc_mlir.dialects.itc.normalization import (
    BatchNormOp,
    L2NormOp,
    LayerNormOp,
    RmsNormOp,
    RowNormOp,
    SoftmaxOp,
)
from itc_mlir.dialects.itc.pooling import AdaptiveAvgPoolOp, AvgPoolOp, MaxPoolOp, PoolOp
from itc_mlir.dialects.itc.quantization import (
    DequantizeOp,
    DynamicQuantizeOp,
    GroupedLinearOp,
    GroupwiseOp,
    HadamardOp,
    QuantizeOp,
    ScaledOp,
)
from itc_mlir.dialects.itc.recurrent import RecurrentOp
from itc_mlir.dialects.itc.reduction import ArgReduceOp, ReduceOp, ScanOp, SortOp
from itc_mlir.dialects.itc.window import Window

_OPS = [item for item in globals().values() if isinstance(item, type) and "name" in vars(item)]

ITC = Dialect(
    "itc",
    [op for op in _OPS if issubclass(op, ItcOp | YieldOp | ExtentOp | BindSizeOp)],
    [WeightAttr, DimsAttr],
)
