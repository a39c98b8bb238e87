"""Splits samples into a part that steers the search and a part that only the verdict sees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.data.buckets import Bucket
from narrowcast.data.dataset import Dataset


@dataclass(frozen=True)
class Stratum:
    """The samples of one bucket that one model takes, in a seeded random order."""

    bucket: int
    member: str | None
    steering: tuple[int, ...]
    held_out: tuple[int, ...]
    share: float
    """Of all samples."""


def split_samples(
    dataset: Dataset, buckets: Sequence[Bucket], *, holdout: float, seed: int
) -> list[Stratum]:
    """Every stratum keeps a steering sample, and at least one sample is held out in all."""
    rng = np.random.default_rng(seed)
    strata = []
    for number, bucket in enumerate(buckets):
        by_member: dict[str | None, list[int]] = {}
        for index in bucket.samples:
            by_member.setdefault(dataset.member(index), []).append(index)
        for member, samples in by_member.items():
            order = tuple(int(index) for index in rng.permutation(samples))
            held = min(max(round(holdout * len(order)), 1), len(order) - 1)
            share = len(order) / len(dataset)
            strata.append(Stratum(number, member, order[held:], order[:held], share))
    return strata
