"""Notice when weights that were compiled in have changed since."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from itc_mlir.importers.torch.copying import attributes_of

_WHOLE_BYTES = 64 * 1024
_SAMPLES = 256
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_STEPS = Counter[int]()
"""By address, how often an optimizer has changed a tensor. A fused one bypasses the version."""


def _count_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    _STEPS.update(x.data_ptr() for x in tensors if x.grad is not None and is_watchable(x))


register_optimizer_step_post_hook(_count_step)


class WeightWatch:
    """Compares each tensor's memory, version counter and contents with what they were.

    Writes through `.data` or NumPy bypass the counter, which is why the contents are read too.
    Large tensors are only sampled, since reading them all costs a good part of an inference.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._samples = [_sample(tensor).numpy() for tensor in self._tensors]
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._original = self._state()

    def matches(self, tensors: Iterable[Tensor]) -> bool:
        """Whether these are the watched tensors, unchanged."""
        same = list(map(id, tensors)) == list(map(id, self._tensors))
        return same and self._state() == self._original

    def _state(self) -> object:
        return (
            [(at := x.data_ptr(), x.stride(), _STEPS.get(at)) for x in self._tensors],
            [tensor._version for tensor in self._counted],
            [sample.tobytes() for sample in self._samples],
        )


def weights_of(model: torch.nn.Module) -> list[Tensor]:
    """Its parameters, its buffers and the other tensors that it holds."""
    held = attributes_of(model).values()
    return [value for value in held if isinstance(value, Tensor) and is_watchable(value)]


def is_watchable(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_quantized
    return plain and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _sample(tensor: Tensor) -> Tensor:
    """A view of all the bits of a small tensor's memory, or of evenly spread elements."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    span = last + 1 if tensor.numel() else 0
    memory = tensor.detach().as_strided([span], [1]).view(_BITS.get(tensor.itemsize, torch.int64))
    # An odd step does not keep to one column of a matrix.
    return memory if memory.nbytes <= _WHOLE_BYTES else memory[:: len(memory) // _SAMPLES | 1]
