"""The private names of PyTorch that ITC relies on, and those of transformers' configs.

Without one of the imported names nothing can be compiled, so this module raises UnsupportedError,
and `accelerate` and `torch.compile` then run the model in PyTorch. The names that are looked up
only save time: without one, ITC warns and takes a slower way to the same result.
"""

import warnings
from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch

from itc_mlir.support.errors import FallbackWarning, UnsupportedError

try:
    from torch._C import (
        DispatchKey,
        TensorBase,
        _dispatch_keys,
        _len_torch_dispatch_stack,
        _len_torch_function_stack,
    )
    from torch._C import _set_grad_enabled as set_grad_enabled
    from torch._decomp import decomposition_table
    from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
    from torch.autograd import forward_ad
    from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils import _pytree as pytree
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError as error:
    raise UnsupportedError(f"ITC cannot work with torch {torch.__version__}: {error}") from error

__all__ = [
    "FakeTensorMode",
    "FunctionalTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "OperatorBase",
    "TensorBase",
    "TorchDispatchMode",
    "decomposition_table",
    "dispatch_functionalize",
    "pytree",
    "set_grad_enabled",
]

GLOBAL_HOOKS = _global_forward_pre_hooks, _global_forward_hooks
HOOKS = "_forward_pre_hooks", "_forward_hooks"
REGISTRIES = MODULES, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
"""These and `HOOKS` are keys of a module's `__dict__`."""
UNREAD_BY_FORWARD = frozenset(
    [
        "_backward_hooks",
        "_backward_pre_hooks",
        "_forward_hooks_always_called",
        "_forward_hooks_with_kwargs",
        "_forward_pre_hooks_with_kwargs",
        "_is_full_backward_hook",
        "_load_state_dict_post_hooks",
        "_load_state_dict_pre_hooks",
        "_non_persistent_buffers_set",
        "_state_dict_hooks",
        "_state_dict_pre_hooks",
    ]
)
"""More such keys. Those about forward hooks change only together with the hooks."""


def schema_of(op: OpOverload) -> Any:
    return op._schema


def name_of(op: OpOverload) -> str:
    """Without its namespace and its overload."""
    return op._opname


def overload_of(op: OpOverload) -> str:
    return op._overloadname


def is_composite(op: OpOverload) -> bool:
    """Whether eager PyTorch itself runs the op as other ops."""
    return op._can_decompose()


def with_graph(program: torch.export.ExportedProgram, module: Any) -> torch.export.ExportedProgram:
    return program._update(module, program.graph_signature)


def original_expression(node: Any) -> Any:
    """Of a symbolic number, before the trace settled any of its symbols."""
    return node._expr


def is_dynamo_weight(placeholder: torch.fx.Node) -> bool:
    """Whether a module holds this argument of a graph."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def address_of(value: torch.Tensor | torch.UntypedStorage) -> int:
    """Of the C++ object behind it."""
    return value._cdata


def wraps_a_tensor(tensor: torch.Tensor) -> bool:
    return _dispatch_keys(tensor).has(DispatchKey.Python)


def are_ops_watched() -> bool:
    """Whether a mode in this thread, or forward differentiation, must see every op."""
    if _len_torch_dispatch_stack() or forward_ad._current_level >= 0:
        return True
    modes = _get_current_function_mode_stack() if _len_torch_function_stack() else ()
    return any(not isinstance(mode, DeviceContext) for mode in modes)


def writes_to(tensor: torch.Tensor) -> int:
    """A count that each in-place op raises, even one that changes no value."""
    return tensor._version


def attention_kind(config: Any) -> str | None:
    """The name of the attention function that a config of transformers asks for."""
    return getattr(config, "_attn_implementation", None)


def set_attention_kind(config: Any, name: str) -> None:
    """For its experts too."""
    if hasattr(config, "_attn_implementation"):
        config._attn_implementation = config._experts_implementation = name


class CopyOnWrite:
    """PyTorch's copy-on-write flag, which it clears whenever it hands out writable memory."""

    def __init__(self, is_set: Any, clone: Any, users: Any, swap: Any) -> None:
        self.is_set: Callable[[torch.Tensor], bool] = is_set
        self.exchange_memory: Callable[[torch.UntypedStorage, torch.UntypedStorage], None] = swap
        self._clone, self._users = clone, users

    def set(self, tensor: torch.Tensor) -> None:
        """No bytes move. It raises RuntimeError for memory that PyTorch did not allocate."""
        self._clone(tensor.detach())

    def tensors_on(self, storage: torch.UntypedStorage) -> int:
        return self._users(address_of(storage)) - 1


@cache
def copy_on_write() -> CopyOnWrite | None:
    found = _optional(
        "reads all the weights at each call",
        "torch._C:_is_cow_tensor",
        "torch:_lazy_clone",
        "torch._C:_storage_Use_Count",
        "torch:UntypedStorage._swap_data_ptr_",
    )
    return CopyOnWrite(*found) if found else None


def fast_fake_ops() -> dict[Any, Any]:
    """The table of shape rules that a symbolic trace tries first."""
    found = _optional("traces more slowly", "torch._subclasses.fake_impls:get_fast_op_impls")
    return found[0]() if found else {}


def hide_from_dynamo(function: Any) -> bool:
    """Keep Dynamo from tracing the function, without importing Dynamo. False if that fails."""
    names = "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP"
    if found := _optional(
        "starts more slowly", *(f"torch._C:_dynamo.eval_frame.{n}" for n in names)
    ):
        apply, strategy, skip = found
        apply(function.__code__, strategy(skip, skip))
    return bool(found)


def _optional(consequence: str, *names: str) -> list[Any]:
    try:
        return [*map(resolve_name, names)]
    except (AttributeError, ImportError) as error:
        message = f"ITC {consequence} with torch {torch.__version__}: {error}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return []
