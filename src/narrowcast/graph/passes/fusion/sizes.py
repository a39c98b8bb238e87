"""Follow sizes through a graph as formulas in the inputs' named axes.

ONNX's own inference loses them at the first computed shape. Here it does only one node at a time,
and `size_rules` adds the arithmetic. Layers repeat, so most nodes are answered from a cache.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
import sympy
from onnx.reference import ReferenceEvaluator

from narrowcast.graph.passes.fusion.size_rules import Dims, Fact, Size, content_of, dims_of
from narrowcast.graph.types import schema_of, tensor_type
from narrowcast.graph.walk import opset_of
from narrowcast.graph.weights import constant_of

_SMALL = 16
"""The content of a tensor is followed up to this many elements."""
_UNKNOWN = Fact(None, None)
_LIKE_FIRST_INPUT = {
    "MultiHeadAttention": (0,),
    "RotaryEmbedding": (0,),
    "SkipSimplifiedLayerNormalization": (0, 3),
}
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class Sizes:
    def __init__(self, model: ir.Model) -> None:
        self._opset = opset_of(model)
        self._facts: dict[ir.Value, Fact] = {}
        self._inferred: dict[Hashable, list[Fact]] = {}
        self._by_name: dict[str, Size] = {}
        for value in model.graph.inputs:
            dims = None if value.shape is None else tuple(map(self._declared, value.shape))
            self._facts[value] = _completed(Fact(tensor_type(value), dims))
        for node in model.graph.all_nodes():  # in order, so that `fact` never recurses far
            self._visit(node)

    def fact(self, value: ir.Value | None) -> Fact:
        if value is None:
            return _UNKNOWN
        if value not in self._facts:
            if (tensor := constant_of(value)) is not None:
                is_small = tensor.size <= _SMALL and tensor.dtype.numpy().kind in "biuf"
                content = tuple(tensor.numpy().ravel().tolist()) if is_small else None
                self._facts[value] = Fact(tensor.dtype, tuple(tensor.shape.numpy()), content)
            elif (node := value.producer()) is not None:
                self._visit(node)
        return self._facts.get(value, _UNKNOWN)

    def dims(self, value: ir.Value | None) -> Dims:
        """Return a value's sizes, which are empty if even its rank is unknown."""
        return self.fact(value).dims or ()

    def _declared(self, dim: int | ir.SymbolicDim) -> Size | None:
        if isinstance(dim, int):
            return dim if dim >= 0 else None
        return sympy.Symbol(dim.value, integer=True, nonnegative=True) if dim.value else None

    def _visit(self, node: ir.Node) -> None:
        given = tuple(map(self.fact, node.inputs))
        if node.domain:
            like = _LIKE_FIRST_INPUT.get(node.op_type, ())
            found = [given[0] if index in like else _UNKNOWN for index in range(len(node.outputs))]
        elif (operation := operation_of(node)) is None:
            found = []
        elif (operation, given) in self._inferred:
            found = self._inferred[operation, given]
        else:
            found = self._inferred[operation, given] = self._infer(node, given)
        for index, value in enumerate(node.outputs):
            fact = found[index] if found else _UNKNOWN
            self._facts[value] = _completed(fact._replace(dtype=fact.dtype or tensor_type(value)))

    def _infer(self, node: ir.Node, given: Sequence[Fact]) -> list[Fact]:
        proto = ir.serde.serialize_node(node)
        facts = {name: fact for name, fact in zip(proto.input, given, strict=True) if name}
        schema = schema_of(node.op_type, "", self._opset)
        if schema is None or any(fact.dtype is None for fact in facts.values()):
            return []
        arrays = {name: array for name, f in facts.items() if (array := f.array()) is not None}
        try:
            types = onnx.shape_inference.infer_node_outputs(
                schema,
                proto,
                {name: self._to_type(fact) for name, fact in facts.items()},
                {name: onnx.numpy_helper.from_array(array) for name, array in arrays.items()},
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return []
        first, *others = (self._to_fact(types.get(name)) for name in proto.output)
        first = first._replace(dims=dims_of(node, given, first.dims))
        if not others and first.dtype is not None and first.is_within(_SMALL):
            content = content_of(node, given)
            if content is None and len(arrays) == len(facts):
                content = self._evaluate(proto, arrays)
            first = first._replace(content=content)
        return [first, *others]

    def _evaluate(self, node: onnx.NodeProto, feed: dict[str, np.ndarray]) -> Dims | None:
        graph = onnx.GraphProto(node=[node])  # a node alone would be run at the latest opset
        with suppress(RuntimeError, TypeError, ValueError, IndexError), np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(graph, opsets={"": self._opset})
            result = np.ravel(np.asarray(evaluator.run(list(node.output), feed)))
            return tuple(result.tolist()) if result.dtype.kind in "biuf" else None
        return None

    def _to_type(self, fact: Fact) -> onnx.TypeProto:
        named = [size if isinstance(size, int) else f"${hash(size)}" for size in fact.dims or ()]
        self._by_name.update(zip(map(str, named), fact.dims or (), strict=True))
        shape = None if fact.dims is None else named
        return onnx.helper.make_tensor_type_proto(int(fact.dtype or 0), shape)

    def _to_fact(self, inferred: onnx.TypeProto | None) -> Fact:
        if inferred is None or not (tensor := inferred.tensor_type).elem_type:
            return _UNKNOWN
        dims = tuple(
            dim.dim_value if dim.HasField("dim_value") else self._by_name.get(dim.dim_param)
            for dim in tensor.shape.dim
        )
        return Fact(ir.DataType(tensor.elem_type), dims if tensor.HasField("shape") else None)


def operation_of(node: ir.Node) -> Hashable | None:
    """Return a key that is equal for nodes that compute the same function, or None if unsure."""
    settings: list[Hashable] = []
    for name, attribute in sorted(node.attributes.items()):
        if attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            return None
        if attribute.type == ir.AttributeType.TENSOR:
            settings.append(ir.serde.serialize_attribute(attribute).SerializeToString())
        else:
            settings.append((name, repr(attribute.value)))
    is_random = node.op_type.startswith(_RANDOM)
    return None if is_random else (node.domain, node.op_type, len(node.outputs), *settings)


def _completed(fact: Fact) -> Fact:
    """Give each unknown size a symbol of its own."""
    if fact.dims is None or None not in fact.dims:
        return fact
    dims = (sympy.Dummy(integer=True, nonnegative=True) if d is None else d for d in fact.dims)
    return fact._replace(dims=tuple(dims))
