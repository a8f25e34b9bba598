"""Small seeded models, into any layer of which an outlier can be planted."""

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.second = nn.Conv2d(width, width, 3, padding=1)
        self.relu = nn.ReLU(inplace=True)
        nn.init.uniform_(self.norm.weight, 1, 2)

    def forward(self, x):
        y = self.second(self.relu(self.norm(self.first(x))))
        return self.relu(x + y)


class Cnn(nn.Module):
    shape = (1, 3, 10, 10)

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3)
        self.blocks = nn.Sequential(*(Residual(16) for _ in range(3)))
        self.head = nn.Conv2d(16, 8, 1)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x).relu()))

    def plant(self, depth, size=300):
        """One channel grows and its reader shrinks, so that the float model stays the same."""
        block = self.blocks[depth]
        block.first.weight.data[0] *= size
        block.second.weight.data[:, 0] /= size
        return f"blocks.{depth}.first", f"blocks.{depth}.second"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        y = self.before(x)
        parts = (self.query(y), self.key(y), self.value(y))
        heads = [part.unflatten(2, (2, -1)).transpose(1, 2) for part in parts]
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.between(x)).relu())


class Transformer(nn.Module):
    shape = (1, 12, 32)

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(32) for _ in range(3)))

    def forward(self, x):
        return self.blocks(x)

    def plant(self, depth, size=300):
        block = self.blocks[depth]
        block.up.weight.data[0] *= size
        block.down.weight.data[:, 0] /= size
        return f"blocks.{depth}.up", f"blocks.{depth}.down"


def seeded(kind, samples=8):
    torch.manual_seed(0)
    return kind().eval(), [(torch.randn(kind.shape),) for _ in range(samples)]
