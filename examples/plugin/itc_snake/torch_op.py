"""The op as a model calls it. It is apart from the plugin, so that itc-opt needs no torch."""

import torch


@torch.library.custom_op("snake::activation", mutates_args=())
def snake(x: torch.Tensor) -> torch.Tensor:
    return x + x.sin() ** 2


@snake.register_fake
def _traced(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x)
