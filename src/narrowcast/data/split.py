"""Splits samples into a part that steers the search and a part that only the verdict sees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from narrowcast.batch import Batch
from narrowcast.data.buckets import Bucket
from narrowcast.data.dataset import Dataset
from narrowcast.spec import Spec


@dataclass(frozen=True)
class Subset:
    """The samples of one bucket that go to one model, in a seeded random order."""

    bucket: int
    steering: tuple[int, ...]
    held_out: tuple[int, ...]
    share: float
    """The subset's share of all samples."""


@dataclass(frozen=True)
class Split:
    dataset: Dataset
    buckets: Sequence[Bucket]
    subsets: Sequence[Subset]
    batch_size: int
    seed: int

    def batches(self, samples: Sequence[int], size: int | None = None) -> Iterator[Batch]:
        batches = self.dataset.batches(samples, size or self.batch_size)
        if (grouping := self.dataset.grouping) is None:
            return batches
        return (replace(batch, group_ids=grouping.ids[list(batch.samples)]) for batch in batches)

    def by_group_id(self, samples: Sequence[int]) -> Sequence[int]:
        """Put samples with the same group id next to each other, as a deployment batches them."""
        grouping = self.dataset.grouping
        return samples if grouping is None else sorted(samples, key=lambda at: grouping.ids[at])

    def typical_batch(self, subset: Subset) -> Batch:
        """Return samples of middling length, repeated to fill a batch. They steer, if any do."""
        by_length = sorted(subset.steering or subset.held_out, key=self.dataset.length)
        start = max((len(by_length) - self.batch_size) // 2, 0)
        chosen = [by_length[(start + n) % len(by_length)] for n in range(self.batch_size)]
        batches = list(self.batches(chosen))
        return batches[len(batches) // 2]


def split_samples(
    dataset: Dataset, buckets: Sequence[Bucket], spec: Spec, *, hold_out_all: bool = False
) -> Split:
    """Hold out the job's share of each bucket, or everything if no search is to be steered."""
    rng = np.random.default_rng(spec.seed)

    def first_share(shuffled: Sequence[int]) -> set[int]:
        count = min(max(round((spec.holdout or 0.25) * len(shuffled)), 1), len(shuffled) - 1)
        return set(shuffled if hold_out_all else shuffled[:count])

    subsets = []
    for number, bucket in enumerate(buckets):
        by_member: dict[str | None, list[int]] = {}
        for index in bucket.samples:
            by_member.setdefault(dataset.member(index), []).append(index)
        orders = [rng.permutation(samples).tolist() for samples in by_member.values()]
        if dataset.grouping is None:
            held = {index for order in orders for index in first_share(order)}
        else:
            ids = dataset.grouping.ids
            held_ids = first_share(rng.permutation(np.unique(ids[list(bucket.samples)])).tolist())
            held = {index for index in bucket.samples if ids[index] in held_ids}
        for order in orders:
            steering = tuple(index for index in order if index not in held)
            held_out = tuple(index for index in order if index in held)
            subsets.append(Subset(number, steering, held_out, len(order) / len(dataset)))
    return Split(dataset, buckets, subsets, spec.batch_size or 1, spec.seed)
