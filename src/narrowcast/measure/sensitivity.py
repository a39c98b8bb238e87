"""Estimate the drift that each choice causes at the model's output."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from narrowcast.graph.walk import name_of
from narrowcast.measure.group_probes import GroupProber
from narrowcast.measure.harness import Harness
from narrowcast.measure.noise_probes import Gain, Schedule, probe_sites
from narrowcast.measure.probe_samples import choose_probe_batches, samples_per_probe
from narrowcast.measure.sites import NoiseSite, RoundingSite, Site
from narrowcast.metrics.base import Array
from narrowcast.recipes.base import Recipe
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.ops import Op
from narrowcast.recipes.regions import levels_of
from narrowcast.runtime.threads import parallel_map
from narrowcast.search.attribution import MOST_PROBES, attribute
from narrowcast.search.options import OpChoices
from narrowcast.search.program import Sensitivities

_FEWEST_SAMPLES = 4
"""Where probing each op by itself affords fewer samples, the model is probed block by block."""
_RARE, _MOST_RARE = 0.25, 0.5
"""An op that under this share of the rows reaches may take only so much of their tolerance."""


class LocalError(NamedTuple):
    op: str
    recipe: str


def measure_sensitivities(
    harness: Harness, context: Context, ops: Sequence[OpChoices], operations: float, budgets: Array
) -> Sensitivities:
    """Estimate drift as local error times the op's gain, or else by applying the choice."""
    choices = [choice for each in ops for choice in each.choices]
    local = _local_errors(harness, context, ops)
    sites: dict[str, Site] = {}
    for each in ops:
        if any(local[choice] for choice in each.choices):
            sizes = [size for choice in _typical_choices(each) if (size := local[choice])]
            value = each.op.result if each.op.linear else each.op.node.outputs[0]
            sites[each.op.name] = NoiseSite(name_of(value), each.op, float(np.median(sizes or [1])))
    roundings = {rounding for choice in choices for rounding in choice.offer.roundings}
    for tensor, form in sorted(roundings):
        sites[f"{form} {tensor}"] = RoundingSite(tensor, levels_of(tensor, form, context))
    probes = sum(bool(each.listed and each.op.product) for each in ops) + len(roundings)
    schedule = Schedule(sites)
    if samples_per_probe(harness.split, operations, probes) < _FEWEST_SAMPLES:
        schedule = Schedule.by_blocks(sites, context.network)
        probes = len(schedule.probes)
    batches = choose_probe_batches(harness.split, operations, probes)
    gains = probe_sites(harness, context, schedule, batches)

    own: dict[Choice, Array] = {}
    by_recipe: dict[Recipe, list[Choice]] = {}
    binds = harness.constraints.binds
    for choice in choices:
        if (size := local[choice]) is None:
            by_recipe.setdefault(choice.recipe, []).append(choice)
        else:
            gain = gains[choice.op.name] if size else Gain(np.zeros_like(budgets), 1)
            own[choice] = size * gain.drifts
            if _is_hidden_from_trials(
                choice.op, gain, (own[choice] > _MOST_RARE * budgets) & binds
            ):
                own[choice] = np.full_like(budgets, np.inf)
    harness.clock.advance(0.9, "probing groups of ops")
    batches = choose_probe_batches(harness.split, operations, MOST_PROBES)
    prober = GroupProber(harness, context, batches, "simulated")
    own |= attribute(
        by_recipe.values(), prober.drifts, budgets, partial(harness.clock.is_past, 0.6)
    )
    return Sensitivities(own, {(t, form): gains[f"{form} {t}"].drifts for t, form in roundings})


def _is_hidden_from_trials(op: Op, gain: Gain, is_over: Array) -> bool:
    """Return whether a choice could harm the few rows that reach it, which no average shows."""
    is_unprobed = not gain.reach and (op.is_routed or op.in_body)
    return is_unprobed or (gain.reach < _RARE and bool(is_over.any()))


def _typical_choices(op: OpChoices) -> list[Choice]:
    """Return the choices whose errors set the size of the op's noise, regardless of timing."""
    return [
        choice for choice in op.listed if not (choice.recipe.refines or choice.recipe.serves)
    ] or list(op.listed)


def _local_errors(
    harness: Harness, context: Context, ops: Sequence[OpChoices]
) -> dict[Choice, float | None]:
    store = harness.store_for(context).anywhere

    def estimate(choice: Choice) -> float | None:
        measure = partial(choice.recipe.local_error, choice.op, context)
        size = store.result(LocalError(choice.op.name, choice.recipe.name), measure)
        return size if size is not None and math.isfinite(size) else None

    def estimate_all(op: OpChoices) -> dict[Choice, float | None]:
        return {choice: estimate(choice) for choice in {*op.choices, *_typical_choices(op)}}

    found = parallel_map(estimate_all, [each for each in ops if each.choices])
    return {choice: size for sizes in found for choice, size in sizes.items()}
