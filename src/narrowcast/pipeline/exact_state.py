"""Keep in fp32 the ops whose errors could build up in the state, unseen by any sample."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from narrowcast.graph.network import Network
from narrowcast.graph.paths import Flow
from narrowcast.graph.walk import name_of
from narrowcast.recipes.rules import Restriction
from narrowcast.wording import quoted
from narrowcast.workloads.base import Unmeasured


def guard_state(
    unmeasured: Unmeasured, network: Network, rules: Mapping[str, Restriction]
) -> tuple[dict[str, Restriction], list[str]]:
    """Return the rules with those that the state needs, and warnings. A user's pin still wins."""
    guarded, pinned = dict(rules), set()
    for node, cause in _exact_nodes(unmeasured, network):
        rule = rules.get(name_of(node))
        if rule is None or "fp32" in rule.precisions:
            guarded[name_of(node)] = Restriction(frozenset({"fp32"}), cause, by_name=False)
        else:
            pinned.add(network.original_name(node))
    warnings = [unmeasured.warning] if unmeasured.warning else []
    if pinned:
        warnings.append(
            f"Rules lower {quoted(sorted(pinned))} nonetheless. The error may grow beyond the "
            "reported loss as a stream goes on."
        )
    return guarded, warnings


def _exact_nodes(unmeasured: Unmeasured, network: Network) -> Iterator[tuple[ir.Node, str]]:
    """Yield each node with its cause, which a reason completes with "keeps it in fp32"."""
    for member in dict.fromkeys(each.graph for each in unmeasured.exact):
        graph = network.models[member].graph
        inputs = {network.original_name(value): value for value in graph.inputs}
        outputs = {network.original_name(value): value for value in graph.outputs}
        flow = Flow(graph)
        for each in unmeasured.loops:
            if each.graph == member and each.input in inputs:
                flow.link([outputs[each.output]], inputs[each.input])
        find = flow.cycling_through if unmeasured.loops else flow.leading_to
        drift = "drift past the streams' end" if unmeasured.loops else "drift"
        for name in (each.output for each in unmeasured.exact if each.graph == member):
            cause = f'it updates the state "{name}", whose {drift} was not measured, and that'
            yield from ((node, cause) for node in find(outputs[name]))
