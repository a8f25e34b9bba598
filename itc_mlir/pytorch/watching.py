"""The base of all that watches the operators of an eager run."""

from itc_mlir.importers.torch.private import TorchDispatchMode


class Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Eager `torch.cond` runs through Dynamo, which any other mode turns off for good."""
        return True
