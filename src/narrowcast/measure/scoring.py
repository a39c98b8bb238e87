"""Compare a model with fp32 over many samples. Only a few numbers per sample stay in memory."""

import math
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from narrowcast.batch import Batch, Outputs
from narrowcast.errors import DataError, ModelError
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.metrics.base import Array, Metric, MismatchError, Pair
from narrowcast.metrics.requirements import Requirement
from narrowcast.runtime.sessions import RUNTIME_FAULTS, explain_fault
from narrowcast.runtime.threads import parallel_map

OnProgress = Callable[[float], None]
_MOST_KEPT_BYTES = 4 * 2**30


@dataclass(frozen=True)
class SampleScores:
    """These are one requirement's scores on one output, with a row for each sample."""

    samples: Array
    terms: Array
    drifts: Array
    group_ids: Array
    """Samples that stand alone each have an id of their own."""

    @classmethod
    def of(cls, metric: Metric, pair: Pair, *, is_fp32: bool = False) -> "SampleScores":
        samples, ids = np.array(pair.batch.samples), pair.batch.group_ids
        drifts = np.zeros(len(samples)) if is_fp32 else metric.drift(pair)
        return cls(samples, metric.terms(pair), drifts, samples if ids is None else ids)

    @classmethod
    def join(cls, parts: Sequence["SampleScores"]) -> "SampleScores":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def rows(self, chosen: Array) -> "SampleScores":
        return SampleScores(*(column[chosen] for column in vars(self).values()))

    def resized(self, count: int) -> "SampleScores":
        """Return the first `count` rows. If there are fewer, they are repeated as new groups."""
        rounds, chosen = np.divmod(np.arange(count), len(self.samples))
        ids = self.group_ids[chosen] + rounds * (self.group_ids.max() + 1)
        return replace(self.rows(chosen), group_ids=ids)


Scores = dict[tuple[int, str], SampleScores]
"""The key is the requirement's position and the output's name."""


class BrokenOutputError(Exception):
    """A candidate failed to run, or gave a NaN, an infinity or a shape that fp32 does not."""

    def __init__(self, cause: str, batch: Batch) -> None:
        super().__init__(cause)
        self.batch = batch


def drifts_of(
    requirements: Sequence[Requirement], tuned: Outputs, fp32: Outputs, batch: Batch
) -> Array:
    """Return each requirement's mean drift on its worst output."""
    result = np.zeros(len(requirements))
    for index, requirement in enumerate(requirements):
        try:
            pairs = requirement.pairs(tuned, fp32, batch).values()
            result[index] = np.max([0, *(requirement.metric.drift(pair).mean() for pair in pairs)])
        except MismatchError:
            result[index] = math.inf
    return np.where(np.isnan(result), math.inf, result)


class Scorer:
    """Score models on fixed samples. fp32's outputs are kept on disk for as long as they fit."""

    def __init__(
        self,
        harness: Harness,
        original: ModelFiles,
        subsets: Sequence[Sequence[int]],
        on_progress: OnProgress = lambda done: None,
    ) -> None:
        self._harness = harness
        self._subsets = [harness.split.by_group_id(subset) for subset in subsets if subset]
        self._folder = Path(tempfile.mkdtemp(prefix="outputs-", dir=harness.work_dir))
        self._kept_bytes, self.samples = 0, sum(map(len, subsets))
        try:
            self._original = harness.reference(original).load()
        except RUNTIME_FAULTS as error:
            raise ModelError(
                f"ONNX Runtime cannot load the model: {explain_fault(error)}"
            ) from None
        self.fp32 = self._collect(self._record, on_progress)
        self._original = harness.reference(original)  # this frees its memory until it is needed

    def score(
        self,
        runner: Runner,
        on_progress: OnProgress = lambda done: None,
        on_pair: Callable[[Pair], None] = lambda pair: None,
    ) -> Scores:
        def compare(number: int, batch: Batch) -> Scores:
            try:
                tuned = runner.run(batch)
            except RUNTIME_FAULTS as error:
                raise BrokenOutputError(f"it fails: {explain_fault(error)}", batch) from None
            try:
                return self._score_batch(tuned, self._recall(number, batch), batch, on_pair)
            except MismatchError as error:
                sample = self._harness.split.dataset.name(batch.samples[0])
                raise BrokenOutputError(
                    f"{error}, in the batch that starts with {sample}", batch
                ) from None

        return self._collect(compare, on_progress)

    def examples(self) -> Iterator[tuple[Batch, Outputs]]:
        """Yield the batches in order, each with fp32's outputs."""
        return ((batch, self._recall(number, batch)) for number, batch in self._batches())

    def _batches(self) -> Iterator[tuple[int, Batch]]:
        return enumerate(b for subset in self._subsets for b in self._harness.split.batches(subset))

    def _collect(self, work: Callable[[int, Batch], Scores], on_progress: OnProgress) -> Scores:
        parts: dict[tuple[int, str], list[SampleScores]] = {}
        done = 0
        for scores in parallel_map(lambda numbered: work(*numbered), self._batches()):
            self._harness.clock.check()
            done += max((len(part.samples) for part in scores.values()), default=0)
            on_progress(done / self.samples)
            for key, part in scores.items():
                parts.setdefault(key, []).append(part)
        return {key: SampleScores.join(own) for key, own in parts.items()}

    def _record(self, number: int, batch: Batch) -> Scores:
        outputs = self._recall(number, batch)
        if self._kept_bytes <= _MOST_KEPT_BYTES:
            # Private scratch, written and read by this process alone.
            with (self._folder / str(number)).open("wb") as file:
                pickle.dump(outputs, file, protocol=5)
                self._kept_bytes += file.tell()
        return self._score_batch(outputs, outputs, batch, lambda pair: None)

    def _recall(self, number: int, batch: Batch) -> Outputs:
        if (path := self._folder / str(number)).exists():
            with path.open("rb") as file:
                outputs: Outputs = pickle.load(file)
            return outputs
        try:
            return self._original.lead(batch)
        except RUNTIME_FAULTS as error:
            raise DataError(
                f"the original model fails on the batch that starts with sample "
                f"{self._harness.split.dataset.name(batch.samples[0])}: {explain_fault(error)}. "
                "Check that the data is prepared for this model: its tokenizer, its longest "
                "input, its image size"
            ) from None

    def _score_batch(
        self, tuned: Outputs, fp32: Outputs, batch: Batch, on_pair: Callable[[Pair], None]
    ) -> Scores:
        scores = {}
        for index, requirement in enumerate(self._harness.requirements):
            for output, pair in requirement.pairs(tuned, fp32, batch).items():
                scores[index, output] = SampleScores.of(
                    requirement.metric, pair, is_fp32=tuned is fp32
                )
                on_pair(pair)
        return scores
