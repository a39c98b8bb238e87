"""Choose the target's fusions that keep a model's outputs and can follow the user's rules."""

from collections.abc import Mapping, Sequence

from narrowcast.errors import SpecError
from narrowcast.graph.network import Network
from narrowcast.graph.passes.fusion import FOLDED, Fused, fuse
from narrowcast.measure.equivalence import Equivalence
from narrowcast.measure.runner import write_drafts
from narrowcast.recipes.rules import Restriction, inherit_rules


def choose_fusions(
    network: Network,
    offered: Sequence[str],
    rules: Mapping[str, Restriction],
    equivalence: Equivalence,
    notes: list[str],
) -> Fused:
    """Try all fusions at once, and else one by one. Each that is left out adds to `notes`."""

    def attempt(names: Sequence[str]) -> Fused | str:
        fused = fuse(network, names)
        try:
            inherit_rules(rules, fused.parts)
        except SpecError as conflict:
            return str(conflict)
        return (fused.counts and equivalence.fault(write_drafts(fused.models, network))) or fused

    if not isinstance(whole := attempt(offered), str):
        return whole
    kept, best = list[str](), fuse(network, ())
    for name in offered:
        if not isinstance(outcome := attempt([*kept, name]), str):
            kept, best = [*kept, name], outcome
        elif name == FOLDED:
            notes.append(f"No fusion was applied, since {outcome}.")
            break
        else:
            notes.append(f'The rewrite "{name}" was left out, since {outcome}.')
    return best
