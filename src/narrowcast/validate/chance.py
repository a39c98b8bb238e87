"""Compare fp32's score with what it would score on other samples' labels, which is chance."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from narrowcast.metrics.base import Array, Metric, Pair

CLEAR_OF_CHANCE = 0.2
"""A model that works covers at least this share of the way from chance to a perfect score."""
_SHUFFLES, _SIGNIFICANT = 24, 3.0
_FEWEST_ALIKE, _FEWEST_DIFFERENT = 8, 10
"""Labels are shuffled among so many of one shape, and so many must differ from the commonest."""


@dataclass(frozen=True)
class Skill:
    score: float
    chance: float
    share: float
    """This is the share of the way from chance to a perfect score that fp32 covers."""
    is_luck: bool
    """The score is neither clear of chance, nor significantly better (a permutation test)."""


def measure_skill(metric: Metric, pairs: Sequence[Pair]) -> Skill | None:
    """Return None if the labels are too few or too much alike to tell."""
    labels = [pair.batch.labels for pair in pairs if pair.batch.labels is not None]
    pools: dict[tuple[int, ...], list[int]] = {}
    for number, own in enumerate(labels):
        pools.setdefault(own.shape[1:], []).append(number)
    pooled = [own for own in pools.values() if sum(len(labels[n]) for n in own) >= _FEWEST_ALIKE]
    rows = Counter(str(row.tolist()) for own in pooled for n in own for row in labels[n])
    if rows.total() - max(rows.values(), default=0) < _FEWEST_DIFFERENT:
        return None
    rng = np.random.default_rng(0)

    def score(*, shuffled: bool) -> float:
        terms: list[Array] = []
        for own in pooled:
            joined = np.concatenate([labels[n] for n in own])
            ends = np.cumsum([len(labels[n]) for n in own])[:-1]
            parts = np.split(rng.permutation(joined) if shuffled else joined, ends)
            terms += (
                metric.terms(replace(pairs[n], batch=replace(pairs[n].batch, labels=part)))
                for n, part in zip(own, parts, strict=True)
            )
        return metric.score(np.concatenate(terms))

    real, perfect = score(shuffled=False), float(metric.higher_is_better)
    chances = [score(shuffled=True)]
    for count in (0, _SHUFFLES):  # one shuffle is enough for a model that is plainly right
        chances += [score(shuffled=True) for _ in range(count)]
        if (chance := float(np.mean(chances))) == perfect:
            return None
        if (share := (real - chance) / (perfect - chance)) > 3 * CLEAR_OF_CHANCE:
            break
    is_significant = share * abs(perfect - chance) > _SIGNIFICANT * np.std(chances)
    return Skill(real, chance, share, is_luck=share < CLEAR_OF_CHANCE and not is_significant)
