"""Converts a module to a float graph with named tensors and their encodings, and back."""

from functools import cached_property

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import F32, dtype_of
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.transforms.driver import insert_before, remove_dead_ops
from itc_mlir.transforms.handover import grids
from itc_mlir.transforms.handover.encoding import Encoding, Encodings, Port
from itc_mlir.transforms.handover.form import edge_form
from itc_mlir.transforms.handover.names import Names, equalized_name
from itc_mlir.transforms.handover.ports import find_ports
from itc_mlir.transforms.handover.stripping import (
    Reading,
    Site,
    operands_reading,
    strip,
    value_at,
)

WITHOUT_EQUALIZATION = 'hint: quantize with itc.Recipe("w8a8", [{"equalize": False}])'


class Graph:
    """A float copy of a module, with its encodings. Only `store_in` changes the original."""

    def __init__(self, module: ModuleOp) -> None:
        self._module = edge_form(module)
        self.block = main_function(self._module).body.block
        self.encodings = strip(self.block)
        self.names = Names(self._module)

    @property
    def nodes(self) -> list[Operation]:
        return list(self.names.nodes)

    @cached_property
    def ports(self) -> dict[Port, list[Site]]:
        return find_ports(self.nodes)

    def is_parameter(self, site: Site) -> bool:
        return not isinstance(site, Reading) and itc.constant_value(site) is not None

    def by_name(self) -> Encodings:
        """The encodings in the graph's order."""
        for op in self.nodes:
            if isinstance(op, itc.ScaledOp):
                raise UnsupportedError(f"encodings cannot describe the integers of {describe(op)}")
        named = Encodings()
        for site, name in self.names.tensors.items():
            if site in self.encodings and self.is_parameter(site):
                named.parameters[name] = self.encodings[site]
            elif site in self.encodings:
                named.activations[name] = self.encodings[site]
        return named

    def by_port(self) -> Encodings:
        """The activations' encodings as those of the PyTorch model's modules."""
        if name := next(filter(None, map(equalized_name, self.nodes)), None):
            raise UnsupportedError(
                f"encodings by layer describe the PyTorch model, which lacks the equalized "
                f"tensor {name}\n{WITHOUT_EQUALIZATION}"
            )
        port_of = {site: port for port, sites in reversed(self.ports.items()) for site in sites}
        keyed = Encodings({}, self.by_name().parameters)
        for site in self.names.tensors:
            if site in self.encodings and not self.is_parameter(site):
                keyed.activations |= dict.fromkeys(self._ports(site, port_of), self.encodings[site])
        return keyed

    def _ports(self, site: Site, port_of: dict[Site, Port]) -> list[Port]:
        """A tensor that no module gives is an input of each of its readers."""
        if site in port_of:
            sites = [site]
            is_exact = all(other in self.encodings for other in self.ports[port_of[site]])
        else:
            sites = [site] if isinstance(site, Reading) else operands_reading(site)
            is_exact = all(one in port_of and one not in self.encodings for one in sites)
        if not is_exact:
            raise UnsupportedError(
                f"{self.names.tensors[site]} is no module's input or output, so encodings by "
                "layer cannot name it\nhint: the versions that name ONNX tensors can"
            )
        return [port_of[one] for one in sites]

    def store_in(self, module: ModuleOp) -> None:
        """Write the graph into `module`, with quantize and dequantize ops.

        This consumes the graph.
        """
        for site in sorted(self.encodings, key=lambda site: isinstance(site, Reading)):
            self._annotate(site, self.encodings[site], self.names.tensors[site])
        remove_dead_ops(self._module)
        old, new = main_function(module), main_function(self._module)
        new.detach()
        module.body.block.insert_op_before(new, old)
        module.body.block.erase_op(old)

    def _annotate(self, site: Site, encoding: Encoding, name: str) -> None:
        value = value_at(site)
        if dtype_of(value) != F32:
            raise UnsupportedError(f"{name} is {dtype_of(value)}, and only float32 is quantized")
        reading = [site] if isinstance(site, Reading) else operands_reading(value)
        if (array := itc.constant_value(value)) is None:
            restored = grids.round_trip(value, encoding, name)
        elif encoding.bits == grids.BIAS_BITS and not encoding.block:
            restored = itc.ParameterOp(name, grids.rounded_bias(array, encoding, name)).result
        else:
            restored = grids.dequantized_weight(array, encoding, name)
        if isinstance(site, Reading):
            anchor = site.op
        else:
            anchor = value.op.next_op if isinstance(value, OpResult) else self.block.first_op
        assert anchor is not None
        is_computed = isinstance(value, OpResult) and array is None
        origin = value.owner if is_computed or not reading else reading[0].op
        for new in insert_before(anchor, restored):
            if new.operands and isinstance(origin, Operation):
                new.location = origin.location
        for op, position in reading:
            op.operands[position] = restored
