"""Matrix products, convolutions and pools, told apart by the loops that their operands share."""

from collections.abc import Sequence
from math import prod

from itc_mlir.dialects import itc
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.linalg.labels import Label, Labelled, Loops, Slide, apart, loops_in
from itc_mlir.transforms.driver import Declined


def contraction(loops: Loops, order: Sequence[int], a: Labelled, b: Labelled) -> Labelled:
    """The sum of `a * b` over the reduction loops. `order` lists the loops of the result."""
    if _slides(b):
        a, b = b, a
    in_a, in_b = loops_in(a.labels), loops_in(b.labels)
    both = [loop for loop in order if loop in in_a and loop in in_b]
    rows = [loop for loop in order if loop in a.labels and loop not in in_b]
    columns = [loop for loop in order if loop in b.labels and loop not in in_a]
    summed = [loop for loop in a.labels if loop in loops.reduced]
    if slides := _slides(a):
        if {*both} - {*a.labels} or _slides(b):
            raise Declined("its weight varies with the position of the window")
        image = a.merged(rows, both + summed, *apart(slides))
        weight = b.merged(both + columns, summed, *([slide.tap] for slide in slides))
        window, groups = _window(loops, slides), prod(loops.extents[loop] for loop in both)
        result = image.apply(
            itc.ConvOp, weight, stride=window.stride, dilation=window.dilation, groups=groups
        )
        return _split(loops, result, [*rows, *both, *columns, *(x.position for x in slides)])
    if rows and columns and order.index(columns[-1]) < order.index(rows[-1]):
        a, b, rows, columns = b, a, columns, rows
    # Without a batch, the rows keep their axes, as those of a linear do.
    left = a.merged(*apart(both), *([rows] if both or not rows else apart(rows)), summed)
    right = b.merged(*apart(both), summed, columns)
    return _split(loops, left.apply(itc.MatmulOp, right), [*both, *rows, *columns])


def pooling(loops: Loops, kind: str, x: Labelled) -> Labelled:
    slides = _slides(x)
    others = [label for label in x.labels if label not in (None, *slides, *loops.reduced)]
    if kind == "prod" or not loops.long(loops.reduced) <= {slide.tap for slide in slides}:
        raise Declined("it is no sum, maximum or minimum over a window")
    image, window = x.merged(others[:-1], others[-1:], *apart(slides)), _window(loops, slides)
    if kind == "sum":
        result = image.apply(itc.AvgPoolOp, window, divisor=1)
    elif kind == "max":
        result = image.apply(itc.MaxPoolOp, window)
    else:
        reverse = Value.__neg__ if image.is_float else Value.__invert__
        result = reverse(reverse(image).apply(itc.MaxPoolOp, window))
    return _split(loops, result, [*others, *(slide.position for slide in slides)])


def _slides(x: Labelled) -> list[Slide]:
    return [label for label in x.labels if isinstance(label, Slide)]


def _window(loops: Loops, slides: Sequence[Slide]) -> itc.Window:
    _, stride, taps, dilation = zip(*slides, strict=True)
    no_padding = (0,) * len(slides)
    return itc.Window(
        tuple(loops.extents[tap] for tap in taps), stride, dilation, no_padding, no_padding
    )


def _split(loops: Loops, value: Value, labels: Sequence[Label]) -> Labelled:
    return Labelled(value.reshape(loops.extents[loop] for loop in loops_in(labels)), tuple(labels))
