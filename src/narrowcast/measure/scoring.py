"""Compare a model with fp32 over many samples. Only a few numbers per sample stay in memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, takewhile

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.data.batch import Batch, Outputs
from narrowcast.measure.harness import Harness
from narrowcast.measure.reference import Reference
from narrowcast.measure.runner import Runner
from narrowcast.metrics.base import Array, Metric, MismatchError, Pair
from narrowcast.metrics.requirements import Requirement
from narrowcast.runtime.threads import parallel_map

OnProgress = Callable[[float], None]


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
    def join(cls, metric: Metric, parts: Sequence["SampleScores"]) -> "SampleScores":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        joined = cls(*map(np.concatenate, columns))
        return replace(joined, terms=metric.together(joined.terms))

    def rows(self, chosen: Array) -> "SampleScores":
        return SampleScores(*(column[chosen] for column in vars(self).values()))

    def resized(self, count: int) -> "SampleScores":
        """Return the first `count` rows. If there are fewer, they are repeated as new groups."""
        rounds, chosen = np.divmod(np.arange(count), len(self.samples))
        ids = self.group_ids[chosen] + rounds * (self.group_ids.max() + 1)
        return replace(self.rows(chosen), group_ids=ids)


Scores = dict[tuple[int, str], SampleScores]
"""The key is the requirement's position and the output's name."""
_VARIANT = " (in "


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
    """Score models against fp32 on fixed samples."""

    def __init__(
        self,
        harness: Harness,
        reference: Reference,
        subsets: Sequence[Sequence[int]],
        on_progress: OnProgress = lambda done: None,
    ) -> None:
        self._harness, self._reference, self._subsets = harness, reference, subsets
        self.samples = sum(map(len, subsets))
        self.nan_samples: set[int] = set()
        """The original gives a NaN for these."""
        reference.load()
        self.fp32 = self._collect(self._score_original, self._batches(), on_progress)
        reference.release()

    def score(
        self,
        runner: Runner,
        on_progress: OnProgress = lambda done: None,
        on_pair: Callable[[Pair], None] = lambda pair: None,
        goes_on: Callable[[int], bool] = lambda batches: True,
    ) -> Scores:
        """Score each output. Where arithmetic differs by machine, an output counts once in each.

        Before each batch, `goes_on` is told how many have started.
        """
        numbered = takewhile(lambda pair: goes_on(pair[0]), enumerate(self._batches()))
        scores = self._score(runner, (batch for _, batch in numbered), on_progress, on_pair)
        for name, variant in runner.variants():
            own = self._score(variant, self._batches(), lambda done: None, on_pair)
            scores |= {(at, f"{output}{_VARIANT}{name})"): own[at, output] for at, output in own}
        return scores

    def _score(
        self,
        runner: Runner,
        batches: Iterable[Batch],
        on_progress: OnProgress,
        on_pair: Callable[[Pair], None],
    ) -> Scores:
        def compare(batch: Batch) -> Scores:
            try:
                tuned = runner.run(batch)
            except RUNTIME_FAULTS as error:
                raise BrokenOutputError(f"it fails: {explain_fault(error)}", batch) from None
            try:
                return self._score_batch(tuned, self._reference.outputs(batch), batch, on_pair)
            except MismatchError as error:
                raise BrokenOutputError(
                    f"{error}, in the batch that starts with sample {batch.samples[0]}", batch
                ) from None

        return self._collect(compare, batches, on_progress)

    def examples(self) -> Iterator[tuple[Batch, Outputs]]:
        """Yield the batches in order, each with fp32's outputs."""
        return ((batch, self._reference.outputs(batch)) for batch in self._batches())

    def _batches(self) -> Iterator[Batch]:
        return self._harness.split.in_turns(self._subsets)

    def _collect(
        self, work: Callable[[Batch], Scores], batches: Iterable[Batch], on_progress: OnProgress
    ) -> Scores:
        parts: dict[tuple[int, str], list[SampleScores]] = {}
        done = 0
        for scores in parallel_map(work, batches):
            self._harness.clock.check()
            done += max((len(part.samples) for part in scores.values()), default=0)
            on_progress(done / self.samples)
            for key, part in scores.items():
                parts.setdefault(key, []).append(part)
        metrics = [each.metric for each in self._harness.requirements]
        return {key: SampleScores.join(metrics[key[0]], own) for key, own in parts.items()}

    def _score_original(self, batch: Batch) -> Scores:
        outputs = self._reference.outputs(batch)
        self.nan_samples.update(_nan_samples(outputs, batch))
        return self._score_batch(outputs, outputs, batch, lambda pair: None)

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


def original_scores(fp32: Scores, tuned: Scores, requirement: int, output: str) -> SampleScores:
    """Return the scores that a tuned model's output is held to, on the samples that it ran."""
    own = fp32.get((requirement, output)) or fp32[requirement, output.rpartition(_VARIANT)[0]]
    return own.rows(np.arange(len(tuned[requirement, output].samples)))


def _nan_samples(outputs: Outputs, batch: Batch) -> Iterator[int]:
    """Yield the samples for which some output is nothing but NaN."""
    rows = len(batch.samples) + batch.filler_rows
    for value in outputs.values():
        is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size
        if is_float and np.isnan(value.max()):
            by_row = value.reshape(rows if value.ndim and len(value) == rows else 1, -1)
            is_nan = np.broadcast_to(np.isnan(by_row).all(1), rows)
            yield from compress(batch.samples, is_nan)
