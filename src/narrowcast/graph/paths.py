"""Find the nodes through which values flow, also inside the bodies of control flow."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from narrowcast.graph.walk import SHAPE_READERS, bodies_of, inputs_of, is_op


class Flow:
    """A flow links each value to those that it is computed from. Reading a shape is no link."""

    def __init__(self, graph: ir.Graph) -> None:
        self._sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._readers: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for node in graph.all_nodes():
            bodies = bodies_of(node)
            if is_op(node, "If"):
                for place, output in enumerate(node.outputs):
                    self.link([*inputs_of(node), *(body.outputs[place] for body in bodies)], output)
            elif not is_op(node, *SHAPE_READERS):
                sources = [*inputs_of(node), *(v for body in bodies for v in body.outputs)]
                for value in (*node.outputs, *(v for body in bodies for v in body.inputs)):
                    self.link(sources, value)

    def link(self, sources: Iterable[ir.Value], value: ir.Value) -> None:
        for source in sources:
            self._sources[value].append(source)
            self._readers[source].append(value)

    def sources(self, value: ir.Value) -> list[ir.Value]:
        return self._sources.get(value, [])

    def leading_to(self, value: ir.Value) -> list[ir.Node]:
        return _producers(_reach([value], self._sources))

    def following(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        return _reach(values, self._readers)

    def cycling_through(self, value: ir.Value) -> list[ir.Node]:
        """Return the nodes that both depend on the value and lead back to it."""
        return _producers(_reach([value], self._sources) & _reach([value], self._readers))


def routed_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that may hold only some rows, which the data selects, as for an expert."""
    selectors = [
        node.outputs[0] for node in graph.all_nodes() if is_op(node, "NonZero", "Compress")
    ]
    return Flow(graph).following(selectors) if selectors else set()


def _reach(starts: Iterable[ir.Value], links: Mapping[ir.Value, list[ir.Value]]) -> set[ir.Value]:
    reached = set(waiting := list(starts))
    while waiting:
        found = set(links.get(waiting.pop(), ())) - reached
        reached |= found
        waiting += found
    return reached


def _producers(values: Iterable[ir.Value]) -> list[ir.Node]:
    return [node for value in values if (node := value.producer()) is not None]
