"""Bring any valid model into the one shape that the recipes expect.

Afterwards there are no local functions or Constant nodes, every weight is an initializer of the
main graph, and every node and value has a name of its own. Users' node names are kept.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import count

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants

from narrowcast.graph.ties import tie_weights
from narrowcast.graph.types import infer_types
from narrowcast.graph.walk import all_values, inputs_of, name_of, readers
from narrowcast.graph.weights import INLINE_BYTES, Borrowed, WeightFile, constant_of, read

_MIN_IR_VERSION = 4  # before it, every initializer had to be an input
_SETTING = 64  # bytes
# Exporters leave these between a stored weight and its op.
_FOLDABLE = frozenset(
    {
        *("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Concat", "Cast"),
        *(
            "Add",
            "Sub",
            "Mul",
            "Div",
            "Neg",
            "Sqrt",
            "Pow",
            "ReduceL2",
            "Identity",
            "CastLike",
            "Split",
        ),
    }
)


def normalise(model: ir.Model, weights: WeightFile, *, overridden: Collection[str] = ()) -> None:
    """Rewrite `model` in place. Initializers named in `overridden` stay inputs."""
    declared = [
        None if value.shape is None else value.shape.copy() for value in model.graph.outputs
    ]
    kept = {*overridden, *_settings(model)}
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    fed = [v for v in model.graph.inputs if not v.is_initializer() or v.name in kept]
    model.graph.inputs.clear()
    model.graph.inputs.extend(fed)
    passes.TopologicalSortPass()(model)
    inlined = inline_functions(model)
    settle(model, weights)
    if inlined:  # each call of a function got a copy of its constants
        passes.DeduplicateHashedInitializersPass()(model)
    if _fold_weights(model):
        settle(model, weights)
    if tie_weights(model):
        settle(model, weights)
    for value in all_values(model):
        if not value.is_graph_input() and not value.is_graph_output():
            value.metadata_props.clear()
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # exporters' stack traces: megabytes in each candidate
    infer_types(model)
    for value, shape in zip(model.graph.outputs, declared, strict=True):
        value.shape = shape  # folding pins the axes of a constant output


def inline_functions(model: ir.Model) -> bool:
    """Replace each call of a local function with its body. Return whether there was any."""
    if "ai.onnx" in model.opset_imports:  # the default domain's other spelling
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    for function in model.functions.values():  # valid only where the schemas agree
        shared = function.opset_imports.keys() & model.opset_imports.keys()
        function.opset_imports.update({domain: model.opset_imports[domain] for domain in shared})
    return passes.InlinePass(_name_each_copy(model))(model).modified


def settle(model: ir.Model, weights: WeightFile) -> None:
    """Lift constants into the weight file, drop what is unused, and name everything."""
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _own_body_outputs(model)
    _name_values(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    drop_unused(model)
    _name_values(model)
    _name_nodes(model)
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if tensor is not None and (adopted := weights.adopt(tensor)) is not tensor:
            value.const_value = adopted
            value.type = ir.TensorType(tensor.dtype)
            if not (value.is_graph_input() or value.is_graph_output()):
                value.shape = ir.Shape(tensor.shape.numpy())
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, _in_memory(attribute.as_tensor()))


def drop_unused(model: ir.Model) -> None:
    """Remove nodes and initializers that no output depends on."""
    _drop_unused_nodes(model.graph)
    for name, value in list(model.graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del model.graph.initializers[name]


def share_names(models: Mapping[str, ir.Model]) -> dict[str, str]:
    """Make names unique across a set of models, except that equal weights get one name.

    Return a map from each new name to the original one.
    """
    originals: dict[str, str] = {}
    by_content: dict[bytes, str] = {}
    for member, model in models.items():
        everything: list[ir.Value | ir.Node] = [*all_values(model), *model.graph.all_nodes()]
        for named in everything:
            if not named.name:
                continue
            name = f"{member}:{named.name}"
            originals[name] = named.name
            tensor = constant_of(named) if isinstance(named, ir.Value) else None
            if tensor is not None and tensor.nbytes >= INLINE_BYTES:
                shared = by_content.setdefault(_digest(tensor), name)
                name = name if shared in model.graph.initializers else shared
            named.name = name
    return originals


def _digest(tensor: ir.TensorProtocol) -> bytes:
    content = hashlib.sha256(read(tensor).tobytes()).digest()
    return content + f"{tensor.dtype} {tensor.shape}".encode()


def _drop_unused_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        used = any(value.uses() or value.is_graph_output() for value in node.outputs)
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                if not used:  # emptying a body releases the values that it captured
                    attribute.as_graph().outputs.clear()
                _drop_unused_nodes(attribute.as_graph())
        if not used:
            graph.remove(node, safe=True)


def _settings(model: ir.Model) -> set[str]:
    """Find the small inputs that have a default, unless every initializer is also an input."""
    stored = model.graph.initializers.values()
    if all(value.is_graph_input() for value in stored):
        return set()
    small = [v for v in stored if v.const_value is not None and v.const_value.nbytes < _SETTING]
    return {name_of(value) for value in small if value.is_graph_input()}


def _own_body_outputs(model: ir.Model) -> None:
    """Make each subgraph output come from a node of that subgraph, adding Identity if needed."""
    for body in list(model.graph.subgraphs()):
        for index, value in enumerate(list(body.outputs)):
            producer = value.producer()
            if producer is None or producer.graph is not body or value in body.outputs[:index]:
                copy = ir.val(f"{value.name}_copy", type=value.type, shape=value.shape)
                body.append(ir.node("Identity", [value], outputs=[copy]))
                body.outputs[index] = copy


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    return ir.tensor(tensor.numpy().copy(), dtype=tensor.dtype, name=tensor.name)


def _fold_weights(model: ir.Model) -> bool:
    def worthwhile(node: ir.Node) -> bool:
        if node.domain or node.op_type not in _FOLDABLE:
            return False
        large = [
            (value, value.const_value)
            for value in inputs_of(node)
            if value.const_value is not None and value.const_value.nbytes >= INLINE_BYTES
        ]
        # Folding would store a tied weight twice, or widen one that was stored narrow.
        tied = any(_is_tied(value) for value, _ in large)
        narrow = node.op_type.startswith("Cast") and any(t.dtype.bitwidth < 32 for _, t in large)
        # Folding would also hold all of a large model's weights at once.
        is_borrowed = node.op_type == "Transpose" and any(isinstance(t, Borrowed) for _, t in large)
        return not tied and not narrow and not is_borrowed

    def feeds_on_weights(node: ir.Node) -> bool:
        tensors = [constant_of(value) for value in inputs_of(node)]
        large = any(t is not None and t.nbytes >= INLINE_BYTES for t in tensors)
        return large and all(t is not None for t in tensors) and worthwhile(node)

    if not any(map(feeds_on_weights, model.graph.all_nodes())):
        return False
    limit = 2**62
    result = fold_constants(
        model, input_size_limit=limit, output_size_limit=limit, should_fold=worthwhile
    )
    return result.modified


def _is_tied(weight: ir.Value) -> bool:
    """Return whether a weight is shared, so that folding one reader would store it twice."""
    op_types = [node.op_type for node in readers(weight)]
    return len(op_types) > 1 and not _FOLDABLE.difference({"Transpose"}).issuperset(op_types)


class _Names:
    """Hand out names that are not taken, in constant time however often one is wanted."""

    def __init__(self, holders: Iterable[ir.Node | ir.Value], first_suffix: int = 1) -> None:
        self._taken = set(map(name_of, holders))
        self._suffixes: dict[str, Iterator[int]] = defaultdict(partial(count, first_suffix))

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._suffixes[wanted])}"
        self._taken.add(name)
        return name


def _name_each_copy(model: ir.Model) -> Callable[[ir.Function], bool]:
    """Return a hook that gives a body the names that the inliner would, just before each call.

    The inliner tries `name_2`, `name_3` and so on for each copy, which takes quadratic time.
    """
    graph, own = model.graph, dict[ir.Node | ir.Value, str]()
    values = [*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)]
    node_names, value_names = _Names(graph, 2), _Names(values, 2)

    def rename(function: ir.Function) -> bool:
        for node in function.all_nodes():
            node.name = node_names.unique(own.setdefault(node, node.name or "node"))
            for value in node.outputs:
                value.name = value_names.unique(own.setdefault(value, value.name or "val"))
        return True

    return rename


def _name_values(model: ir.Model) -> None:
    """Give values unique names across subgraphs. Omitted optional outputs stay unnamed."""
    values = list(dict.fromkeys([*model.graph.inputs, *model.graph.outputs, *all_values(model)]))
    names, seen = _Names(values), set[str]()
    for value in values:
        if value.name in seen or (not value.name and (value.uses() or value.is_graph_output())):
            value.name = names.unique(value.name or "value")
        if value.name:
            seen.add(value.name)


def _name_nodes(model: ir.Model) -> None:
    nodes = list(model.graph.all_nodes())
    names, seen = _Names(nodes), set[str]()
    for index, node in enumerate(nodes):
        if not node.name or node.name in seen:
            node.name = names.unique(node.name or f"{node.op_type}_{index}")
        seen.add(node.name)
