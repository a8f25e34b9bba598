"""The names of nodes and tensors, which the ONNX graphs and the encodings share.

layer1.0.conv1/conv           a node: its module's path, and the kind of op
layer1.0/add_1                the second of its kind in that module
layer1.0.conv1/conv_output    its result
layer1.0.conv1/conv_input_0   its operand, where that is quantized for this node alone
layer1.0.conv1.weight         a parameter, as in `state_dict()`
"""

from collections import Counter
from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import input_names, main_function
from itc_mlir.transforms.handover.form import module_path
from itc_mlir.transforms.handover.stripping import Reading, Site
from itc_mlir.transforms.quantization.annotation import TENSOR_NAME
from itc_mlir.transforms.values import parameter_name


class Namespace:
    """Gives out each name once. A repeat gets a number."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._repeats = set(taken), Counter[str]()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._taken.add(name)
        return name


class Names:
    """The node and tensor names of a float module in edge form. Quantizing does not change them."""

    def __init__(self, module: ModuleOp) -> None:
        self.nodes, self.tensors = dict[Operation, str](), dict[Site, str]()
        self._namespace, block = Namespace(), main_function(module).body.block
        *ops, results = block.ops
        parameters = (op for op in ops if isinstance(op, itc.ParameterOp))
        self._forms = Counter(op.weight.data.name.partition(":")[0] for op in parameters)
        given = dict(enumerate(input_names(module)))
        for position, argument in enumerate(block.args):
            self._name(argument, given.get(position) or f"input_{position}")
        for position in range(len(results.operands)):
            self._name(Reading(results, position), f"output_{position}")
        for op in ops:
            if not isinstance(op, itc.ParameterOp | itc.ConstantOp):
                self._name_node(op)
        for value in results.operands:
            self._name(value, parameter_name(value) or "constant")

    def _name_node(self, op: Operation) -> None:
        wanted = equalized_name(op) or f"{module_path(op)}/{op.name.removeprefix('itc.')}"
        self.nodes[op] = node = self._namespace.claim(wanted)
        for position, value in enumerate(op.operands):
            self._name(Reading(op, position), f"{node}_input_{position}")
            if value not in self.tensors:
                self._name(value, self._constant_name(value, op, position) or f"{node}_constant")
        for result in op.results:
            self._name(result, f"{node}_output")

    def _constant_name(self, value: SSAValue, reader: Operation, position: int) -> str | None:
        """A suffix such as `:transpose` stays only where it tells forms of one parameter apart."""
        name = parameter_name(value) or "constant"
        if (stem := name.partition(":")[0]) != "constant":
            return stem if self._forms[stem] == 1 else name
        # A tiny weight is written inline once a pass has changed it, which loses its name.
        if isinstance(reader, itc.WeightedOp) and position:
            return f"{module_path(reader)}.{('weight', 'bias')[position - 1]}".lstrip(".")
        return None

    def _name(self, site: Site, wanted: str) -> None:
        if site not in self.tensors:
            self.tensors[site] = self._namespace.claim(wanted)


def equalized_name(op: object) -> str | None:
    """The name of an op that quantization added, to even out the channels of a layer's input."""
    name = op.attributes.get(TENSOR_NAME) if isinstance(op, itc.BinaryOp) else None
    return name.data if isinstance(name, StringAttr) else None
