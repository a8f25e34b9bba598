"""Random scalar code whose results are all defined, and exact in any order of summing."""

from dataclasses import dataclass, field
from random import Random

FLOATS = ("f32", "f32", "f64", "f16", "bf16")
INTEGERS = ("i1", "i2", "i3", "i4", "i7", "i8", "i12", "i16", "i24", "i32", "i33", "i64")
_ON_FLOATS = ("addf", "subf", "mulf", "maximumf", "minimumf", "maxnumf", "minnumf")
_ON_BITS = ("addi", "subi", "muli", "andi", "ori", "xori", "maxsi", "minsi", "maxui", "minui")
_DIVISIONS = ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui")
_FLOAT_TESTS = ("oeq", "ogt", "ole", "one", "ord", "ueq", "uge", "ult", "une", "uno")
_INTEGER_TESTS = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")


@dataclass(frozen=True)
class Scalar:
    name: str
    type: str


def bits(type_: str) -> int:
    return int(type_.lstrip("bfi"))


@dataclass
class Writer:
    """Appends lines of MLIR."""

    random: Random
    lines: list[str] = field(default_factory=list)

    def value(self, text: str, count: int = 1) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name}{f':{count}' * (count > 1)} = {text}")
        return name

    def op(self, name: str, *operands: Scalar) -> Scalar:
        type_ = operands[-1].type
        return Scalar(self.value(f"{name} {', '.join(x.name for x in operands)} : {type_}"), type_)

    def constant(self, number: float, type_: str) -> Scalar:
        text = f"{number:.2f}" if type_ in FLOATS else str(int(number))
        return Scalar(self.value(f"arith.constant {text} : {type_}"), type_)

    def any_type(self) -> str:
        return self.random.choice(self.random.choice((FLOATS, INTEGERS, INTEGERS)))

    def any_number(self, type_: str) -> Scalar:
        if type_ in FLOATS:
            return self.constant(self.random.randint(-8, 8) / 2, type_)
        return self.constant(self.random.getrandbits(min(bits(type_), 9)), type_)

    def cast(self, kind: str, x: Scalar, type_: str) -> Scalar:
        return Scalar(self.value(f"arith.{kind} {x.name} : {x.type} to {type_}"), type_)

    def converted(self, x: Scalar, type_: str) -> Scalar:
        sign = self.random.choice("su")
        if x.type == type_:
            return x
        if x.type == "index":
            return self.converted(self.cast("index_cast", x, "i64"), type_)
        if x.type in FLOATS and type_ in FLOATS and "f32" not in (x.type, type_):
            return self.converted(self.converted(x, "f32"), type_)
        if x.type in FLOATS and type_ in FLOATS:
            return self.cast("extf" if bits(type_) > bits(x.type) else "truncf", x, type_)
        if x.type in FLOATS:
            x = self.op("arith.maxnumf", x, self.constant(-100 * (sign == "s"), x.type))
            x = self.op("arith.minnumf", x, self.constant(100, x.type))
            wide = type_ if bits(type_) >= 8 else "i12"
            return self.converted(self.cast(f"fpto{sign}i", x, wide), type_)
        if type_ in FLOATS:
            return self.cast(
                f"{sign}itofp", self.converted(x, "i3") if bits(x.type) > 4 else x, type_
            )
        return self.cast(f"ext{sign}i" if bits(type_) > bits(x.type) else "trunci", x, type_)

    def test(self, x: Scalar, y: Scalar, predicate: str | None = None) -> Scalar:
        kind, names = ("cmpf", _FLOAT_TESTS) if x.type in FLOATS else ("cmpi", _INTEGER_TESTS)
        predicate = predicate or self.random.choice(names)
        return Scalar(self.op(f"arith.{kind} {predicate},", x, y).name, "i1")

    def combined(self, x: Scalar, y: Scalar, exactly: bool = False) -> Scalar:
        """A long product of floats would round, so `exactly` leaves it out."""
        names = _ON_BITS if x.type not in FLOATS else _ON_FLOATS
        name = self.random.choice([name for name in names if name != "mulf" or not exactly])
        return self.op(f"arith.{name}", x, y)

    def position(self, x: Scalar, count: Scalar) -> Scalar:
        """An `index` that is less than `count`."""
        index = self.cast("index_castui", self.converted(x, "i16"), "index")
        return self.op("arith.remui", index, count)

    def expression(self, known: list[Scalar], type_: str, depth: int = 2) -> Scalar:
        choice = self.random.choice
        if not depth:
            return (
                self.converted(choice(known), type_)
                if self.random.random() < 0.85
                else self.any_number(type_)
            )
        own = type_ if self.random.random() < 0.5 else self.any_type()
        x, y = (self.expression(known, own, self.random.randrange(depth)) for _ in range(2))
        match choice(("plain", "plain", "test", "select", "unary", "divide", "shift")):
            case "test":
                result = self.test(x, y)
            case "select":
                result = self.op("arith.select", self.test(x, y), x, self.any_number(own))
            case "unary" if own in FLOATS:
                result = self.op(
                    choice(("arith.negf", "math.absf", "math.floor", "math.roundeven")), x
                )
            case "unary":
                counts = ("math.ctlz", "math.cttz") if own in ("i8", "i16", "i32", "i64") else ()
                result = self.op(choice(("math.absi", "math.ctpop", *counts)), x)
            case "divide" if own not in (*FLOATS, "i1"):
                is_small = self.test(
                    self.op("arith.addi", y, self.constant(1, own)), self.constant(1, own), "ule"
                )
                divisor = self.op("arith.select", is_small, self.constant(1, own), y)
                result = self.op(f"arith.{choice(_DIVISIONS)}", x, divisor)
            case "shift" if own not in (*FLOATS, "i1"):
                by = self.op("arith.remui", y, self.constant(bits(own), own))
                result = self.op(f"arith.{choice(('shli', 'shrsi', 'shrui'))}", x, by)
            case _:
                result = self.combined(x, y)
        return self.converted(result, type_)
