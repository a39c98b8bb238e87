"""Cut one op out as a model of its own, to be timed."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import is_op, name_of
from narrowcast.graph.weights import Array, constant_of
from narrowcast.measure.runner import write_drafts
from narrowcast.measure.shapes import Trace
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.ops import FLOAT, Op, stored_behind

_SEQUENCE_LENGTHS = 4


@dataclass(frozen=True)
class IsolatedOp:
    path: Path
    feed: dict[str, Array]
    roles: dict[str, str]


def signature(op: Op, trace: Trace | None) -> str:
    """Return a key shared by ops that take the same time or, without a trace, the same kernel."""
    attributes = sorted((name, str(given.value)) for name, given in op.node.attributes.items())
    inputs = [
        (stored_behind(v) is not None, v and v.type, trace and trace.shape(v))
        for v in op.node.inputs
    ]
    return f"{op.node.op_identifier()} {attributes} {inputs} {op.tail and op.tail.op_type}"


def isolate(op: Op, choice: Choice | None, trace: Trace, context: Context) -> IsolatedOp:
    """Write the op alone, lowered with blank weights. Its integer inputs are fed zeros."""
    opset = 0 if choice is None else choice.offer.opset
    whole = context.network.at_opset(op.member, opset)
    assert whole is not None
    by_name = context.memo.get(
        ("nodes", op.member, opset), lambda: {name_of(n): n for n in whole.graph.all_nodes()}
    )
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(whole.opset_imports), name="op")
    copies: dict[ir.Value, ir.Value] = {}
    feed: dict[str, Array] = {}

    def copy_value(value: ir.Value) -> ir.Value:
        if value in copies:
            return copies[value]
        if (tensor := constant_of(value)) is not None:
            copies[value] = ir.val(value.name, tensor.dtype, value.shape, const_value=tensor)
            graph.register_initializer(copies[value])
        elif stored_behind(value) is not None and (transpose := value.producer()) is not None:
            copy_node(transpose)
        else:
            dtype, shape = value.dtype or FLOAT, trace.shape(value) or ()
            copies[value] = ir.val(value.name, dtype, shape)
            graph.inputs.append(copies[value])
            noise = np.random.default_rng(0).random(shape, np.float32)
            feed[name_of(value)] = np.asarray(noise).astype(dtype.numpy())
        return copies[value]

    def copy_node(node: ir.Node) -> list[ir.Value]:
        inputs = [
            None if value is None or _is_lengths(node, index) else copy_value(value)
            for index, value in enumerate(node.inputs)
        ]
        outputs = [ir.val(value.name or "", value.dtype or FLOAT) for value in node.outputs]
        copies.update(zip(node.outputs, outputs, strict=True))
        attributes = list(node.attributes.values())
        graph.append(
            ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)
        )
        return outputs

    results = [copy_node(by_name[name_of(node)]) for node in (op.node, op.tail) if node is not None]
    graph.outputs.extend(value for value in results[-1] if value.name)
    if op.node.op_type == "GroupQueryAttention":  # it works on as many keys as it is told of
        for value, less in zip(op.node.inputs[5:7], (1, 0), strict=False):
            feed.get(name_of(value), np.empty(0)).fill(trace.keys(op.node) - less)
    editor = Editor(ir.Model(graph, ir_version=whole.ir_version))
    if choice is not None:
        choice.recipe.lower(op, editor, replace(context, draft=True))
    drafts = write_drafts({op.member: editor.finish()}, context.network)
    return IsolatedOp(drafts.paths[op.member], feed, editor.roles)


def _is_lengths(node: ir.Node, index: int) -> bool:
    return is_op(node, "LSTM", "GRU", "RNN") and index == _SEQUENCE_LENGTHS
