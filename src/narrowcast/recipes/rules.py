"""Match users' rules to nodes. A name wins over a pattern, and a pattern over an op type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from math import isclose

import onnx_ir as ir
from onnx.defs import onnx_opset_version

from narrowcast.errors import SpecError
from narrowcast.errors.wording import did_you_mean
from narrowcast.graph.network import Network
from narrowcast.graph.passes.fusion import Fused
from narrowcast.graph.types import schema_of
from narrowcast.graph.walk import name_of
from narrowcast.spec import Rule
from narrowcast.targets.base import Precision


@dataclass(frozen=True)
class Restriction:
    precisions: frozenset[Precision]
    rule: str
    """Messages refer to the rule by this text."""
    by_name: bool


def match_rules(rules: Sequence[Rule], network: Network, fused: Fused) -> dict[str, Restriction]:
    """Return restrictions by node name. Raise `SpecError` for unmatched or conflicting rules.

    A rule may select a node as the user's model has it, or as the report shows it after fusion.
    """
    return _inherit(_match(rules, network, fused, must_match=True), fused)


def why_not_fused(rules: Sequence[Rule], network: Network, fused: Fused) -> str | None:
    """Return why a fused node cannot follow the rules on its parts, or None if all can."""
    restrictions = _match(rules, network, fused, must_match=False)
    try:
        _inherit(restrictions, fused)
    except SpecError as conflict:
        return str(conflict)
    return None


def _match(
    rules: Sequence[Rule], network: Network, fused: Fused, *, must_match: bool
) -> dict[str, Restriction]:
    graphs = [model.graph for model in (*network.models.values(), *fused.models.values())]
    nodes = {node: network.original_name(node) for graph in graphs for node in graph.all_nodes()}
    named: dict[str | None, list[ir.Node]] = {None: list(nodes)}  # there may be a rule per node
    for node, name in nodes.items():
        for each in {name, name_of(node)}:
            named.setdefault(each, []).append(node)
    winners: dict[str, tuple[int, Restriction]] = {}
    for number, rule in sorted(enumerate(rules, 1), key=lambda pair: -_rank(pair[1])):
        matched = [node for node in named.get(rule.name, ()) if _matches(rule, node, nodes[node])]
        if must_match and not matched:
            raise SpecError(f"{_describe(number, rule)} matches no node: {_advice(rule, nodes)}")
        own = Restriction(
            frozenset(rule.precisions), _describe(number, rule), rule.name is not None
        )
        for node in matched:
            rank, held = winners.setdefault(name_of(node), (_rank(rule), own))
            if rank != _rank(rule) or held is own:
                continue
            if not (common := held.precisions & own.precisions):
                raise SpecError(
                    f'{held.rule} and {own.rule} conflict on node "{nodes[node]}": they allow no '
                    "precision in common. Remove one, or add a rule that names the node"
                )
            winners[name_of(node)] = rank, Restriction(common, held.rule, held.by_name)
    return {name: restriction for name, (_, restriction) in winners.items()}


def _inherit(rules: Mapping[str, Restriction], fused: Fused) -> dict[str, Restriction]:
    """Give each fused node the restrictions of all its parts, or else raise `SpecError`."""
    inherited = dict(rules)
    for name, own in fused.parts.items():
        if not (held := [rules[part] for part in own if part in rules]):
            continue
        common = frozenset.intersection(*(each.precisions for each in held))
        pin = next((each for each in held if each.by_name and "fp32" not in each.precisions), None)
        if pin is not None or not common:
            raise SpecError(f"{(pin or held[0]).rule} gives one of its parts another precision")
        inherited[name] = replace(held[0], precisions=common)
    return inherited


def _rank(rule: Rule) -> int:
    selector = 2 if rule.name is not None else 1 if rule.pattern is not None else 0
    return 2 * selector + bool(rule.attributes)


def _matches(rule: Rule, node: ir.Node, name: str) -> bool:
    return (
        (rule.pattern is None or fnmatchcase(name, rule.pattern))
        and rule.op_type in (None, node.op_type)
        and all(_has(node, key, wanted) for key, wanted in rule.attributes.items())
    )


def _has(node: ir.Node, key: str, wanted: object) -> bool:
    attribute = node.attributes.get(key)
    found = _default(node, key) if attribute is None else attribute.value
    if isinstance(found, float) and isinstance(wanted, int | float):
        return isclose(found, wanted, rel_tol=1e-6)
    return bool((list(found) if isinstance(found, list | tuple) else found) == wanted)


def _default(node: ir.Node, key: str) -> object:
    opsets = {} if node.graph is None else node.graph.opset_imports
    schema = schema_of(node.op_type, node.domain, opsets.get(node.domain, onnx_opset_version()))
    if schema is None or key not in schema.attributes:
        return None
    default = schema.attributes[key].default_value
    return ir.serde.deserialize_attribute(default).value if default.type else None


def _describe(number: int, rule: Rule) -> str:
    given = rule.model_dump(exclude={"precisions"}, exclude_defaults=True)
    return f"rule {number} ({', '.join(f'{key} {value!r}' for key, value in given.items())})"


def _advice(rule: Rule, nodes: Mapping[ir.Node, str]) -> str:
    names, types = list(nodes.values()), {node.op_type for node in nodes}
    if rule.op_type is not None and rule.op_type not in types:
        return f"the model has no such op{did_you_mean(rule.op_type, types)}"
    if rule.name is not None and rule.name not in names:
        return f"the model has no such name{did_you_mean(rule.name, names)}"
    if rule.pattern is not None and not any(fnmatchcase(name, rule.pattern) for name in names):
        near = did_you_mean(rule.pattern.replace("*", ""), names)
        return f"a pattern must match a whole name, with * for any text{near}"
    known = {
        key for node in nodes if rule.op_type in (None, node.op_type) for key in node.attributes
    }
    for key in rule.attributes.keys() - known:
        return f'no such node sets "{key}"{did_you_mean(key, known)}'
    return "no node meets all of its conditions together"
