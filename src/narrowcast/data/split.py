"""Splits samples into a part that steers the search and a part that only the verdict sees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.batch import Batch
from narrowcast.data.buckets import Bucket
from narrowcast.data.dataset import Dataset
from narrowcast.spec import Spec


@dataclass(frozen=True)
class SampleGroup:
    """The samples of one bucket that go to one model, in a seeded random order."""

    bucket: int
    steering: tuple[int, ...]
    held_out: tuple[int, ...]
    share: float
    """The group's share of all samples."""


@dataclass(frozen=True)
class Split:
    dataset: Dataset
    buckets: Sequence[Bucket]
    groups: Sequence[SampleGroup]
    batch_size: int
    seed: int

    def batches(self, samples: Sequence[int], size: int | None = None) -> Iterator[Batch]:
        return self.dataset.batches(samples, size or self.batch_size)

    def typical_batch(self, group: SampleGroup) -> Batch:
        """Steering samples of middling length, repeated if they do not fill a batch."""
        by_length = sorted(group.steering, key=self.dataset.length)
        start = max((len(by_length) - self.batch_size) // 2, 0)
        chosen = [by_length[(start + n) % len(by_length)] for n in range(self.batch_size)]
        batches = list(self.batches(chosen))
        return batches[len(batches) // 2]


def split_samples(dataset: Dataset, buckets: Sequence[Bucket], spec: Spec) -> Split:
    """Every group keeps a steering sample, and at least one sample is held out in all."""
    rng = np.random.default_rng(spec.seed)
    groups = []
    for number, bucket in enumerate(buckets):
        by_member: dict[str | None, list[int]] = {}
        for index in bucket.samples:
            by_member.setdefault(dataset.member(index), []).append(index)
        for samples in by_member.values():
            order = tuple(int(index) for index in rng.permutation(samples))
            held = min(max(round(spec.holdout * len(order)), 1), len(order) - 1)
            groups.append(
                SampleGroup(number, order[held:], order[:held], len(order) / len(dataset))
            )
    return Split(dataset, buckets, groups, spec.batch_size, spec.seed)
