"""A copy of a half-precision model that computes in float32, without a wide copy of its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from itc_mlir.importers.torch.copying import snapshot
from itc_mlir.importers.torch.private import BUFFERS, PARAMETERS, pytree, set_attention_kind

_WIDENED_ROWS = 2048
_ABOUT_THE_TYPE = ("__get__", "size", "dim", "numel", "is_floating_point")


class Widened(TorchFunctionMode):
    """`model`'s matrices are float32 memory that is never touched, which is all that a trace needs.

    While this mode is on, each op gets the real weight instead, widened for that op alone.
    """

    def __init__(self, original: Any, attention: str) -> None:
        super().__init__()
        self.model: Any = snapshot(original, own_tensors=True)
        self.halves: dict[int, Tensor] = {}
        """The real weight behind each hollow one, by the latter's `id`."""
        wide = dict[int, Parameter]()
        for module in self.model.modules():
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                if weight.is_floating_point() and weight.dtype != torch.float32:
                    if id(weight) not in wide:
                        wide[id(weight)] = self._wide(weight.detach())
                    vars(module)[PARAMETERS][name] = wide[id(weight)]
            buffers = module.named_buffers(recurse=False)
            vars(module)[BUFFERS] |= {n: x.float() for n, x in buffers if x.is_floating_point()}
            set_attention_kind(getattr(module, "config", None), attention)

    def _wide(self, weight: Tensor) -> Parameter:
        if weight.dim() < 2 or weight.itemsize > 2:
            return Parameter(weight.float(), requires_grad=False)
        hollow = Parameter(torch.empty(weight.shape, dtype=torch.float32), requires_grad=False)
        self.halves[id(hollow)] = weight
        return hollow

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.halves:
            return func(*args, **kwargs)
        if func.__name__ in _ABOUT_THE_TYPE and not torch.is_tensor(
            answer := func(*args, **kwargs)
        ):
            return answer
        if func is torch.nn.functional.embedding and id(args[1]) in self.halves:
            return func(args[0], self.halves[id(args[1])], *args[2:], **kwargs).float()
        if func is torch.nn.functional.linear and len(args) > 1 and id(args[1]) in self.halves:
            # A whole vocabulary's weights are large once they are widened.
            bands = self.halves[id(args[1])].split(_WIDENED_ROWS)
            sums = torch.cat([func(args[0], band.float()) for band in bands], -1)
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return sums if bias is None else sums + bias
        args, kwargs = pytree.tree_map_only(
            Tensor,
            lambda x: self.halves[id(x)].float() if id(x) in self.halves else x,
            (args, kwargs),
        )
        return func(*args, **kwargs)
