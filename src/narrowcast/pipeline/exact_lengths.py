"""Keep in fp32 the ops that decide an output's length.

The least error there rounds some length the other way, and shifts all that follows in the output.
No probe can price that.
"""

from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from narrowcast.graph.lengths import length_formulas
from narrowcast.graph.network import Network
from narrowcast.pipeline.exact_state import keep_in_fp32
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.rules import Restriction


def guard_lengths(
    scored: Collection[str], network: Network, rules: Mapping[str, Restriction]
) -> tuple[dict[str, Restriction], list[str]]:
    """Return the rules with those that the scored outputs or slices need, and warnings."""
    risk = "An output's length may then differ from fp32's."
    return keep_in_fp32(_deciding_nodes(scored, network), network, rules, risk)


def _deciding_nodes(scored: Collection[str], network: Network) -> Iterator[tuple[ir.Node, str]]:
    for graph in (model.graph for model in network.models.values()):
        for output in graph.outputs:
            name = network.original_name(output)
            if not any(text == name or text.startswith(f"{name}[") for text in scored):
                continue
            cause = f'the length of output "{name}" is computed from its result, and that'
            for nodes in length_formulas(graph, output):
                # Plain arithmetic on sizes has no weights, and half precision avoids it anyway.
                if any(class_of(node) == "low" for node in nodes):
                    yield from ((node, cause) for node in nodes)
