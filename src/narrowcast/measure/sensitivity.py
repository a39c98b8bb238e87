"""Step 5: the drift that each choice causes at the model's output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.graph.walk import name_of
from narrowcast.measure.cache import NoCache
from narrowcast.measure.group_probes import probe_groups
from narrowcast.measure.noise_probes import NoiseSite, RoundingSite, Site, probe_sites
from narrowcast.measure.probe_samples import FEW_PROBES, choose_probe_samples
from narrowcast.measure.shapes import Scene
from narrowcast.measure.store import Ledger
from narrowcast.metrics.base import Array
from narrowcast.pipeline.prepare import Study
from narrowcast.recipes.base import Form
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.static import levels_of, region_tensors, rounded_at
from narrowcast.runtime.threads import parallel_map
from narrowcast.search.options import Menu

Rounding = tuple[str, Form]


@dataclass(frozen=True)
class Errors:
    """Drifts, with an entry per requirement and bucket. They add up over a plan."""

    own: dict[Choice, Array]
    rounded: dict[Rounding, Array]
    """Of a tensor in a region, whichever ops want it in 8 bits."""
    reused: bool


def roundings_of(choice: Choice, context: Context) -> list[Rounding]:
    forms = {**choice.offer.reads, **choice.offer.writes}.items()
    narrow = [(tensor, form) for tensor, form in forms if form in ("int8", "fp8")]
    return [(rounded_at(t, context), form) for t, form in narrow if t in region_tensors(context)]


def probe_errors(
    study: Study, context: Context, menus: Sequence[Menu], scenes: Sequence[Scene], budgets: Array
) -> Errors:
    ledger = _open_ledger(study)
    choices = [choice for menu in menus for choice in menu.choices]
    local = _local_errors(study, context, menus, ledger.entries.setdefault("local", {}))
    sites: dict[str, Site] = {}
    for menu in menus:
        if any(local[choice] for choice in menu.choices):
            sizes = [size for choice in _typical_choices(menu) if (size := local[choice])]
            value = menu.op.result if menu.op.linear else menu.op.node.outputs[0]
            sites[menu.op.name] = NoiseSite(name_of(value), menu.op, float(np.median(sizes or [1])))
    roundings = {rounding for choice in choices for rounding in roundings_of(choice, context)}
    for tensor, form in sorted(roundings):
        sites[f"{form} {tensor}"] = RoundingSite(tensor, levels_of(tensor, form, context))

    weighted = sum(bool(menu.listed and menu.op.product) for menu in menus)
    samples = choose_probe_samples(study, scenes, weighted + len(roundings))
    known: dict[str, list[float]] = ledger.entries.setdefault("sites", {})
    missing = {name: site for name, site in sites.items() if name not in known}
    known |= {name: d.tolist() for name, d in probe_sites(study, missing, samples).items()}
    direct = [choice for choice in choices if local[choice] is None]
    few = choose_probe_samples(study, scenes, FEW_PROBES)
    own = probe_groups(
        study, context, direct, few, budgets, ledger.entries.setdefault("groups", {})
    )
    if not study.clock.hurried:
        ledger.save()
    for choice in choices:
        if (size := local[choice]) is not None:
            own[choice] = size * np.array(known[choice.op.name]) if size else np.zeros_like(budgets)
    rounded = {(tensor, form): np.array(known[f"{form} {tensor}"]) for tensor, form in roundings}
    return Errors(own, rounded, ledger.reused)


def _typical_choices(menu: Menu) -> list[Choice]:
    """Those whose errors set the size of the op's noise."""
    return [choice for choice in menu.listed if choice.recipe.refines is None] or list(menu.listed)


def _open_ledger(study: Study) -> Ledger:
    if study.job.custom_metric is not None:  # a function has no name that pins its meaning
        return Ledger(NoCache(), "probes", study.job.work_dir)
    measures = [(each.metric.name, each.output) for each in study.requirements]
    return study.ledger("probes", measures, study.spec.full_range_int8)


def _local_errors(
    study: Study, context: Context, menus: Sequence[Menu], known: dict[str, float | None]
) -> dict[Choice, float | None]:
    def estimate(menu: Menu) -> dict[Choice, float | None]:
        sizes = {}
        for choice in dict.fromkeys([*menu.choices, *_typical_choices(menu)]):
            if (key := f"{choice.recipe.name} {menu.op.name}") not in known:
                size = choice.recipe.local_error(menu.op, context)
                known[key] = size if size is not None and math.isfinite(size) else None
            sizes[choice] = known[key]
        return sizes

    found = parallel_map(estimate, [menu for menu in menus if menu.choices])
    return {choice: size for sizes in found for choice, size in sizes.items()}
