"""From a named graph to ONNX nodes."""

import numpy as np
import onnx
from onnx import helper
from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import Array, dtype_of, shape_of
from itc_mlir.exporters.onnx import elementwise, layers, movement, quantization, recurrent  # noqa: F401
from itc_mlir.exporters.onnx.builder import OnnxBuilder, Tensor, translate
from itc_mlir.support.sizes import NeedsFixedSize, is_fixed, roots_of
from itc_mlir.transforms.handover.graph import Graph
from itc_mlir.transforms.handover.stripping import Reading, operands_reading
from itc_mlir.transforms.values import size_of


def convert(graph: Graph, opset: int, quantized: bool) -> tuple[onnx.GraphProto, dict[str, Array]]:
    """The graph and, apart from it, its initializers. Unless `quantized`, it is in float."""
    return _Conversion(graph, opset, quantized).run()


class _Conversion:
    def __init__(self, graph: Graph, opset: int, quantized: bool) -> None:
        self._graph, self._quantized, self._names = graph, quantized, graph.names.tensors
        self._b = OnnxBuilder(opset, [*self._names.values(), *graph.names.nodes.values()])
        self._current = dict[SSAValue, Tensor]()
        """What the readers of each value read: the tensor, or its dequantized form."""
        self._shapes = list[onnx.ValueInfoProto]()

    def run(self) -> tuple[onnx.GraphProto, dict[str, Array]]:
        block, absorbed = self._graph.block, set[Operation]()
        for name, (number, axis, step, offset) in roots_of([*map(shape_of, block.args)]).items():
            self._b.symbols[name] = (self._names[block.args[number]], axis, step, offset)
        for argument in block.args:
            self._define(argument)
        for op in self._graph.nodes:
            if op not in absorbed:
                absorbed.update(self._convert(op))
        assert block.last_op is not None
        inputs = [_info(self._names[argument], argument) for argument in block.args]
        outputs = [self._output(block.last_op, n) for n in range(len(block.last_op.operands))]
        inner = (one for node in self._b.nodes for entry in node.attribute for one in entry.g.node)
        read = {name for node in (*self._b.nodes, *inner) for name in node.input}
        proto = helper.make_graph(self._b.nodes, "main", inputs, outputs, value_info=self._shapes)
        return proto, {name: array for name, array in self._b.initializers.items() if name in read}

    def _convert(self, op: Operation) -> list[Operation]:
        """Gives the later ops that its node has taken in."""
        b, node, affine = self._b, self._graph.names.nodes[op], self._affine(op)
        sites = [*(Reading(op, position) for position in range(len(op.operands))), *affine]
        operands, results = list(map(self._read, sites)), (affine[-1].op if affine else op).results
        b.begin(node)
        try:
            if any(map(size_of, results)):
                made = translate(op, b, *operands)
            else:
                made = [b.constant(np.zeros(shape_of(one)), dtype_of(one)) for one in results]
        except NeedsFixedSize as error:
            raise NeedsFixedSize(error.symbols, f"in ONNX, {describe(op)}") from None
        names = [self._names[result] for result in results]
        b.rename([made] if isinstance(made, str) else made, names, node)
        for result in results:
            self._shapes.append(_info(self._names[result], result))
            self._define(result)
        return [site.op for site in affine]

    def _affine(self, op: Operation) -> list[Reading]:
        """A norm's gain and bias, as far as nothing is quantized between them and the norm."""
        kinds = {itc.LayerNormOp: (itc.MulOp, itc.AddOp), itc.RmsNormOp: (itc.MulOp,)}
        found, value = list[Reading](), op.results[0]
        for kind in kinds.get(type(op), ()):
            site, *others = operands_reading(value)
            if (
                others
                or not isinstance(site.op, kind)
                or self._graph.encodings.keys() & {value, site}
            ):
                break
            vector = site.op.operands[1 - site.position]
            if itc.constant_value(vector) is None or shape_of(vector) != shape_of(value)[-1:]:
                break
            found.append(Reading(site.op, 1 - site.position))
            value = site.op.results[0]
        return found

    def _define(self, value: SSAValue) -> None:
        name, array = self._names[value], itc.constant_value(value)
        encoding = self._graph.encodings.get(value) if self._quantized else None
        self._b.begin(name)
        if encoding and array is not None:
            name = quantization.dequantized_weight(self._b, name, array, encoding)
        elif encoding:
            name = quantization.round_trip(self._b, name, shape_of(value), encoding)
        elif array is not None:
            self._b.initializers[name] = array
        self._current[value] = name

    def _read(self, site: Reading) -> Tensor:
        """An encoding holds for all of a tensor's readers, so one reader's needs a new tensor."""
        value, name = site.op.operands[site.position], self._names[site]
        if value not in self._current:
            self._define(value)
        if (encoding := self._graph.encodings.get(site)) is None:
            return self._current[value]
        self._b.begin(name)
        if site.op is self._graph.block.last_op:
            name = self._current[value]
        else:
            self._b.rename([self._current[value]], [name], None)
        if self._quantized:
            return quantization.round_trip(self._b, name, shape_of(value), encoding)
        return name

    def _output(self, terminator: Operation, position: int) -> onnx.ValueInfoProto:
        site = Reading(terminator, position)
        source, name = self._read(site), self._names[site]
        self._b.begin(name)
        self._b.rename([source], [name], None)
        return _info(name, terminator.operands[position])


def _info(name: Tensor, value: SSAValue) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(dtype_of(value))
    return helper.make_tensor_value_info(
        name, element, [dim if is_fixed(dim) else str(dim) for dim in shape_of(value)]
    )
