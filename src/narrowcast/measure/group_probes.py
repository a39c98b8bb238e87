"""Probes choices by really applying them, many at once. Only a group that matters is halved.

This serves what has no local estimate: half precision, recurrent ops, and the bodies of loops.
"""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from narrowcast.measure.probe_samples import ProbeBatch
from narrowcast.measure.runner import Runner, write_drafts
from narrowcast.measure.scoring import Outputs, drifts_of
from narrowcast.metrics.base import Array
from narrowcast.pipeline.prepare import Study
from narrowcast.recipes.base import Recipe
from narrowcast.recipes.context import Context
from narrowcast.recipes.lowering import Choice, lower_models
from narrowcast.runtime.sessions import RUNTIME_FAULTS
from narrowcast.runtime.threads import parallel_map

_NEGLIGIBLE = 0.1
"""Of the budget."""
_LOADED_BYTES = 8e9
_FEWEST_PROBES, _MOST_PROBES = 16, 120


class GroupProber:
    def __init__(self, study: Study, context: Context, samples: Sequence[ProbeBatch]) -> None:
        self._study, self._context, self._samples = study, context, samples
        self._fp32: list[Outputs] = []

    def drifts(self, choices: Sequence[Choice]) -> Array:
        """Infinite if the model does not run with these choices."""
        study = self._study
        if not self._fp32:
            runner = self._open([])
            self._fp32 = [runner.answer(sample.batch) for sample in self._samples]

        def measure(index: int) -> Array:
            sample = self._samples[index]
            outputs = runner.answer(sample.batch)
            drifts = drifts_of(study.requirements, outputs, self._fp32[index], sample.batch)
            return sample.spread(drifts, len(study.buckets))

        try:
            runner = self._open(choices)
            parts = list(parallel_map(measure, range(len(self._samples))))
        except RUNTIME_FAULTS:
            return np.full(len(study.requirements) * len(study.buckets), np.inf)
        return np.asarray(np.sum(parts, axis=0))

    def _open(self, choices: Sequence[Choice]) -> Runner:
        """Emulated even on a GPU: TensorRT would build an engine for every probe."""
        drafts = write_drafts(
            lower_models(choices, self._context, emulate=True), self._study.network
        )
        return drafts.open(self._study.runtime.for_reference)


def probe_groups(
    study: Study,
    context: Context,
    choices: Sequence[Choice],
    samples: Sequence[ProbeBatch],
    budgets: Array,
    known: dict[str, list[float]],
) -> dict[Choice, Array]:
    """A group that is not halved shares its drift evenly."""
    prober = GroupProber(study, context, samples)

    def measured(group: list[Choice]) -> tuple[list[Choice], Array]:
        names = "\n".join(f"{choice.recipe.name} {choice.op.name}" for choice in group)
        if (key := hashlib.sha256(names.encode()).hexdigest()[:24]) not in known:
            study.clock.check()
            study.clock.advance(0.9, f"probing {len(group)} ops in {group[0].recipe.name}")
            known[key] = prober.drifts(group).tolist()
        return group, np.array(known[key])

    def urgency(entry: tuple[list[Choice], Array]) -> float:
        group, drifts = entry
        return float(np.max(drifts / budgets)) if len(group) > 1 else 0.0

    by_recipe: dict[Recipe, list[Choice]] = {}
    for choice in choices:
        by_recipe.setdefault(choice.recipe, []).append(choice)
    groups = [measured(group) for group in by_recipe.values()]
    allowed = min(max(_LOADED_BYTES / study.original.size, _FEWEST_PROBES), _MOST_PROBES)
    for _ in range(int(allowed) // 2):
        worst = max(range(len(groups)), key=lambda index: urgency(groups[index]), default=None)
        if worst is None or urgency(groups[worst]) < _NEGLIGIBLE or study.clock.should_hurry(0.6):
            break
        group, _ = groups.pop(worst)
        groups += [measured(group[: len(group) // 2]), measured(group[len(group) // 2 :])]
    return {choice: drifts / len(group) for group, drifts in groups for choice in group}


def find_culprit(choices: Sequence[Choice], harm: Callable[[Sequence[Choice]], float]) -> Choice:
    """By bisection, a choice that does much of the harm. Harms add up, or are infinite."""
    total = harm(choices)
    while len(choices) > 1:
        first, second = choices[: len(choices) // 2], choices[len(choices) // 2 :]
        own = harm(first)
        choices, total = (first, own) if own >= total / 2 else (second, total - own)
    return choices[0]
