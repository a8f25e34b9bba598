"""A random function, with the arrays to call it on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from random import Random

import numpy as np
from xdsl.ir.affine import AffineExpr

from itc_mlir.dialects.types import Array
from tools.random_linalg.scalars import FLOATS, Scalar, Writer, bits

DTYPES = {"f32": "f4", "f64": "f8", "i1": "?", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8"}
_EXTENTS = (1, 2, 2, 3, 3, 4, 5, 8, 11, 17, 32)
_MOST_ELEMENTS = 600


@dataclass(frozen=True)
class Tensor:
    name: str
    element: str
    shape: tuple[int, ...]
    hidden: tuple[bool, ...]
    """The axes that its type shows as `?`."""

    @property
    def type(self) -> str:
        axes = (
            "?x" if hidden else f"{n}x" for n, hidden in zip(self.shape, self.hidden, strict=True)
        )
        return f"tensor<{''.join(axes)}{self.element}>"

    @property
    def typed(self) -> str:
        return f"{self.name} : {self.type}"


@dataclass(frozen=True)
class Function:
    text: str
    arguments: list[Tensor]
    inputs: list[Array]
    results: list[Tensor]


def random_function(seed: int) -> Function:
    g = _Generator(Random(seed))
    arguments = [g.argument(number) for number in range(g.random.randint(1, 3))]
    g.tensors = [*arguments]
    steps = (
        *[g.generic] * 6,
        g.on_tensors,
        g.slice,
        g.insert,
        g.pad,
        g.reshape,
        g.concat,
        g.loop,
        g.branch,
    )
    for _ in range(g.random.randint(1, 3)):
        g.tensors.append(g.random.choice(steps)(g.random.choice(g.tensors[-2:])))
    results = [g.storable(x) for x in g.tensors[len(arguments) :][-2:]]
    types = ", ".join(x.type for x in results)
    head = f"func.func @f{seed}({', '.join(x.typed for x in arguments)}) -> ({types}) {{"
    last = f"return {', '.join(x.name for x in results)} : {types}"
    inputs = [_array(np.random.default_rng([seed, n]), x) for n, x in enumerate(arguments)]
    return Function("\n".join([head, *g.lines, last, "}"]), arguments, inputs, results)


def _array(rng: np.random.Generator, x: Tensor) -> Array:
    if x.element not in FLOATS:
        most = 1 << rng.choice([1, 3, bits(x.element)]).item() - 1
        return np.asarray(rng.integers(-most, most, x.shape)).astype(DTYPES[x.element])
    special = rng.choice([np.nan, np.inf, -np.inf], x.shape)
    is_special = rng.random(x.shape) < rng.choice([0, 0, 0.1])
    return np.where(is_special, special, rng.integers(-6, 7, x.shape) / 2).astype(DTYPES[x.element])


class _Generator(Writer):
    tensors: list[Tensor]

    def argument(self, number: int) -> Tensor:
        shape = self.shape(self.random.randint(1, 3))
        hidden = tuple(self.random.random() < 0.35 for _ in shape)
        return Tensor(f"%a{number}", self.random.choice([*DTYPES]), shape, hidden)

    def shape(self, rank: int) -> tuple[int, ...]:
        while prod(shape := tuple(self.random.choices(_EXTENTS, k=rank))) > _MOST_ELEMENTS:
            pass
        return shape

    def made(self, text: str, like: Tensor) -> Tensor:
        return replace(like, name=self.value(text))

    def index(self, number: int) -> Scalar:
        return self.constant(number, "index")

    def extent(self, x: Tensor, axis: int) -> Scalar:
        return Scalar(
            self.value(f"tensor.dim {x.name}, {self.index(axis).name} : {x.type}"), "index"
        )

    def size(self, x: Tensor, axis: int, more: int = 0) -> str:
        if not x.hidden[axis]:
            return str(x.shape[axis] + more)
        return self.op("arith.addi", self.extent(x, axis), self.index(more)).name

    def element(self, x: Tensor, known: Sequence[Scalar] = ()) -> Scalar:
        """At a place that the known scalars decide, if there are any."""
        places = [
            self.position(self.random.choice(known), self.extent(x, axis))
            if known
            else self.index(self.random.randrange(n))
            for axis, n in enumerate(x.shape)
        ]
        listed = ", ".join(place.name for place in places)
        return Scalar(self.value(f"tensor.extract {x.name}[{listed}] : {x.type}"), x.element)

    def generated(self, like: Tensor, sizes: Sequence[str]) -> Tensor:
        """A new tensor whose elements follow from their places."""
        varying = ", ".join(size for size, hidden in zip(sizes, like.hidden, strict=True) if hidden)
        if not like.shape or self.random.random() < 0.5:
            empty, number = (
                self.value(f"tensor.empty({varying}) : {like.type}"),
                self.any_number(like.element),
            )
            return self.made(
                f"linalg.fill ins({number.name} : {number.type}) outs({empty} : {like.type}) -> {like.type}",
                like,
            )
        result = self.made(f"tensor.generate {varying} {{", like)
        self.yield_from_places(len(like.shape), like.element, f"}} : {like.type}")
        return result

    def arguments(self, types: Sequence[str]) -> list[Scalar]:
        known = [Scalar(f"%b{len(self.lines)}_{n}", type_) for n, type_ in enumerate(types)]
        self.lines.append(f"^bb0({', '.join(f'{x.name}: {x.type}' for x in known)}):")
        return known

    def yield_from_places(self, rank: int, element: str, end: str) -> None:
        value = self.expression(
            self.arguments(["index"] * rank) or [self.any_number("i8")], element, 1
        )
        self.lines += [f"tensor.yield {value.name} : {element}", end]

    def subscript(self, extents: Sequence[int], limit: int | None = None) -> tuple[str, int]:
        """An affine expression of the loops, and the extent that it needs."""
        while True:
            a, b = (AffineExpr.dimension(self.random.randrange(len(extents))) for _ in range(2))
            n, constant = self.random.randint(2, 3), AffineExpr.constant(self.random.randint(0, 1))
            linear = (constant, a * n + b, a + b, a + 1, -a + (extents[a.position] - 1))
            chosen = self.random.choice((*linear, a // n, a % n, (a + 1).ceil_div(n)))
            near_ends = ({0, *range(max(0, extent - n), extent)} for extent in extents)
            need = 1 + max(chosen.eval(point, []) for point in product(*near_ends))
            if limit is None or need <= limit:
                return str(chosen), need

    def generic(self, x: Tensor) -> Tensor:
        if not (rank := len(x.shape)):
            return self.on_tensors(x)
        others = self.random.choices(self.tensors, k=self.random.randint(0, 2))
        rows = [[f"d{loop}" for loop in range(rank)]]
        for other in others:
            same = ([f"d{loop}" for loop in range(rank) if x.shape[loop] == n] for n in other.shape)
            pairs = zip(same, other.shape, strict=True)
            rows.append(
                [
                    self.random.choice([*plain * 3, self.subscript(x.shape, n)[0]])
                    for plain, n in pairs
                ]
            )
        kept = self.random.sample(
            range(rank), self.random.choice([rank, self.random.randint(0, rank)])
        )
        row, shape, hidden = (
            [f"d{n}" for n in kept],
            [x.shape[n] for n in kept],
            [x.hidden[n] for n in kept],
        )
        sizes = [self.size(x, loop) for loop in kept]
        if is_odd := self.random.random() < 0.25:
            (text, need), at = self.subscript(x.shape), self.random.randint(0, len(row))
            row[at:at], shape[at:at], hidden[at:at], sizes[at:at] = (
                [text],
                [need + self.random.randint(0, 1)],
                [False],
                [""],
            )
        outs = [
            self.generated(
                Tensor(
                    "",
                    self.random.choice([x.element, self.any_type()]),
                    tuple(shape),
                    tuple(hidden),
                ),
                sizes,
            )
            for _ in range(self.random.choice([1, 1, 1, 2]))
        ]
        if kept == [*range(rank)] and not is_odd and self.random.random() < 0.3:
            outs[0] = x
        ins, loops = [x, *others], ", ".join(rows[0])
        maps = ", ".join(
            f"affine_map<({loops}) -> ({', '.join(one)})>" for one in [*rows, *[row] * len(outs)]
        )
        kinds = ", ".join('"parallel"' if n in kept else '"reduction"' for n in range(rank))
        lists = [
            f"{', '.join(t.name for t in part)} : {', '.join(t.type for t in part)}"
            for part in (ins, outs)
        ]
        name = self.value(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} ins({lists[0]}) outs({lists[1]}) {{",
            len(outs),
        )
        self.body(ins, outs, rank, accumulates=is_odd or len(kept) < rank)
        self.lines.append(f"}} -> ({', '.join(t.type for t in outs)})")
        return replace(outs[-1], name=name + f"#{len(outs) - 1}" * (len(outs) > 1))

    def body(self, ins: list[Tensor], outs: list[Tensor], rank: int, accumulates: bool) -> None:
        arguments = self.arguments([x.element for x in (*ins, *outs)])
        known, totals = arguments[: len(ins)], arguments[len(ins) :]
        if self.random.random() < 0.3:
            known.append(
                Scalar(self.value(f"linalg.index {self.random.randrange(rank)} : index"), "index")
            )
        if self.random.random() < 0.2:
            known.append(self.element(self.random.choice(self.tensors), known))
        if self.random.random() < 0.08:
            name = self.value(f"scf.if {self.expression(known, 'i1').name} -> (i12) {{")
            for end in ("} else {", "}"):
                self.lines += [f"scf.yield {self.expression(known, 'i12', 1).name} : i12", end]
            known.append(Scalar(name, "i12"))
        yielded = list[Scalar]()
        for total in totals:
            reads_total = total.type not in FLOATS and self.random.random() < 0.2
            term = self.expression(
                [*known, *totals * reads_total], total.type, self.random.randint(0, 2)
            )
            is_combined = self.random.random() < (0.9 if accumulates else 0.2)
            yielded.append(self.combined(total, term, exactly=True) if is_combined else term)
        self.lines.append(
            f"linalg.yield {', '.join(x.name for x in yielded)} : {', '.join(x.type for x in yielded)}"
        )

    def on_tensors(self, x: Tensor) -> Tensor:
        other = self.generated(x, [self.size(x, axis) for axis in range(len(x.shape))])
        is_float, truths = x.element in FLOATS, replace(x, element="i1")
        total = self.made(
            f"arith.{'addf' if is_float else 'muli'} {x.name}, {other.name} : {x.type}", x
        )
        test = self.value(
            f"arith.{'cmpf ogt' if is_float else 'cmpi ult'}, {x.name}, {other.name} : {x.type}"
        )
        return self.made(
            f"arith.select {test}, {x.name}, {total.name} : {truths.type}, {x.type}", x
        )

    def storable(self, x: Tensor) -> Tensor:
        if x.element in DTYPES:
            return x
        kind, element = (
            ("extf", "f32")
            if x.element in FLOATS
            else (self.random.choice(("extsi", "extui")), "i64")
        )
        wide = replace(x, element=element)
        return self.made(f"arith.{kind} {x.typed} to {wide.type}", wide)

    def region(self, x: Tensor) -> tuple[str, Tensor, list[str]]:
        """A slice's lists, its type and its sizes. An offset may come from the data."""
        offsets, sizes, steps, shape = list[str](), list[str](), list[str](), list[int]()
        for axis, extent in enumerate(x.shape):
            step = self.random.choice([1, 1, 2])
            shape.append(count := self.random.randint(1, (extent - 1) // step + 1))
            room = extent - (count - 1) * step
            offset = str(self.random.randrange(room))
            if self.random.random() < 0.25:
                offset = self.position(
                    self.element(self.random.choice(self.tensors)), self.index(room)
                ).name
            offsets.append(offset)
            steps.append(str(step))
            sizes.append(
                self.size(x, axis, count - extent) if self.random.random() < 0.5 else str(count)
            )
        lists = " ".join(f"[{', '.join(row)}]" for row in (offsets, sizes, steps))
        kept = [n for n, size in enumerate(sizes) if size != "1" or self.random.random() < 0.5]
        part = Tensor(
            "", x.element, tuple(shape[n] for n in kept), tuple("%" in sizes[n] for n in kept)
        )
        return lists, part, [sizes[n] for n in kept]

    def slice(self, x: Tensor) -> Tensor:
        lists, part, _ = self.region(x)
        return self.made(f"tensor.extract_slice {x.name}{lists} : {x.type} to {part.type}", part)

    def insert(self, x: Tensor) -> Tensor:
        lists, part, sizes = self.region(x)
        part = self.generated(part, sizes)
        return self.made(
            f"tensor.insert_slice {part.name} into {x.name}{lists} : {part.type} into {x.type}", x
        )

    def pad(self, x: Tensor) -> Tensor:
        if not x.shape:
            return self.on_tensors(x)
        lows, highs = ([self.random.randint(0, 2) for _ in x.shape] for _ in range(2))
        rows, hidden = [[*map(str, lows)], [*map(str, highs)]], [*x.hidden]
        if self.random.random() < 0.5:
            count = self.random.randint(2, 4)
            rows[0][0], hidden[0] = (
                self.op("arith.remui", self.extent(x, 0), self.index(count)).name,
                True,
            )
            lows[0] = x.shape[0] % count
        shape = tuple(map(sum, zip(lows, x.shape, highs, strict=True)))
        like = Tensor("", x.element, shape, tuple(hidden))
        result = self.made(
            f"tensor.pad {x.name} low[{', '.join(rows[0])}] high[{', '.join(rows[1])}] {{", like
        )
        self.yield_from_places(len(shape), x.element, f"}} : {x.type} to {like.type}")
        return result

    def reshape(self, x: Tensor) -> Tensor:
        if not x.shape:
            return self.on_tensors(x)
        flat = Tensor("", x.element, (prod(x.shape),), (any(x.hidden),))
        if len(x.shape) > 1:
            x = self.made(
                f"tensor.collapse_shape {x.name} [{[*range(len(x.shape))]}] : {x.type} into {flat.type}",
                flat,
            )
        columns = self.random.choice([n for n in range(1, 9) if x.shape[0] % n == 0])
        like = Tensor("", x.element, (x.shape[0] // columns, columns), (x.hidden[0], False))
        rows = (
            self.op("arith.divsi", self.extent(x, 0), self.index(columns)).name
            if x.hidden[0]
            else like.shape[0]
        )
        x = self.made(
            f"tensor.expand_shape {x.name} [[0, 1]] output_shape [{rows}, {columns}] : {x.type} into {like.type}",
            like,
        )
        like = replace(x, hidden=tuple(self.random.random() < 0.5 for _ in x.shape))
        return self.made(f"tensor.cast {x.typed} to {like.type}", like)

    def concat(self, x: Tensor) -> Tensor:
        if not x.shape:
            return self.on_tensors(x)
        other, axis = self.on_tensors(x), self.random.randrange(len(x.shape))
        like = replace(x, shape=tuple(n * (1 + (a == axis)) for a, n in enumerate(x.shape)))
        return self.made(
            f"tensor.concat dim({axis}) {x.name}, {other.name} : ({x.type}, {x.type}) -> {like.type}",
            like,
        )

    def loop(self, x: Tensor) -> Tensor:
        """It may read a tensor after it has updated it, or work on whole tensors."""
        bounds = [
            self.index(n).name for n in (0, self.random.randint(0, 5), self.random.randint(1, 2))
        ]
        counter, carried = (
            Scalar(f"%i{len(self.lines)}", "index"),
            replace(x, name=f"%c{len(self.lines)}"),
        )
        result = self.made(
            f"scf.for {counter.name} = {bounds[0]} to {bounds[1]} step {bounds[2]} iter_args({carried.name} = {x.name}) -> ({x.type}) {{",
            x,
        )
        versions = [x, carried]
        for _ in range(self.random.randint(1, 2)):
            known = [
                counter,
                self.element(self.random.choice([*versions, versions[-1]]), [counter]),
            ]
            value = self.converted(self.expression(known, "i8", 1), x.element)
            places = ", ".join(
                self.position(self.random.choice(known), self.extent(x, n)).name
                for n in range(len(x.shape))
            )
            versions.append(
                self.made(
                    f"tensor.insert {value.name} into {versions[-1].name}[{places}] : {x.type}", x
                )
            )
        last = (
            self.on_tensors(versions[-1])
            if self.random.random() < 0.3 and x.element not in FLOATS
            else versions[-1]
        )
        self.lines += [f"scf.yield {last.typed}", "}"]
        return result

    def branch(self, x: Tensor) -> Tensor:
        known = [self.element(x), *(self.extent(x, axis) for axis in range(len(x.shape)))]
        result = self.made(f"scf.if {self.expression(known, 'i1', 1).name} -> ({x.type}) {{", x)
        self.lines += [
            f"scf.yield {self.on_tensors(x).typed}",
            "} else {",
            f"scf.yield {x.typed}",
            "}",
        ]
        return result
