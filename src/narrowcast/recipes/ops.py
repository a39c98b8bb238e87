"""List the ops that get a recipe. An op is a node with the neighbours that belong to its work."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from narrowcast.graph.expose import visible_graphs
from narrowcast.graph.network import Network
from narrowcast.graph.paths import routed_values
from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import (
    SHAPE_READERS,
    input_at,
    inputs_of,
    int_attribute,
    is_op,
    made_by,
    name_of,
    other_input,
    sole_reader,
)
from narrowcast.graph.weights import Array, constant_of, read, scalar_of

FLOAT = ir.DataType.FLOAT
LARGE = 256
"""A constant with fewer elements is not worth a narrower type."""
_CLAMPED = ("Conv", "Add", "Mul", "AveragePool", "GlobalAveragePool")


@dataclass(frozen=True)
class Weight:
    """A weight is an initializer that is viewed as a matrix [groups, inputs, outputs]."""

    name: str
    tensor: ir.TensorProtocol
    output_axis: int
    groups: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        channels = self.tensor.shape.numpy()[self.output_axis]
        return self.groups, self.tensor.size // channels, channels // self.groups

    @property
    def key(self) -> str:
        return f"{self.name}|{self.output_axis}"

    def matrix(self) -> Array:
        groups, inputs, outputs = self.shape
        by_output = np.moveaxis(read(self.tensor), self.output_axis, 0)
        return by_output.reshape(groups, outputs, inputs).transpose(0, 2, 1)

    def stored(self, matrix: Array) -> Array:
        """Rearrange a [groups, inputs, outputs] matrix into the initializer's own layout."""
        dims = list(self.tensor.shape.numpy())
        by_output = matrix.transpose(0, 2, 1).reshape(dims.pop(self.output_axis), *dims)
        return np.ascontiguousarray(np.moveaxis(by_output, 0, self.output_axis))


@dataclass(frozen=True)
class Window:
    """A window describes how a convolution cuts its input into rows."""

    kernel: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class Product:
    """A product is an op that computes gain · (source × weight) + bias."""

    source: str
    weight: Weight
    bias: Array | None = None
    gain: float = 1.0
    window: Window | None = None
    twin_source: str | None = None
    """This is the input of the same product in another branch or graph, whose rows it shares."""

    @property
    def rows_key(self) -> str:
        """Return a key that is equal for products that read the same input rows."""
        source = self.twin_source or self.source
        return source if self.window is None else f"{source}|{self.window}"


@dataclass(frozen=True, eq=False)
class Op:
    member: str
    node: ir.Node
    tail: ir.Node | None
    """This is a following bias or clamp that the CPU's integer kernels apply at no cost."""
    product: Product | None
    in_body: bool
    in_loop: bool
    """This is True inside a body other than If's, where values cannot be observed."""
    is_routed: bool = False
    """The data selects which rows reach it."""

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def linear(self) -> Product | None:
        return self.product if self.product and self.product.window is None else None

    @property
    def result(self) -> ir.Value:
        return (self.tail or self.node).outputs[0]

    @property
    def activations(self) -> list[ir.Value]:
        """Return the inputs that are not stored in the model."""
        return [value for value in inputs_of(self.node) if stored_behind(value) is None]

    @property
    def constants(self) -> dict[str, ir.TensorProtocol]:
        """Return the initializers that the op reads, by name."""
        nodes = [self.node, *([self.tail] if self.tail else [])]
        stored = (stored_behind(value) for node in nodes for value in inputs_of(node))
        return {name_of(v): v.const_value for v in stored if v and v.const_value is not None}


def stored_behind(value: ir.Value | None) -> ir.Value | None:
    """Return the initializer that a value is, or is the transpose of (as with tied weights)."""
    if constant_of(value) is not None:
        return value
    transpose = made_by(value, "Transpose")
    if transpose is None or value is None or value.is_graph_output():
        return None
    tensor = constant_of(transpose.inputs[0])
    swaps = tuple(transpose.attributes.get_ints("perm", (1, 0))) == (1, 0)
    return transpose.inputs[0] if tensor is not None and len(tensor.shape) == 2 and swaps else None


def weight_at(node: ir.Node, index: int) -> Weight | None:
    """Return a large fp32 constant input, with the axis along which its scale should vary."""
    value = input_at(node, index)
    stored = stored_behind(value)
    tensor = constant_of(stored)
    if tensor is None or tensor.dtype != FLOAT or tensor.size < LARGE or len(tensor.shape) < 2:
        return None
    axis, groups = _natural_axis(node, index, tensor), 1
    if is_op(node, "Conv") and index == 1:
        groups = int_attribute(node, "group", 1)
    return Weight(name_of(stored), tensor, axis if stored is value else 1 - axis, groups)


def list_ops(network: Network, *, absorb: bool) -> list[Op]:
    """Return an op for every node that reads or makes values at run time, in graph order."""
    ops, absorbed = [], set[ir.Node | None]()
    visible = {graph for model in network.models.values() for graph in visible_graphs(model.graph)}
    routed = {value for model in network.models.values() for value in routed_values(model.graph)}
    for member, node in network.nodes():
        is_tie = len(node.outputs) == 1 and stored_behind(node.outputs[0]) is not None
        if node in absorbed or is_tie or is_op(node, *SHAPE_READERS):
            continue
        tail = _tail(node) if absorb else None
        absorbed.add(tail)
        in_body = node.graph is not network.models[member].graph
        place = in_body, node.graph not in visible, not routed.isdisjoint(node.outputs)
        ops.append(Op(member, node, tail, _product(node, tail), *place))
    return _pool_twins(ops)


def _pool_twins(ops: list[Op]) -> list[Op]:
    """Give a product that several branches or graphs repeat one set of statistics.

    Its weight is then rounded alike in each, and can be stored once.
    """
    firsts: dict[tuple[str, int], str] = {}
    twins: dict[str, str] = {}
    uses: Counter[tuple[object, str]] = Counter()
    for op in ops:
        if (product := op.product) is not None and not op.in_loop:
            uses[place := (op.node.graph, product.weight.key)] += 1
            own = twins.get(product.source, product.source)
            twins.setdefault(product.source, firsts.setdefault((place[1], uses[place]), own))
    return [
        replace(op, product=replace(op.product, twin_source=twins.get(op.product.source)))
        if op.product
        else op
        for op in ops
    ]


def _natural_axis(node: ir.Node, index: int, tensor: ir.TensorProtocol) -> int:
    dims = tensor.shape.numpy()
    if is_op(node, "MatMul"):
        return len(dims) - (1 if index == 1 else 2)
    if is_op(node, "Gemm") and index == 1:
        return 1 - int_attribute(node, "transB")
    if is_op(node, "ConvTranspose", "LSTM", "GRU", "RNN") and len(dims) > 2:
        return 1
    if is_op(node, "Conv"):
        return 0
    if node.domain and len(dims) == 2:  # ONNX Runtime's fused products take [inputs, outputs]
        return 1
    return next((axis for axis, dim in enumerate(dims[:-1]) if dim > 1), 0)


def _matrix_weight(node: ir.Node) -> Weight | None:
    """Return the weight of a plain x · W or of a convolution, and otherwise None."""
    if not is_op(node, "MatMul", "Gemm", "Conv") or stored_behind(node.inputs[0]) is not None:
        return None
    weight = weight_at(node, 1) or _small_filter(node)
    if weight is None or int_attribute(node, "transA"):
        return None
    return weight if node.op_type == "Conv" or len(weight.tensor.shape) == 2 else None


def _small_filter(node: ir.Node) -> Weight | None:
    """Return a Conv's filter however small: it may mean much work, or split an integer region."""
    tensor = constant_of(node.inputs[1])
    if node.op_type != "Conv" or tensor is None or tensor.dtype != FLOAT or not tensor.size:
        return None
    return Weight(name_of(node.inputs[1]), tensor, 0, int_attribute(node, "group", 1))


def _bias(value: ir.Value | None, outputs: int, *, most_axes: int) -> Array | None:
    tensor = constant_of(value)
    if tensor is None or len(tensor.shape) > most_axes:
        return None
    fits = tensor.size == outputs and tensor.shape.numpy()[-1:] == (outputs,)
    return np.array(read(tensor)).ravel() if fits else None


def _tail(node: ir.Node) -> ir.Node | None:
    if not node.outputs or tensor_type(result := node.outputs[0]) not in (FLOAT, None):
        return None
    if is_op(node, "MatMul") and (weight := _matrix_weight(node)):
        add = sole_reader(result, "Add")
        bias = add and _bias(other_input(add, result), weight.shape[2], most_axes=1)
        return None if bias is None else add
    clamp = sole_reader(result, "Relu", "Clip") if is_op(node, *_CLAMPED) else None
    if clamp is None or clamp.op_type == "Relu":
        return clamp
    low, high = (
        scalar_of(bound) if (bound := input_at(clamp, i)) else clamp.attributes.get_float(name, end)
        for i, name, end in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    return clamp if low == 0 and high is not None and clamp.inputs[0] is result else None


def _product(node: ir.Node, tail: ir.Node | None) -> Product | None:
    if (weight := _matrix_weight(node)) is None:
        return None
    groups, _, outputs = weight.shape
    given = input_at(node, 2)
    if node.op_type == "MatMul" and tail is not None:
        given = other_input(tail, node.outputs[0])
    bias = _bias(given, groups * outputs, most_axes=2)
    if given is not None and bias is None:
        return None
    source, attributes = name_of(node.inputs[0]), node.attributes
    if node.op_type != "Conv":
        bias = None if bias is None else bias * np.float32(attributes.get_float("beta", 1.0))
        return Product(source, weight, bias, attributes.get_float("alpha", 1.0))
    kernel = tuple(weight.tensor.shape.numpy()[2:])
    dilations = tuple(attributes.get_ints("dilations", (1,) * len(kernel)))
    padding = tuple(attributes.get_ints("pads", (0,) * 2 * len(kernel)))
    if attributes.get_string("auto_pad", "").startswith("SAME"):
        padding = tuple(-(-d * (k - 1) // 2) for k, d in zip(kernel, dilations, strict=True)) * 2
    return Product(source, weight, bias, window=Window(kernel, dilations, padding, groups))
