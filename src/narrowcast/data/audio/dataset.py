"""Clips as samples. Their features lie on disk, and are padded batch by batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.array_file import ArrayFile
from narrowcast.data.audio.plan import AudioPlan
from narrowcast.data.batch import Batch
from narrowcast.data.batching import chunks, fixed_batch_size
from narrowcast.data.conversions import convert, fits
from narrowcast.data.grouping import Grouping
from narrowcast.data.settings import PREPROCESSOR
from narrowcast.errors import DataError
from narrowcast.errors.wording import shape_text
from narrowcast.graph.signature import ValueInfo


@dataclass(frozen=True)
class AudioDataset:
    plan: AudioPlan
    stored: ArrayFile
    """This holds each clip's features, and then which of their steps are real."""
    padding_value: float
    names: Sequence[str]
    labels: NDArray[Any] | None
    member_name: str | None
    notes: Sequence[str]
    grouping: Grouping | None
    generated = False

    def __post_init__(self) -> None:
        wanted = self.plan.input
        made = _with_channel(self._stacked([0], self.padding_value), wanted).shape[1:]
        if wanted.shape is not None and not fits(wanted.shape[1:], made):
            raise DataError(
                f"{PREPROCESSOR} describes features of {shape_text(made)}, which do not fit input "
                f'"{wanted.name}" {shape_text(wanted.shape)}: give the model\'s own file'
            )

    @property
    def has_labels(self) -> bool:
        return self.labels is not None

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def length(self, index: int) -> int:
        return int(self.stored[2 * index + 1].sum())

    def member(self, index: int) -> str | None:
        return self.member_name

    def batches(self, indexes: Sequence[int], batch_size: int) -> Iterator[Batch]:
        for samples, rows in chunks(indexes, batch_size, fixed_batch_size([self.plan.input])):
            values = self._stacked([2 * row for row in rows], self.padding_value)
            real = self._stacked([2 * row + 1 for row in rows], 0)
            given = ((self.plan.input, values), (self.plan.mask, real))
            yield Batch(
                feed={v.name: convert(_with_channel(a, v), v) for v, a in given if v is not None},
                samples=samples,
                labels=None if self.labels is None else self.labels[list(samples)],
                real_tokens=real,
                member=self.member_name,
                filler_rows=len(rows) - len(samples),
            )

    def _stacked(self, places: Sequence[int], fill: float) -> NDArray[Any]:
        """Features that vary in length have their steps first."""
        arrays = [self.stored[place] for place in places]
        length = max(self.plan.wave_length or 0, *map(len, arrays))
        stacked = np.full((len(arrays), length, *arrays[0].shape[1:]), fill, arrays[0].dtype)
        for row, array in zip(stacked, arrays, strict=True):
            row[: len(array)] = array
        return stacked


def _with_channel(array: NDArray[Any], value: ValueInfo) -> NDArray[Any]:
    has_channel = len(shape := value.shape or []) > array.ndim and shape[1] == 1
    return array[:, None] if has_channel else array
