"""`torch.compile(model, backend="itc")`, and the warning that it gives."""

from itc_mlir.pytorch.dynamo.entry import backend
from itc_mlir.support.errors import FallbackWarning

__all__ = ["FallbackWarning", "backend"]
