"""Choose the target's fusions that keep a model's outputs and can follow the user's rules."""

from collections.abc import Sequence

from narrowcast.graph.network import Network
from narrowcast.graph.passes.fusion import ATTENTION, FOLDED, Fused, fuse
from narrowcast.measure.equivalence import Equivalence
from narrowcast.measure.runner import write_drafts
from narrowcast.recipes.rules import why_not_fused
from narrowcast.spec import Rule


def choose_fusions(
    network: Network,
    offered: Sequence[str],
    rules: Sequence[Rule],
    equivalence: Equivalence,
    notes: list[str],
) -> Fused:
    """Try all fusions at once, and else one by one. Each that is left out adds to `notes`."""

    def attempt(names: Sequence[str]) -> Fused | str:
        fused = fuse(network, names)
        fault = why_not_fused(rules, network, fused)
        if fault is None and fused.counts:
            # An attention that came fused may leave anything in a padded row's cache.
            drafts, reads_mask = write_drafts(fused.models, network), ATTENTION in fused.counts
            fault = equivalence.fault(drafts, with_padding=reads_mask)
        return fault or fused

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
