"""The geometry of a sliding window, shared by convolution and pooling."""

from dataclasses import dataclass, replace

from xdsl.dialects.builtin import I64, DenseArrayBase

from itc_mlir.dialects.itc.base import possibly, require
from itc_mlir.dialects.types import Shape
from itc_mlir.support.sizes import greatest, highest, is_fixed, least


@dataclass(frozen=True)
class Window:
    """Each field but `ceil_mode` has one entry per spatial axis."""

    size: Shape
    stride: Shape
    dilation: Shape
    pad_before: Shape
    pad_after: Shape
    ceil_mode: bool = False

    @staticmethod
    def from_properties(
        size: Shape,
        stride: DenseArrayBase[I64] | None,
        padding: DenseArrayBase[I64] | None,
        dilation: DenseArrayBase[I64] | None,
        ceil_mode: bool = False,
    ) -> "Window":
        """Read an op's properties. `padding` lists every axis's start, then every axis's end."""
        rank = len(size)
        strides = (1,) * rank if stride is None else stride.get_values()
        dilations = (1,) * rank if dilation is None else dilation.get_values()
        pads = (0,) * 2 * rank if padding is None else padding.get_values()
        require(len(strides) == len(dilations) == rank, f"stride and dilation need {rank} values")
        require(len(pads) == 2 * rank, f"padding needs {2 * rank} values")
        require(
            min(map(int, size + strides + dilations)) > 0,
            "window, stride and dilation must be positive",
        )
        require(min(pads) >= 0, "padding must not be negative")
        return Window(size, strides, dilations, pads[:rank], pads[rank:], ceil_mode)

    @property
    def span(self) -> Shape:
        """The distance from a window's first element to just past its last."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def output_size(self, input_size: Shape) -> Shape:
        require(len(input_size) == len(self.size), f"the input needs rank {len(self.size) + 2}")
        sizes = tuple(self._positions(axis, extent) for axis, extent in enumerate(input_size))
        fits = possibly(*(size - 1 for size in sizes))
        require(fits, f"window {[*self.span]} exceeds the padded input {[*input_size]}")
        return sizes

    def reach_after(self, input_size: Shape) -> Shape:
        """How far the windows reach past the end of the input, with the overhang of `ceil_mode`.

        Where that depends on the sizes, it is the furthest that they ever reach.
        """
        last_starts = (
            (count - 1) * stride - before
            for count, stride, before in zip(
                self.output_size(input_size), self.stride, self.pad_before, strict=True
            )
        )
        return tuple(
            int(max(0, min(highest(start + span - extent), after + (stride - 1) * self.ceil_mode)))
            for start, span, extent, after, stride in zip(
                last_starts, self.span, input_size, self.pad_after, self.stride, strict=True
            )
        )

    def trimmed_to(self, input_size: Shape) -> "Window":
        """Shrink a single window that `ceil_mode` lets extend past the padded input.

        Some models pool globally that way, with a window hundreds of times larger than the image.
        """
        size, stride = list(self.size), list(self.stride)
        for axis, count in enumerate(self.output_size(input_size)):
            padded = self.pad_before[axis] + input_size[axis] + self.pad_after[axis]
            if count == 1 and is_fixed(padded) and 0 < padded < self.span[axis]:
                size[axis], stride[axis] = (padded - 1) // self.dilation[axis] + 1, padded
        return replace(self, size=tuple(size), stride=tuple(stride))

    def _positions(self, axis: int, extent: int) -> int:
        before, stride = self.pad_before[axis], self.stride[axis]
        room = before + extent + self.pad_after[axis] - self.span[axis]
        if not self.ceil_mode:
            return room // stride + 1
        # As in PyTorch, a window that would start past the input is dropped.
        whole, inside = (room + stride - 1) // stride + 1, (before + extent - 1) // stride + 1
        return greatest(least(whole, inside), whole - 1)


def unless_all(values: Shape | None, default: int) -> Shape | None:
    """Return None if all values are the default, so that the IR omits the property."""
    return None if values is None or all(value == default for value in values) else values
