"""Keep in fp32 the ops whose errors no sample or probe can price.

Errors in a state may build up past the samples' end. The least error in an op that decides an
output's length rounds some length the other way, and shifts all that follows in the output.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

import onnx_ir as ir

from narrowcast.errors.wording import quoted
from narrowcast.graph.lengths import length_formulas
from narrowcast.graph.network import Network
from narrowcast.graph.paths import Flow
from narrowcast.graph.walk import name_of
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.rules import Restriction
from narrowcast.workloads.base import Unmeasured


def guard_exact_ops(
    network: Network,
    rules: Mapping[str, Restriction],
    unmeasured: Unmeasured,
    scored: Collection[str],
) -> tuple[dict[str, Restriction], list[str]]:
    """Return the rules with those that the state and the scored outputs need, and warnings."""
    risk = "The error may grow beyond the reported loss as a stream goes on."
    guarded, warnings = _keep_in_fp32(_state_nodes(unmeasured, network), network, rules, risk)
    if unmeasured.warning is not None:
        kept = "The loop that carries" if unmeasured.loops else "All that updates"
        warnings.insert(0, f"{unmeasured.warning} {kept} the state stays in fp32.")
    risk = "An output's length may then differ from fp32's."
    guarded, on_lengths = _keep_in_fp32(_length_nodes(scored, network), network, guarded, risk)
    return guarded, warnings + on_lengths


def _keep_in_fp32(
    causes: Iterable[tuple[ir.Node, str]],
    network: Network,
    rules: Mapping[str, Restriction],
    risk: str,
) -> tuple[dict[str, Restriction], list[str]]:
    """Add a rule for each node. A user's pin still wins, with a warning that ends in `risk`.

    A node's reason completes its cause with "keeps it in fp32".
    """
    guarded, pinned = dict(rules), set()
    for node, cause in causes:
        rule = rules.get(name_of(node))
        if rule is None or "fp32" in rule.precisions:
            guarded[name_of(node)] = Restriction(frozenset({"fp32"}), cause, by_name=False)
        else:
            pinned.add(network.original_name(node))
    warnings = [f"Rules lower {quoted(sorted(pinned))} nonetheless. {risk}"] if pinned else []
    return guarded, warnings


def _state_nodes(unmeasured: Unmeasured, network: Network) -> Iterator[tuple[ir.Node, str]]:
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


def _length_nodes(scored: Collection[str], network: Network) -> Iterator[tuple[ir.Node, str]]:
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
