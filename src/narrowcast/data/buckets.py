"""Groups samples of similar length, so that a plan must hold on short and long inputs alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from narrowcast.data.dataset import Dataset
from narrowcast.errors import SpecError

EVERYTHING = "all"


@dataclass(frozen=True)
class Bucket:
    name: str
    samples: tuple[int, ...]
    pooled: tuple[str, ...] = ()
    """Buckets that had too few samples to stand alone."""


def make_buckets(
    dataset: Dataset,
    samples: Sequence[int],
    wanted: Literal["auto", "none"] | Mapping[str, int],
    *,
    fewest: int,
) -> list[Bucket]:
    """Return buckets from short to long, each of at least `fewest` unless it is the only one.

    Samples with the same group id count as one, and all go where the longest of them belongs.
    """
    ids = range(len(dataset)) if dataset.grouping is None else dataset.grouping.ids.tolist()
    longest = {ids[index]: index for index in sorted(samples, key=dataset.length)}
    places: dict[tuple[int, str], list[int]] = {}
    for index in samples:
        places.setdefault(_place(dataset, longest[ids[index]], wanted), []).append(index)
    buckets = [Bucket(name, tuple(own)) for (_, name), own in sorted(places.items())]
    while len(buckets) > 1:
        sizes = [len({ids[index] for index in bucket.samples}) for bucket in buckets]
        small = sizes.index(min(sizes))
        if sizes[small] >= fewest:
            break
        neighbours = [i for i in (small - 1, small + 1) if 0 <= i < len(buckets)]
        host = min(neighbours, key=sizes.__getitem__)
        kept, merged = buckets[host], buckets[small]
        pooled = (*kept.pooled, merged.name, *merged.pooled)
        buckets[host] = Bucket(kept.name, tuple(sorted(kept.samples + merged.samples)), pooled)
        del buckets[small]
    return buckets


def _place(
    dataset: Dataset, index: int, wanted: Literal["auto", "none"] | Mapping[str, int]
) -> tuple[int, str]:
    """The longest length that the sample's bucket takes, and its name."""
    length = dataset.length(index)
    if wanted == "none" or not wanted:
        return 0, EVERYTHING
    if isinstance(wanted, Mapping):
        fitting = [(limit, name) for name, limit in wanted.items() if length <= limit]
        if not fitting:
            raise SpecError(
                f"sample {dataset.name(index)} has length {length} but the longest bucket ends at "
                f"{max(wanted.values())}: add a longer bucket"
            )
        return min(fitting)
    limit = 1 << max(length - 1, 0).bit_length()
    return limit, dataset.member(index) or f"up to {limit}"
