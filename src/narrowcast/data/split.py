"""Splits samples into a part that steers the search and a part that only the verdict sees."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

import numpy as np

from narrowcast.data.batch import Batch
from narrowcast.data.buckets import Bucket
from narrowcast.data.dataset import Dataset
from narrowcast.spec import Spec

_STEERING_SHARE, _MOST_STEERING = 3 / 8, 2048
"""The search takes this share of many samples. Calibration has no use for more than so many."""
_NEEDS = {False: (128, 2 / 3), True: (300, 3 / 4)}
"""Of few samples it takes so many, up to this share: more if it must steer by their labels."""


@dataclass(frozen=True)
class Holdout:
    given: float | None = None
    steers_by_labels: bool = False
    """Each sample is one right or wrong answer, which makes trials noisy."""

    def share(self, samples: int) -> float:
        """Return the given share, or else all that the search does not need."""
        fewest, most_share = _NEEDS[self.steers_by_labels]
        needed = min(max(_STEERING_SHARE * samples, fewest), _MOST_STEERING)
        return self.given or 1 - min(needed / samples, most_share)

    def samples_for(self, held_out: int) -> int:
        """Return about how many samples it takes to hold out so many."""
        samples = held_out
        while samples * self.share(samples) < held_out:
            samples = math.ceil(samples * 1.02)
        return samples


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
    holdout: Holdout

    @property
    def size(self) -> int:
        """Return the number of samples that count."""
        return sum(len(bucket.samples) for bucket in self.buckets)

    def batches(self, samples: Sequence[int], size: int | None = None) -> Iterator[Batch]:
        batches = self.dataset.batches(samples, size or self.batch_size)
        if (grouping := self.dataset.grouping) is None:
            return batches
        return (replace(batch, group_ids=grouping.ids[list(batch.samples)]) for batch in batches)

    def in_turns(self, subsets: Sequence[Sequence[int]]) -> Iterator[Batch]:
        """Alternate between the subsets' batches, so that the first few are of every kind.

        Samples with the same group id come together, as a deployment batches them. The groups
        keep their random order, so that the first batches are a fair draw.
        """
        if (grouping := self.dataset.grouping) is not None:
            ids = grouping.ids.tolist()
            met = dict.fromkeys(ids[at] for subset in subsets for at in subset)
            places = {group: place for place, group in enumerate(met)}
            subsets = [sorted(subset, key=lambda at: places[ids[at]]) for subset in subsets]
        turns = zip_longest(*(self.batches(subset) for subset in subsets if subset))
        return filter(None, chain.from_iterable(turns))

    def typical_batch(self, subset: Subset) -> Batch:
        """Return samples of middling length, repeated to fill a batch. They steer, if any do."""
        by_length = sorted(subset.steering or subset.held_out, key=self.dataset.length)
        start = max((len(by_length) - self.batch_size) // 2, 0)
        chosen = [by_length[(start + n) % len(by_length)] for n in range(self.batch_size)]
        batches = list(self.batches(chosen))
        return batches[len(batches) // 2]


def split_samples(
    dataset: Dataset, buckets: Sequence[Bucket], spec: Spec, holdout: Holdout
) -> Split:
    """Hold out the same share of each bucket. At 1, nothing is left to steer a search."""
    rng, size = np.random.default_rng(spec.seed), sum(len(bucket.samples) for bucket in buckets)
    share = holdout.share(size)

    def first_share(shuffled: Sequence[int]) -> set[int]:
        count = min(max(round(share * len(shuffled)), 1), len(shuffled) - 1)
        return set(shuffled if share == 1 else shuffled[:count])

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
            subsets.append(Subset(number, steering, held_out, len(order) / size))
    return Split(dataset, buckets, subsets, spec.batch_size or 1, spec.seed, holdout)
