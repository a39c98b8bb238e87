"""Finds the samples that are no copy of an earlier one, since a copy is no further evidence."""

import hashlib
import pickle

from narrowcast.data.dataset import Dataset
from narrowcast.errors import DataError


def distinct_samples(dataset: Dataset, *, by_group: bool) -> list[int]:
    """Return the first of each set of samples with equal inputs.

    With `by_group`, only whole groups are left out, as a query needs all of its candidates.
    """
    everyone = range(len(dataset))
    if dataset.generated:
        return list(everyone)
    digests = [_digest(dataset, index) for index in everyone]
    ids = everyone if dataset.grouping is None else dataset.grouping.ids.tolist()
    units: dict[int, list[int]] = {}
    for index in everyone:
        units.setdefault(ids[index] if by_group else index, []).append(index)
    firsts: dict[tuple[bytes, ...], list[int]] = {}
    for unit in units.values():
        firsts.setdefault(tuple(sorted(digests[index] for index in unit)), unit)
    kept = sorted(index for unit in firsts.values() for index in unit)
    if len({ids[index] for index in kept}) < 2:
        raise DataError(
            f"the {len(dataset):,} samples only repeat {dataset.name(kept[0])}"
            f"{' and its group' * (len(kept) > 1)}, so none could be held out: give samples that "
            "differ"
        )
    return kept


def _digest(dataset: Dataset, index: int) -> bytes:
    (batch,) = dataset.batches([index], 1)
    return hashlib.sha256(pickle.dumps((batch.member, sorted(batch.feed.items())))).digest()
