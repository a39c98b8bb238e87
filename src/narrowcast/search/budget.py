"""A first guess at how much drift each requirement tolerates. Trials then correct it.

Noise is added to fp32's own outputs until the metric's loss reaches the tolerance. That needs no
run of the model, and no knowledge of the metric.
"""

import math
from collections.abc import Sequence

import numpy as np

from narrowcast.data.dataset import Batch
from narrowcast.metrics.base import Array, Pair
from narrowcast.metrics.requirements import Requirement
from narrowcast.search.risk import expected_loss
from narrowcast.search.scoring import Column, Examiner, Outputs, join_columns
from narrowcast.search.study import Study

_MOST_VALUES = 10**6
_MOST_BATCHES = 256
_ROUNDS = 4
_LEAST_BUDGET = 1e-30


def first_budgets(study: Study, examiner: Examiner) -> Array:
    """[requirements × buckets]"""
    examples = _examples(examiner)
    rng = np.random.default_rng(study.spec.seed)
    budgets = []
    for requirement in study.requirements:
        by_output: dict[str, list[Pair]] = {}
        for batch, outputs in examples:
            for name, pair in requirement.pairs(outputs, outputs, batch).items():
                if pair is not None and pair.fp32.dtype.kind == "f" and pair.fp32.size:
                    by_output.setdefault(name, []).append(pair)
        share = examiner.samples / len(study.buckets)
        budgets.append(_search(requirement, next(iter(by_output.values()), []), share, rng))
    return np.repeat(budgets, len(study.buckets)).clip(min=_LEAST_BUDGET)


def _examples(examiner: Examiner) -> list[tuple[Batch, Outputs]]:
    examples, values = [], 0
    for batch, outputs in examiner.examples():
        examples.append((batch, outputs))
        values += sum(value.size for value in outputs.values() if isinstance(value, np.ndarray))
        if values > _MOST_VALUES or len(examples) >= _MOST_BATCHES:
            break
    return examples


def _search(
    requirement: Requirement, pairs: Sequence[Pair], samples: float, rng: np.random.Generator
) -> float:
    metric, tolerance = requirement.metric, requirement.tolerance
    budget = float(tolerance ** (1 / metric.drift_power))
    if not pairs or not tolerance:
        return budget
    # Each direction is taken both ways, so that lucky changes cancel.
    noises = [rng.standard_normal(pair.fp32.shape, np.float32) for pair in pairs]
    directions = [
        *zip(pairs, noises, strict=True),
        *zip(pairs, map(np.negative, noises), strict=True),
    ]

    def column(size: float) -> Column:
        parts = []
        for pair, noise in directions:
            moved = pair.fp32 + size * (noise if pair.valid is None else noise * pair.valid)
            shaken = Pair(moved, pair.fp32, pair.batch, pair.valid, pair.declared)
            parts.append(
                Column(np.array(pair.batch.samples), metric.terms(shaken), metric.drift(shaken))
            )
        return join_columns(parts)

    fp32 = column(0.0)
    size = 0.02 * float(np.mean([np.std(pair.fp32, dtype=np.float64) for pair in pairs]) or 1)
    for _ in range(_ROUNDS):
        shaken = column(size)
        loss, error = expected_loss(requirement, shaken, fp32)
        risk = max(loss, 0) + 1.645 * error * math.sqrt(min(len(shaken.samples) / samples, 2))
        ratio = float(np.clip(tolerance / max(risk, 1e-300), 1e-3, 30) ** (1 / metric.drift_power))
        budget = float(shaken.drifts.mean()) * ratio or budget
        if 0.7 < ratio < 1.4:
            break
        size *= min(math.sqrt(ratio), 4)
    return budget if math.isfinite(budget) else tolerance
