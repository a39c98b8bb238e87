"""Cut a large model into blocks, each a model of its own with about one large weight."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import onnx
import onnx_ir as ir

from narrowcast.graph import weights
from narrowcast.graph.editor import Editor
from narrowcast.graph.normalise import inline_functions
from narrowcast.graph.walk import bodies_of, inputs_of, is_op, is_random, name_of
from narrowcast.graph.weights import are_many, constant_of, fp32_bytes, is_mapped

_BLOCKS = 128
"""A block holds at least this part of `LARGE_BYTES`, so that small weights share a session."""


@dataclass(frozen=True)
class WeightBlock:
    model: ir.Model
    nodes: Sequence[ir.Node]
    """Those that compute on weights alone are repeated in each block that needs them."""
    inputs: Sequence[ir.Value]
    """These come from the feed, from earlier blocks or from the model's file."""
    outputs: Sequence[ir.Value]

    @property
    def size(self) -> int:
        return fp32_bytes(value.const_value for value in self.inputs)

    @property
    def kind(self) -> str:
        """This is equal for blocks that do the same work on equal inputs."""
        shapes = [v.const_value.shape for v in self.inputs if is_mapped(v.const_value)]
        return f"{[node.op_type for node in self.nodes]} {shapes}"

    def proto(self, fed: Mapping[str, onnx.TypeProto]) -> onnx.ModelProto:
        """Return a model that is fed these values, and holds whatever else it reads."""
        nodes = [node for node in self.nodes if name_of(node.outputs[0]) not in fed]
        read = {*(value for node in nodes for value in _reads(node)), *self.outputs}
        stored = [v for v in self.inputs if v in read and v.const_value is not None]
        graph = onnx.helper.make_graph(
            list(map(ir.serde.serialize_node, nodes)),
            "block",
            [onnx.helper.make_value_info(name, kind) for name, kind in fed.items()],
            [onnx.ValueInfoProto(name=name_of(value)) for value in self.outputs],
        )
        for value in stored:
            if value.const_value is not None and value.name not in fed:
                graph.initializer.append(ir.serde.serialize_tensor(value.const_value))
                graph.initializer[-1].name = name_of(value)
        opsets = [onnx.helper.make_opsetid(*each) for each in self.model.opset_imports.items()]
        version = max(self.model.ir_version, 4)
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=version)


def cut_into_blocks(model: ir.Model) -> list[WeightBlock]:
    """Return the blocks in their order, or none if the model is better run whole.

    One node that reads most of the weights, such as a merged decoder's If, cannot be cut.
    """
    graph = model.graph
    stored = [value.const_value for value in graph.initializers.values()]
    values = sum(tensor.size for tensor in stored if isinstance(tensor, ir.ExternalTensor))
    if not are_many(values) or any(map(is_random, graph.all_nodes())):
        return []
    if model.functions:
        inline_functions(model)
    graph.sort()
    constant: set[ir.Node] = set()
    for node in graph:
        if all(value.is_initializer() or value.producer() in constant for value in _reads(node)):
            constant.add(node)

    def behind(values: Iterable[ir.Value]) -> set[ir.Node]:
        found = {node for value in values if (node := value.producer()) and node in constant}
        return found.union(*(behind(_reads(node)) for node in found))

    groups: list[set[ir.Node]] = [set()]
    held = 0
    for node in (node for node in graph if node not in constant):
        needed = {node, *behind(_reads(node))}
        size = fp32_bytes(v.const_value for v in {v for own in needed for v in _reads(own)})
        if size and held >= weights.LARGE_BYTES // _BLOCKS:
            groups.append(set())
            held = 0
        groups[-1] |= needed
        held += size
    groups[-1] |= behind(graph.outputs)
    blocks = _connect(model, groups, constant)
    return blocks if 2 * max(block.size for block in blocks) < fp32_bytes(stored) else []


def look_up_first(model: ir.Model) -> None:
    """Widen the rows that are taken from a narrow table, and not the whole table."""
    editor = Editor(model)
    for node in list(model.graph):
        table = node.inputs[0] if is_op(node, "Gather") else None
        if table and (cast := table.producer()) and widened_weight(cast) is not None:
            node.replace_input_with(0, cast.inputs[0])
            editor.insert_after(node.outputs[0], partial(editor.cast, dtype=ir.DataType.FLOAT))


def widened_weight(node: ir.Node) -> ir.ExternalTensor | None:
    """Return the stored weight that this node casts to fp32, if it does."""
    if not is_op(node, "Cast") or node.attributes.get_int("to") != ir.DataType.FLOAT:
        return None
    tensor = constant_of(node.inputs[0])
    return tensor if is_mapped(tensor) else None


def _connect(
    model: ir.Model, groups: Sequence[set[ir.Node]], constant: set[ir.Node]
) -> list[WeightBlock]:
    position = {node: place for place, node in enumerate(model.graph)}
    blocks, wanted = list[WeightBlock](), {*model.graph.outputs}
    for group in reversed(groups):
        nodes = sorted(group, key=position.__getitem__)
        read = [value for node in nodes for value in _reads(node)]
        outputs = [v for node in nodes if node not in constant for v in node.outputs if v in wanted]
        if not blocks:  # the last one also gives the outputs that no run computes
            rest = [v for v in model.graph.outputs if v.producer() in (None, *constant)]
            read, outputs = read + rest, outputs + rest
        inputs = list(dict.fromkeys(value for value in read if value.producer() not in group))
        if outputs:
            wanted.update(inputs)
            blocks.append(WeightBlock(model, nodes, inputs, outputs))
    return blocks[::-1]


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the node's inputs, and the values that its bodies take from around it."""
    yield from inputs_of(node)
    for body in bodies_of(node):
        yield from (v for inner in body for v in _reads(inner) if v.graph is not body)
