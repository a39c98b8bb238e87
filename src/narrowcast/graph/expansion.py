"""Count what a model grows to when its functions are inlined, before anything inlines them."""

import graphlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import onnx

from narrowcast.errors import LimitError, ModelError
from narrowcast.files.limits import Limits

_MOST_FUNCTIONS = 5000
"""The inliner compares each function's name with all the others."""


@dataclass(eq=False)
class _Body:
    """A body is the main graph or a function, with the subgraphs in it."""

    source: onnx.GraphProto | onnx.FunctionProto
    nodes: int = 0
    nesting: int = 0
    calls: list[tuple["_Body", int]] = field(default_factory=list)
    """For each call of this body, this holds the caller and the call's depth in it."""
    copies: int = 1
    depth: int = 0


def check_expansion(model: onnx.ModelProto, name: str, limits: Limits) -> None:
    """Raise `LimitError` for too many nodes, and `ModelError` for functions that never end."""
    if len(model.functions) > _MOST_FUNCTIONS:
        raise LimitError(
            f"{name} has {len(model.functions):,} functions, over the limit of "
            f"{_MOST_FUNCTIONS:,}: export the model without functions"
        )
    functions = {(each.domain, each.name, each.overload): _Body(each) for each in model.functions}
    stored = inlined = copied = 0
    for body in [_Body(model.graph), *functions.values()]:
        for node, depth in _with_nested(body.source.node, 0):
            limits.check_nodes(stored := stored + 1, name)
            body.nodes, body.nesting = body.nodes + 1, max(body.nesting, depth)
            if called := functions.get((node.domain, node.op_type, node.overload)):
                called.calls.append((body, depth))
    for body in _callers_first(functions.values(), name):
        if body.calls:  # one that nothing calls keeps its one copy, whose calls are inlined too
            body.copies = sum(caller.copies for caller, _ in body.calls)
            body.depth = max(caller.depth + depth for caller, depth in body.calls)
            inlined += body.copies * body.nodes
            copied += (body.copies - 1) * body.source.ByteSize() if body.copies > 1 else 0
            limits.check_inlining(inlined, copied, name)
            limits.check_depth(body.depth + body.nesting, name)


def _callers_first(functions: Iterable[_Body], name: str) -> list[_Body]:
    callers = {body: [caller for caller, _ in body.calls] for body in functions}
    try:
        return list(graphlib.TopologicalSorter(callers).static_order())
    except graphlib.CycleError as error:
        function = error.args[1][0].source.name
        raise ModelError(
            f'{name} is not a valid ONNX model: its function "{function}" calls itself; '
            "export it again"
        ) from None


def _with_nested(
    nodes: Iterable[onnx.NodeProto], depth: int
) -> Iterator[tuple[onnx.NodeProto, int]]:
    for node in nodes:
        yield node, depth
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _with_nested(graph.node, depth + 1)
