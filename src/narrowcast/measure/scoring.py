"""Compares a model with fp32 over many samples. Only a few numbers per sample stay in memory."""

import math
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.batch import Batch
from narrowcast.errors import DataError, ModelError
from narrowcast.measure.runner import Runner
from narrowcast.metrics.base import TINY, Array, Pair
from narrowcast.metrics.requirements import Requirement
from narrowcast.pipeline.prepare import Study
from narrowcast.runtime.sessions import RUNTIME_FAULTS, explain_fault
from narrowcast.runtime.threads import parallel_map

Outputs = Mapping[str, Any]
_MOST_KEPT_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Column:
    """One requirement on one output: a row per sample."""

    samples: Array
    terms: Array
    drifts: Array

    def rows(self, chosen: Array) -> "Column":
        return Column(self.samples[chosen], self.terms[chosen], self.drifts[chosen])


Scores = dict[tuple[int, str], Column]
"""By the requirement's position and the output's name."""


class BrokenOutputError(Exception):
    """A candidate failed to run, or gave a NaN, an infinity or a shape that fp32 does not."""

    def __init__(self, cause: str, batch: Batch) -> None:
        super().__init__(cause)
        self.batch = batch


def open_original(study: Study) -> Runner:
    try:
        return study.original.open(study.runtime.for_reference)
    except RUNTIME_FAULTS as error:
        raise ModelError(f"ONNX Runtime cannot load the model: {explain_fault(error)}") from None


def run_original(study: Study, runner: Runner, batch: Batch) -> Outputs:
    try:
        return runner.answer(batch)
    except RUNTIME_FAULTS as error:
        raise DataError(
            f"the original model fails on the batch that starts with sample "
            f"{study.dataset.name(batch.samples[0])}: {explain_fault(error)}. Check that the data "
            "is prepared for this model: its tokenizer, its longest input, its image size"
        ) from None


def drifts_of(
    requirements: Sequence[Requirement], tuned: Outputs, fp32: Outputs, batch: Batch
) -> Array:
    """Each requirement's mean drift, on its worst output."""
    result = np.zeros(len(requirements))
    for index, requirement in enumerate(requirements):
        for pair in requirement.pairs(tuned, fp32, batch).values():
            drift = math.inf if pair is None else float(requirement.metric.drift(pair).mean())
            result[index] = max(result[index], math.inf if math.isnan(drift) else drift)
    return result


class Examiner:
    """One part of the samples, with fp32's outputs kept on disk for as long as they fit."""

    def __init__(
        self, study: Study, groups: Sequence[Sequence[int]], on_progress: Callable[[float], None]
    ) -> None:
        self._study, self._groups = study, [group for group in groups if group]
        self._folder = Path(tempfile.mkdtemp(prefix="outputs-", dir=study.job.work_dir))
        self._original: Runner | None = open_original(study)
        self._kept_bytes = 0
        self.samples = sum(map(len, groups))
        self.changes: dict[int, float] = {}
        """After `score` with `track_changes`: each sample's relative L2 distance from fp32."""
        self.fp32 = self._collect(self._record, on_progress)
        if self._kept_bytes <= _MOST_KEPT_BYTES:
            self._original = None

    def score(
        self,
        runner: Runner,
        on_progress: Callable[[float], None],
        *,
        track_changes: bool = False,
    ) -> Scores:
        def examine(numbered: tuple[int, Batch]) -> Scores:
            number, batch = numbered
            try:
                tuned = runner.answer(batch)
            except RUNTIME_FAULTS as error:
                raise BrokenOutputError(f"it fails: {explain_fault(error)}", batch) from None
            fp32 = self._recall(number, batch)
            return score_batch(
                self._study, tuned, fp32, batch, self._track if track_changes else None
            )

        self.changes = {}
        return self._collect(examine, on_progress)

    def examples(self) -> Iterator[tuple[Batch, Outputs]]:
        """The batches in order, with fp32's outputs."""
        for number, batch in enumerate(self._batches()):
            yield batch, self._recall(number, batch)

    def _batches(self) -> Iterator[Batch]:
        for group in self._groups:
            yield from self._study.batches(group)

    def _collect(
        self, work: Callable[[tuple[int, Batch]], Scores], on_progress: Callable[[float], None]
    ) -> Scores:
        parts: dict[tuple[int, str], list[Column]] = {}
        done = 0
        for scores in parallel_map(work, enumerate(self._batches())):
            self._study.clock.check()
            done += max((len(column.samples) for column in scores.values()), default=0)
            on_progress(done / self.samples)
            for key, column in scores.items():
                parts.setdefault(key, []).append(column)
        return {key: join_columns(columns) for key, columns in parts.items()}

    def _record(self, numbered: tuple[int, Batch]) -> Scores:
        number, batch = numbered
        outputs = self._recall(number, batch)
        if self._kept_bytes <= _MOST_KEPT_BYTES:
            # Private scratch, written and read by this process alone.
            with (self._folder / str(number)).open("wb") as file:
                pickle.dump(outputs, file, protocol=5)
                self._kept_bytes += file.tell()
        return score_batch(self._study, outputs, outputs, batch)

    def _recall(self, number: int, batch: Batch) -> Outputs:
        if (path := self._folder / str(number)).exists():
            with path.open("rb") as file:
                outputs: Outputs = pickle.load(file)
            return outputs
        assert self._original is not None
        return run_original(self._study, self._original, batch)

    def _track(self, pair: Pair) -> None:
        energy, squared_error, _ = pair.moments()
        distances = np.sqrt(squared_error / np.maximum(energy, TINY))
        for sample, distance in zip(pair.batch.samples, distances, strict=True):
            self.changes[sample] = max(self.changes.get(sample, 0), float(distance))


def score_batch(
    study: Study,
    tuned: Outputs,
    fp32: Outputs,
    batch: Batch,
    on_pair: Callable[[Pair], None] | None = None,
) -> Scores:
    scores, samples = {}, np.array(batch.samples)
    for index, requirement in enumerate(study.requirements):
        for output, pair in requirement.pairs(tuned, fp32, batch).items():
            if pair is None:
                cause = f'output "{output}" has a NaN, an infinity or a shape that fp32\'s has not'
                raise BrokenOutputError(cause, batch)
            metric = requirement.metric
            drifts = np.zeros(len(samples)) if tuned is fp32 else metric.drift(pair)
            scores[index, output] = Column(samples, metric.terms(pair), drifts)
            if on_pair is not None:
                on_pair(pair)
    return scores


def join_columns(columns: Sequence[Column]) -> Column:
    return Column(
        np.concatenate([column.samples for column in columns]),
        np.concatenate([column.terms for column in columns]),
        np.concatenate([column.drifts for column in columns]),
    )
