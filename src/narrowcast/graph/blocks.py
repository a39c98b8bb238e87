"""Cut a deep graph into blocks, at nodes through which all that comes before them must pass."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import name_of, readers


class Block(NamedTuple):
    members: tuple[str, ...]
    exits: tuple[str, ...]
    """The members affect the graph's first output only through these tensors."""


def find_blocks(graph: ir.Graph, marked: Mapping[str, ir.Node], size: int) -> list[Block]:
    """Group marked nodes, about `size` to a block. Those that fit no block are left out."""
    position = {node: index for index, node in enumerate(graph)}
    following = _post_dominators(graph, position)

    def chain(node: ir.Node | None, end: int = len(position)) -> Iterator[ir.Node]:
        while node is not None and position[node] <= end:
            yield node
            node = following.get(node)

    waiting = sorted((position[node], name) for name, node in marked.items() if node in following)
    if len(waiting) <= size:
        return []
    # A mask's or a position's path may skip most blocks, so the longest one is the trunk.
    trunk = max((list(chain(marked[name])) for _, name in waiting[:size]), key=len)
    cuts = [node for node in trunk if position[node] < waiting[-1][0] and _exits(node)]
    blocks = []
    for cut in cuts:
        passed = [name for place, name in waiting if place <= position[cut]]
        members = [name for name in passed if cut in chain(marked[name], position[cut])]
        if len(members) >= (2 if cut is cuts[-1] else size):
            blocks.append(Block(tuple(members), _exits(cut)))
            waiting = waiting[len(passed) :]
    return blocks


def _exits(node: ir.Node) -> tuple[str, ...]:
    read = [value for value in node.outputs if readers(value)]
    is_float = all(tensor_type(value) == ir.DataType.FLOAT for value in read)
    return tuple(map(name_of, read)) if is_float else ()


def _post_dominators(
    graph: ir.Graph, position: Mapping[ir.Node, int]
) -> dict[ir.Node, ir.Node | None]:
    """Map each node that reaches the first output to the next one on all its paths there."""
    last = graph.outputs[0].producer()
    following: dict[ir.Node, ir.Node | None] = {} if last is None else {last: None}
    for node in reversed(graph):
        after = {reader for value in node.outputs for reader in readers(value)}
        if node is last or not after <= position.keys():  # a body reads it, by unknown paths
            continue
        fronts = after & following.keys()
        while len(fronts) > 1:
            fronts.remove(first := min(fronts, key=position.__getitem__))
            fronts.add(following[first] or first)
        if fronts:
            following[node] = fronts.pop()
    return following
