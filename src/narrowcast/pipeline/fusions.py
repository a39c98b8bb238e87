"""Choose the target's fusions that pay, keep a model's outputs and can follow the user's rules."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from narrowcast.backends.faults import RUNTIME_FAULTS
from narrowcast.graph.network import Network
from narrowcast.graph.passes import KEEP_WEIGHTS
from narrowcast.graph.passes.fusion import ATTENTION, FOLDED, WIDENED, Fused, fuse
from narrowcast.graph.requires import features_of, why_too_new
from narrowcast.graph.walk import is_op
from narrowcast.measure.equivalence import Equivalence
from narrowcast.measure.graph_times import GraphTimes
from narrowcast.measure.runner import write_drafts
from narrowcast.pipeline.passes import apply_passes
from narrowcast.recipes.rules import why_not_fused
from narrowcast.spec import Spec
from narrowcast.targets import TARGETS

_PAYS = 0.002
"""A fusion must save this share of fp32's time."""


class FusionTiming(NamedTuple):
    passes: Sequence[str]
    threads: int


def time_fusions(
    network: Network, offered: Sequence[str], passes: Sequence[str], times: GraphTimes
) -> list[str]:
    """Return the fusions that make a model faster here. On short inputs, fused kernels can lose."""

    def kernels(names: Sequence[str]) -> Counter[str]:
        models = {name: model.clone() for name, model in fuse(network, names).models.items()}
        apply_passes(models, network.weights, [name for name in passes if name in KEEP_WEIGHTS])
        return times.kernels(write_drafts(models, network, as_delivered=True))

    if not any(is_op(node, "Softmax") for _, node in network.nodes()):
        return []
    if not (
        found := [name for name in fuse(network, {*offered} - {WIDENED}).counts if name != FOLDED]
    ):
        return []
    kept = [FOLDED]  # it only takes work away
    with suppress(*RUNTIME_FAULTS):  # the check of the outputs follows
        best = kernels(kept)
        for name in found:
            own = kernels([*kept, name])
            if times.seconds(own) < (1 - _PAYS) * times.seconds(best):
                kept, best = [*kept, name], own
    return kept


def choose_fusions(
    network: Network, offered: Sequence[str], spec: Spec, equivalence: Equivalence
) -> tuple[Fused, dict[str, str]]:
    """Try all fusions at once, and else one by one. Return the faults of those left out too."""

    def attempt(names: Sequence[str]) -> Fused | str:
        fused = fuse(network, names)
        features = features_of(fused.models.values())
        fault = why_too_new(features, TARGETS[spec.target], spec.runtime_version)
        fault = fault or why_not_fused(spec.rules, network, fused)
        if fault is None and fused.counts:
            # An attention that came fused may leave anything in a padded row's cache.
            fault = equivalence.fault(fused.models, network, with_padding=ATTENTION in fused.counts)
        return fault or fused

    if not isinstance(whole := attempt(offered), str):
        return whole, {}
    kept, best, faults = list[str](), fuse(network, ()), dict[str, str]()
    for name in offered:
        if not isinstance(outcome := attempt([*kept, name]), str):
            kept, best = [*kept, name], outcome
            continue
        faults[name] = outcome
        if name == FOLDED:  # the others rely on it
            break
    return best, faults
