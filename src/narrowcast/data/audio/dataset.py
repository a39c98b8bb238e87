"""Clips as samples. Their waves lie on disk, and features are computed batch by batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from narrowcast.data.array_file import ArrayFile
from narrowcast.data.audio.plan import AudioPlan
from narrowcast.data.batch import Batch
from narrowcast.data.batching import chunks, fixed_batch_size
from narrowcast.data.grouping import Grouping


@dataclass(frozen=True)
class AudioDataset:
    plan: AudioPlan
    waves: ArrayFile
    names: Sequence[str]
    labels: NDArray[Any] | None
    member_name: str | None
    notes: Sequence[str]
    grouping: Grouping | None
    generated = False

    @property
    def has_labels(self) -> bool:
        return self.labels is not None

    def __len__(self) -> int:
        return len(self.waves)

    def name(self, index: int) -> str:
        return self.names[index]

    def length(self, index: int) -> int:
        return self.plan.features.steps(self.waves.shape(index)[0])

    def member(self, index: int) -> str | None:
        return self.member_name

    def batches(self, indexes: Sequence[int], batch_size: int) -> Iterator[Batch]:
        for samples, rows in chunks(indexes, batch_size, fixed_batch_size([self.plan.input])):
            feed, real = self.plan.feed([self.waves[row] for row in rows])
            yield Batch(
                feed=feed,
                samples=samples,
                labels=None if self.labels is None else self.labels[list(samples)],
                real_tokens=real,
                member=self.member_name,
                filler_rows=len(rows) - len(samples),
            )
