"""Make a first guess at how much drift each requirement tolerates. Trials then correct it.

Noise is added to fp32's own outputs until the metric's loss reaches the tolerance. That needs no
run of the model, and no knowledge of the metric.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from narrowcast.data.batch import Batch, Outputs
from narrowcast.measure.harness import Harness
from narrowcast.measure.risk import expected_loss
from narrowcast.measure.scoring import SampleScores, Scorer
from narrowcast.metrics.base import Array, MismatchError
from narrowcast.metrics.requirements import Requirement
from narrowcast.search.budget import LEAST_BUDGET

Example = tuple[Batch, Outputs, Outputs]
"""An example holds a batch, fp32's outputs for it, and noise to add to those outputs."""
_FIRST_SIZE = 0.02
_MASK = 1e30
"""Output values above this size are masks, and do not count towards the size of the noise."""
_MOST_VALUES, _MOST_BATCHES = 10**6, 256
"""These bound the outputs that are held in memory."""
_ROUNDS = 4
"""One round extrapolates too far, and the search then settles for a safer plan than it needs."""


def first_budgets(harness: Harness, scorer: Scorer) -> Array:
    """Guess each constraint's budget. Without this, metrics that count labels take more trials."""
    rng = np.random.default_rng(harness.split.seed)
    examples = [(batch, outputs, _noise(outputs, rng)) for batch, outputs in _examples(scorer)]
    samples = scorer.samples / len(harness.split.buckets)
    budgets = [_search(requirement, examples, samples) for requirement in harness.requirements]
    return np.repeat(budgets, len(harness.split.buckets)).clip(min=LEAST_BUDGET)


def _examples(scorer: Scorer) -> list[tuple[Batch, Outputs]]:
    examples, values = [], 0
    for batch, outputs in scorer.examples():
        examples.append((batch, outputs))
        values += sum(value.size for value in outputs.values() if isinstance(value, np.ndarray))
        if values > _MOST_VALUES or len(examples) >= _MOST_BATCHES:
            break
    return examples


def _noise(outputs: Outputs, rng: np.random.Generator) -> Outputs:
    """Draw noise for each float output, with the standard deviation of its unmasked values."""
    noise = {}
    for name, value in outputs.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            finite = value[np.abs(value) < _MASK]
            size = float(finite.std(dtype=np.float64)) if finite.size else 0.0
            noise[name] = size * rng.standard_normal(value.shape, np.float32)
    return noise


def _shake(
    requirement: Requirement, examples: Sequence[Example], size: float
) -> dict[str, SampleScores]:
    """Score the outputs with the noise added and subtracted, so that lucky changes cancel."""
    metric, parts = requirement.metric, dict[str, list[SampleScores]]()
    for (batch, outputs, noise), sign in product(examples, (1, -1)):
        shaken = {**outputs, **{name: outputs[name] + sign * size * noise[name] for name in noise}}
        own = batch if sign > 0 else _as_other_samples(batch)
        with suppress(MismatchError):
            for name, pair in requirement.pairs(shaken, outputs, own).items():
                parts.setdefault(name, []).append(SampleScores.of(metric, pair))
    return {name: SampleScores.join(metric, columns) for name, columns in parts.items()}


def _as_other_samples(batch: Batch) -> Batch:
    """Renumber a batch, so that a candidate is not ranked against its own copy."""
    ids = None if batch.group_ids is None else ~batch.group_ids
    return replace(batch, samples=tuple(~sample for sample in batch.samples), group_ids=ids)


def _search(requirement: Requirement, examples: Sequence[Example], samples: float) -> float:
    tolerance, power = requirement.tolerance, requirement.metric.drift_power
    budget, size = float(tolerance ** (1 / power)), _FIRST_SIZE
    fp32 = _shake(requirement, examples, 0)
    for _ in range(_ROUNDS if tolerance else 0):
        shaken = _shake(requirement, examples, size)
        name = max(shaken, key=lambda name: float(shaken[name].drifts.mean()), default=None)
        if name is None or len(shaken[name].samples) != len(fp32[name].samples):
            break
        loss, error = expected_loss(requirement, shaken[name], fp32[name])
        risk = max(loss, 0) + 1.645 * error * math.sqrt(min(len(fp32[name].samples) / samples, 2))
        ratio = float(np.clip(tolerance / max(risk, 1e-300), 1e-3, 30) ** (1 / power))
        if not 0 < (found := float(shaken[name].drifts.mean()) * ratio) < math.inf:
            break
        budget, size = found, size * min(math.sqrt(ratio), 4)
        if 0.25 < ratio < 4:  # near enough to extrapolate
            break
    return budget
