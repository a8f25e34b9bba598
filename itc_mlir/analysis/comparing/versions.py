"""The ways to run a version of a model and to see its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, FunctionType, ModuleOp
from xdsl.ir import SSAValue

from itc_mlir.analysis.comparing.alignment import Values
from itc_mlir.analysis.comparing.graph import RoundingOp, quantizers_of, unfuse
from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.pipeline import legalize_if_needed
from itc_mlir.compiler.stages import optimize
from itc_mlir.dialects.module import is_at_loop_stage, main_function
from itc_mlir.dialects.types import Array, shape_of
from itc_mlir.ir.interpreter import interpret
from itc_mlir.runtime import Executable
from itc_mlir.support.sizes import depends_on_data
from itc_mlir.transforms.quantization.samples import Sample


@dataclass(frozen=True)
class Run:
    outputs: Sequence[Array]
    values: Values


class Version(ABC):
    @abstractmethod
    def outputs(self, sample: Sample) -> Sequence[Array]: ...


@dataclass
class Compiled(Version):
    """Machine code, of which only the outputs can be seen."""

    executable: Executable

    def outputs(self, sample: Sample) -> Sequence[Array]:
        return self.executable(*sample)


class Interpreted(Version):
    """Runs a module in the interpreter. The module is modified."""

    def __init__(self, module: ModuleOp) -> None:
        self.module = module
        self._prepare()

    def _prepare(self) -> None:
        unfuse(self.module)

    def outputs(self, sample: Sample) -> Sequence[Array]:
        return self.run(sample, ()).outputs

    def run(self, sample: Sample, watched: Collection[SSAValue]) -> Run:
        return self.interpret(sample, watched)

    def forced(self, sample: Sample, given: Values) -> Values:
        """Compute each value in `given`, while the ops that read it get the given array instead."""
        return self.interpret(sample, given, given).values

    def unrounded(self, sample: Sample) -> Values:
        """Compute every value with activation quantization bypassed. Weights stay quantized."""
        return self.interpret(sample, bypassed=quantizers_of(self.module)).values

    def interpret(
        self,
        sample: Sample,
        watched: Collection[SSAValue] | None = None,
        given: Values | None = None,
        bypassed: Sequence[RoundingOp] = (),
    ) -> Run:
        """Watches every value by default. A `bypassed` quantizer passes its input on as it is."""
        seen, unrounded = dict[SSAValue, Array](), dict[SSAValue, Array]()
        sources = {value: one.op.input for one in bypassed for value in one.restored}
        kept, wanted = set(sources.values()), None if watched is None else set(watched)

        def observe(value: SSAValue, array: Array) -> Array:
            array = unrounded[sources[value]] if value in sources else array
            if wanted is None or value in wanted:
                seen[value] = array
            array = given.get(value, array) if given else array
            if value in kept:
                unrounded[value] = array
            return array

        return Run(interpret(self.module, *sample, observe=observe), seen)


class Native(Interpreted):
    """Its outputs come from the real kernels, and its tensors from a copy that returns them."""

    def __init__(self, module: ModuleOp, builder: Driver) -> None:
        super().__init__(module)
        self._builder = builder
        self._tapped = dict[tuple[tuple[SSAValue, ...], ...], Executable]()

    def _prepare(self) -> None:
        """Only what fusion leaves is compared, so that the copy has the real kernels' epilogues."""
        # Integer layers leave next to no float tensors, so a quantized module stays as it is.
        if not quantizers_of(self.module):
            optimize(self.module, pack=False)

    @cached_property
    def executable(self) -> Executable:
        return self._builder.build(self.module.clone())

    def run(self, sample: Sample, watched: Collection[SSAValue]) -> Run:
        return Run(self.executable(*sample), self._tap(sample, tuple(watched), {}))

    def forced(self, sample: Sample, given: Values) -> Values:
        # An input's size cannot come from the data, so such a value's readers get it as computed.
        inputs = {x: array for x, array in given.items() if not depends_on_data(*shape_of(x))}
        return self._tap(sample, tuple(given), inputs)

    def _tap(self, sample: Sample, values: tuple[SSAValue, ...], given: Values) -> Values:
        if not values:
            return {}
        if (key := (values, tuple(given))) not in self._tapped:
            self._tapped[key] = self._builder.build(_returning(self.module, *key))
        return dict(zip(values, self._tapped[key](*sample, *given.values()), strict=True))


def version_of(module: ModuleOp, builder: Driver, native: bool = False) -> Version:
    """Wrap a module, which may be modified.

    Kernels are compiled, since they cannot be interpreted.
    """
    if is_at_loop_stage(module):
        return Compiled(builder.build(module))
    legalize_if_needed(module)
    return Native(module, builder) if native else Interpreted(module)


def _returning(module: ModuleOp, values: Sequence[SSAValue], cut: Sequence[SSAValue]) -> ModuleOp:
    """A copy that returns `values`. The readers of those in `cut` read new inputs instead."""
    copies = dict[SSAValue, SSAValue]()
    copy = module.clone(copies)
    main, returned = main_function(copy), [copies[value] for value in values]
    block = main.body.block
    *_, terminator = block.ops
    block.erase_op(terminator)
    if cut:
        for value in map(copies.__getitem__, cut):
            value.replace_all_uses_with(block.insert_arg(value.type, len(block.args)))
        if main.arg_attrs is not None:
            main.arg_attrs = ArrayAttr([*main.arg_attrs, *[DictionaryAttr({})] * len(cut)])
    block.add_op(func.ReturnOp(*returned))
    main.function_type = FunctionType.from_lists(block.arg_types, [v.type for v in returned])
    main.res_attrs = None
    return copy
