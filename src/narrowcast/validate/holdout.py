"""Give the verdict of the held-out samples on a finished model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from narrowcast.measure.cache import OF_DATA
from narrowcast.measure.harness import Harness
from narrowcast.measure.risk import by_bucket, stand_in
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.measure.scoring import BrokenOutputError, SampleScores, Scorer, Scores
from narrowcast.measure.store import cache_key
from narrowcast.metrics.base import TINY, Pair
from narrowcast.metrics.bounds import estimate
from narrowcast.report import BucketResult, ChangedSample, MetricResult, Verdict, finite, rank
from narrowcast.validate import verdicts

_CHANGED_SAMPLES = 10


@dataclass(frozen=True)
class Evidence:
    verdict: Verdict
    metrics: list[MetricResult] = field(default_factory=list)
    buckets: list[BucketResult] = field(default_factory=list)
    changed: list[ChangedSample] = field(default_factory=list)
    fault: str | None = None
    """This says how the model broke, if it did."""


class HeldOutTest:
    """Judge models on held-out samples. Each spends part of the error rate, so only a few can."""

    def __init__(
        self,
        harness: Harness,
        original: ModelFiles,
        confidence: float | None,
        error_shares: Sequence[float] = verdicts.ERROR_SHARES,
    ) -> None:
        self._harness, self._original, self._confidence = harness, original, confidence
        self._error_shares, self.attempts = error_shares, 0

    @cached_property
    def scorer(self) -> Scorer:
        groups = [group.held_out for group in self._harness.split.groups]
        return Scorer(self._harness, self._original, groups, lambda done: self._advance(done / 2))

    @property
    def is_spent(self) -> bool:
        return self.attempts == len(self._error_shares)

    def accepts(self, verdict: Verdict) -> bool:
        return verdict == "confirmed" or (self._confidence is None and verdict != "rejected")

    def judge(self, runner: Runner, *, can_confirm: bool = True) -> Evidence:
        """Judge a model. `can_confirm` is False if the real one may lose more than this one."""
        self._can_confirm = can_confirm
        confidence = self._confidence or verdicts.DEFAULT_CONFIDENCE
        level = verdicts.level_for(self.attempts, confidence, self._error_shares)
        self.attempts += 1
        changes: dict[int, float] = {}

        def track(pair: Pair) -> None:
            energy, squared_error, _ = pair.moments()
            distances = np.sqrt(squared_error / np.maximum(energy, TINY))
            for sample, distance in zip(pair.batch.samples, distances, strict=True):
                changes[sample] = max(changes.get(sample, 0), float(distance))

        try:
            # The original has run and is freed before this model takes its memory.
            score = self.scorer.score
            scores = score(runner.load(), lambda done: self._advance(0.5 + done / 2), track)
        except BrokenOutputError as error:
            return Evidence("rejected", fault=str(error))
        split, fp32 = self._harness.split, self.scorer.fp32
        metrics = self._worst([(*key, own, fp32[key]) for key, own in scores.items()], level)
        buckets = self._by_bucket(scores, level) if len(split.buckets) > 1 else []
        every = [*metrics, *(result for bucket in buckets for result in bucket.metrics)]
        most = sorted(changes.items(), key=lambda item: -item[1])[:_CHANGED_SAMPLES]
        changed = [
            ChangedSample(index=index, name=split.dataset.name(index), change=change)
            for index, change in most
            if math.isfinite(change)
        ]
        return Evidence(verdicts.weakest(r.verdict for r in every), metrics, buckets, changed)

    def _advance(self, done: float) -> None:
        self._harness.clock.advance(done, "checking the held-out samples")

    def _by_bucket(self, scores: Scores, level: float) -> list[BucketResult]:
        split = self._harness.split
        parts = list(by_bucket(split.buckets, scores, self.scorer.fp32))
        return [
            BucketResult(
                name=bucket.name,
                samples=len(bucket.samples),
                share=len(bucket.samples) / len(split.dataset),
                pooled=list(bucket.pooled),
                metrics=self._worst(own, level),
            )
            for number, bucket in enumerate(split.buckets)
            if (own := [(i, name, t, f) for i, b, name, t, f in parts if b == number])
        ]

    def _worst(
        self, entries: list[tuple[int, str, SampleScores, SampleScores]], level: float
    ) -> list[MetricResult]:
        """Return each requirement's result on its worst output."""
        results: dict[int, list[MetricResult]] = {}
        for entry in entries:
            results.setdefault(entry[0], []).append(self._result(*entry, level))
        return [min(results[index], key=_badness) for index in sorted(results)]

    def _result(
        self, index: int, output: str, tuned: SampleScores, fp32: SampleScores, level: float
    ) -> MetricResult:
        requirement = self._harness.requirements[index]
        measured = estimate(requirement, tuned.terms, fp32.terms, tuned.group_ids)
        tolerance = requirement.tolerance
        smooth = (stand_in(requirement, tuned, fp32) or (None,))[0]
        if not requirement.is_given or (not requirement.binds and measured.loss > tolerance):
            tolerance = verdicts.borne_out(measured, level)
        verdict = verdicts.judge(measured, tolerance, level, smooth)
        if self._harness.split.dataset.generated and verdict != "rejected":
            verdict = "unverified"
        if verdict == "confirmed" and not self._can_confirm:
            verdict = "likely"
        is_asked = tolerance == requirement.tolerance
        is_open = is_asked and self._can_confirm and verdict in ("likely", "inconclusive")
        return MetricResult(
            name=requirement.metric.name,
            output=output,
            tolerance=tolerance,
            absolute=requirement.absolute,
            fp32=finite(measured.fp32),
            tuned=finite(measured.tuned),
            loss=finite(measured.loss),
            loss_lower=finite(measured.lower(level)),
            loss_upper=finite(measured.upper(level)),
            samples=measured.samples,
            groups=measured.groups if self._harness.split.dataset.grouping else None,
            verdict=verdict,
            samples_to_confirm=(
                verdicts.samples_to_confirm(measured, tolerance, level, smooth) if is_open else None
            ),
        )


def cannot_confirm(harness: Harness, confidence: float | None, fp32: Scores) -> str | None:
    """Return why even a lossless plan could not reach the demanded confidence, or None."""
    if confidence is None:
        return None
    if harness.split.dataset.generated:
        return "generated inputs cannot confirm a plan: give data, or drop the confidence level"
    level = verdicts.level_for(0, confidence)
    for index, bucket, _, scores, _ in by_bucket(harness.split.buckets, fp32, fp32):
        requirement = harness.requirements[index]
        held = sum(len(group.held_out) for group in harness.split.groups if group.bucket == bucket)
        rows = scores.resized(max(held, 1))
        lossless = estimate(requirement, rows.terms, rows.terms, rows.group_ids)
        tolerance = requirement.tolerance if requirement.is_given else math.inf
        if verdicts.judge(lossless, tolerance, level, None) != "confirmed":
            needed = verdicts.samples_to_confirm(lossless, tolerance, level, None)
            within = f" within {tolerance:g}" if requirement.is_given else ""
            remedy = f"it takes at least {needed}" if needed else "no number can"
            return (
                f"{held} held-out samples cannot confirm {requirement.metric.name}{within} "
                f"even for a lossless plan; {remedy}. Add samples, raise "
                "the holdout share, or drop the confidence level"
            )
    return None


def count_use(harness: Harness, model_sha256: str, data_sha256: str | None) -> int:
    """Count this job among those that have used these held-out samples, and return the total."""
    # Generated inputs follow from the model.
    journal = cache_key(OF_DATA, data_sha256 or model_sha256, harness.split.seed)
    journals = harness.store.journals
    jobs: int = journals.read(journal).get("jobs", 0) + 1
    journals.write(journal, "jobs", jobs)
    return jobs


def _badness(result: MetricResult) -> tuple[int, float]:
    return rank(result.verdict), -(math.inf if result.loss is None else result.loss)
