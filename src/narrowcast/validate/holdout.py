"""Give the verdict of the held-out samples on a finished model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.measure.cache import OF_DATA
from narrowcast.measure.harness import Harness
from narrowcast.measure.reference import Reference
from narrowcast.measure.risk import by_bucket, stand_in
from narrowcast.measure.runner import Runner
from narrowcast.measure.scoring import BrokenOutputError, Scorer, Scores, original_scores
from narrowcast.measure.store import cache_key
from narrowcast.metrics.base import TINY, Pair
from narrowcast.metrics.bounds import (
    DEFAULT_CONFIDENCE,
    ERROR_SHARES,
    Estimate,
    estimate,
    level_for,
)
from narrowcast.report import (
    PASSING_BOUND,
    BucketResult,
    ChangedSample,
    HoldoutUse,
    MetricResult,
    Verdict,
    finite,
    rank,
)
from narrowcast.spec import Spec
from narrowcast.validate import verdicts

_CHANGED_SAMPLES = 10
_SLOW_JOB_SECONDS = 540
"""Without a timeout, a slow backend's verdicts keep a job to about this."""


@dataclass(frozen=True)
class Evidence:
    verdict: Verdict
    metrics: list[MetricResult] = field(default_factory=list)
    buckets: list[BucketResult] = field(default_factory=list)
    changed: list[ChangedSample] = field(default_factory=list)
    fault: str | None = None
    """This says how the model broke, if it did."""
    is_weak: bool = False
    """The verdict does not pass a gate."""
    safer_may_pass: bool = False
    """The samples are enough for the next plan to pass, if it loses less."""
    unjudged: int = 0
    """The backend had no time for so many held-out samples."""
    is_faithful: bool = True
    """The backend computed this model as the device will."""


class _Part(NamedTuple):
    """A part is one requirement on one output, in one bucket or, with None, on all samples."""

    requirement: int
    bucket: int | None
    output: str
    measured: Estimate
    smooth_loss: float | None


class HeldOutTest:
    """Judge models on held-out samples. Each spends part of the error rate, so only a few can."""

    def __init__(
        self,
        harness: Harness,
        reference: Reference,
        spec: Spec,
        samples_sha256: str,
        error_shares: Sequence[float] = ERROR_SHARES,
    ) -> None:
        self._harness, self._reference = harness, reference
        self._confidence, self._accept = spec.confidence, spec.accept
        self._error_shares, self.attempts = error_shares, 0
        self._journal = cache_key(OF_DATA, samples_sha256, harness.split.seed)
        self._jobs, self._timeout = 0, spec.timeout or _SLOW_JOB_SECONDS

    @cached_property
    def scorer(self) -> Scorer:
        subsets = [subset.held_out for subset in self._harness.split.subsets]
        return Scorer(self._harness, self._reference, subsets, lambda done: self._advance(done / 2))

    @property
    def is_spent(self) -> bool:
        return self.attempts == len(self._error_shares)

    @property
    def use(self) -> HoldoutUse:
        subsets = self._harness.split.subsets
        return HoldoutUse(
            steering_samples=sum(len(subset.steering) for subset in subsets),
            held_out_samples=sum(len(subset.held_out) for subset in subsets),
            candidates=self.attempts,
            jobs=self._jobs,
        )

    def accepts(self, verdict: Verdict) -> bool:
        return verdict == "confirmed" or (self._confidence is None and verdict != "rejected")

    def judge(self, runner: Runner, *, is_doubtful: bool) -> Evidence:
        """Judge a model. With `is_doubtful`, the samples may not be like its real inputs."""
        confidence = self._confidence or DEFAULT_CONFIDENCE
        level = level_for(self.attempts, confidence, self._error_shares)
        if not self.attempts:
            journals = self._harness.store.journals
            self._jobs = journals.read(self._journal).get("jobs", 0) + 1
            journals.write(self._journal, "jobs", self._jobs)
        self.attempts += 1
        changes: dict[int, float] = {}

        def track(pair: Pair) -> None:
            energy, squared_error, _ = pair.moments()
            distances = np.sqrt(squared_error / np.maximum(energy, TINY))
            for sample, distance in zip(pair.batch.samples, distances, strict=True):
                changes[sample] = max(changes.get(sample, 0), float(distance))

        try:
            # The original has run and is freed before this model takes its memory.
            score, runner = self.scorer.score, runner.load()
            scores = score(
                runner, lambda done: self._advance(0.5 + done / 2), track, self._time_limit()
            )
        except BrokenOutputError as error:
            return Evidence("rejected", fault=str(error), is_weak=True)
        except RUNTIME_FAULTS as error:  # its trial may have run on another backend
            fault = f"it does not load: {explain_fault(error)}"
            return Evidence("rejected", fault=fault, is_weak=True)
        is_faithful = runner.is_faithful()
        best = self._harness.backend.best_verdict if is_faithful else "likely"
        best = "unverified" if is_doubtful else best
        split, parts = self._harness.split, list(self._parts(scores))
        unjudged = (self.scorer.samples - len(changes)) * self._harness.backend.is_slow
        if unjudged:  # on so few samples, only a bound can overrule the trials
            parts = [part._replace(smooth_loss=0) for part in parts]
        tolerances = {i: self._tolerance(i, parts, level) for i in {i for i, _ in scores}}
        results = [self._result(part, tolerances[part.requirement], level, best) for part in parts]

        def worst(bucket: int | None) -> list[MetricResult]:
            """Return each requirement's result on its worst output."""
            found: dict[int, list[MetricResult]] = {}
            for part, result in zip(parts, results, strict=True):
                if part.bucket == bucket:
                    found.setdefault(part.requirement, []).append(result)
            return [min(found[index], key=_badness) for index in sorted(found)]

        buckets = [
            BucketResult(
                name=bucket.name,
                samples=len(bucket.samples),
                share=len(bucket.samples) / split.size,
                pooled=list(bucket.pooled),
                metrics=own,
            )
            for number, bucket in enumerate(split.buckets)
            if (own := worst(number))
        ]
        most = sorted(changes.items(), key=lambda item: -item[1])[:_CHANGED_SAMPLES]
        changed = [
            ChangedSample(index=index, name=split.dataset.name(index), change=change)
            for index, change in most
            if math.isfinite(change)
        ]
        weak = [(p, r) for p, r in zip(parts, results, strict=True) if not r.passes(self._accept)]
        may_pass = not self.is_spent and not is_doubtful
        if may_pass:
            later = level_for(self.attempts, confidence, self._error_shares)
            may_pass = all(p.measured.least_upper(later) <= r.tolerance for p, r in weak)
        verdict = verdicts.weakest(r.verdict for r in results)
        evidence = Evidence(verdict, worst(None), buckets, changed, None, bool(weak), may_pass)
        return replace(evidence, unjudged=unjudged, is_faithful=is_faithful)

    def _time_limit(self) -> Callable[[int], bool]:
        """A slow backend gets half of the time that is left, unless no other plan can follow."""
        clock, subsets = self._harness.clock, len(self._harness.split.subsets)
        left = max(self._timeout - clock.elapsed, self._timeout / 10)
        end = clock.elapsed + (left if self.is_spent else left / 2)
        is_slow = self._harness.backend.is_slow
        return lambda batches: not is_slow or batches < subsets or clock.elapsed < end

    def _advance(self, done: float) -> None:
        self._harness.clock.advance(0.7 * done, "checking the held-out samples")

    def _parts(self, scores: Scores) -> Iterator[_Part]:
        buckets, fp32 = self._harness.split.buckets, self.scorer.fp32
        wholes = (
            (i, None, n, scores[i, n], original_scores(fp32, scores, i, n)) for i, n in scores
        )
        in_buckets = by_bucket(self._harness, scores, fp32) if len(buckets) > 1 else ()
        for index, bucket, output, tuned, original in chain(wholes, in_buckets):
            requirement = self._harness.requirements[index]
            measured = estimate(requirement, tuned.terms, original.terms, tuned.group_ids)
            smooth = (stand_in(requirement, tuned, original) or (None,))[0]
            yield _Part(index, bucket, output, measured, smooth)

    def _tolerance(self, index: int, parts: Sequence[_Part], level: float) -> float:
        """Where the job has no tolerance, return one that every part bears out."""
        if (requirement := self._harness.requirements[index]).is_given:
            return requirement.tolerance
        own = (part.measured for part in parts if part.requirement == index)
        return max(verdicts.borne_out(each, level) for each in own)

    def _result(self, part: _Part, tolerance: float, level: float, best: Verdict) -> MetricResult:
        index, _, output, measured, smooth = part
        requirement = self._harness.requirements[index]
        found = verdicts.judge(measured, tolerance, level, smooth)
        is_open = requirement.is_given and found in ("likely", "inconclusive")

        def samples_within(bound: float) -> int | None:
            return verdicts.samples_within(measured, bound, level, smooth) if is_open else None

        is_near = found == "likely" and measured.upper(level) <= PASSING_BOUND * tolerance
        to_confirm = samples_within(tolerance) if best == "confirmed" else None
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
            is_guard=requirement.is_guard,
            verdict=verdicts.weakest([found, best]),
            samples_to_confirm=to_confirm and max(to_confirm, verdicts.fewest_samples(measured)),
            samples_to_pass=None if is_near else samples_within(PASSING_BOUND * tolerance),
        )


def cannot_confirm(
    harness: Harness, confidence: float | None, fp32: Scores, doubt: str | None
) -> str | None:
    """Return why even a lossless plan could not reach the demanded confidence, or None."""
    if confidence is None:
        return None
    if doubt is not None:
        return f"no plan can be confirmed at the confidence level, since {doubt}"
    level = level_for(0, confidence)
    for index, bucket, _, scores, _ in by_bucket(harness, fp32, fp32):
        requirement = harness.requirements[index]
        held = sum(
            len(subset.held_out) for subset in harness.split.subsets if subset.bucket == bucket
        )
        rows = scores.resized(max(held, 1))
        lossless = estimate(requirement, rows.terms, rows.terms, rows.group_ids)
        tolerance = requirement.tolerance if requirement.is_given else math.inf
        if verdicts.judge(lossless, tolerance, level, None) != "confirmed":
            needed = verdicts.samples_within(lossless, tolerance, level, None)
            needed = needed and max(needed, verdicts.fewest_samples(lossless))
            within = f" within {tolerance:g}" if requirement.is_given else ""
            remedy = f"it takes at least {needed}" if needed else "no number can"
            return (
                f"{held} held-out samples cannot confirm {requirement.metric.name}{within} "
                f"even for a lossless plan; {remedy}. Add samples, raise "
                "the holdout share, or drop the confidence level"
            )
    return None


def _badness(result: MetricResult) -> tuple[int, bool, float]:
    return (
        rank(result.verdict),
        result.passes(),
        -(math.inf if result.loss is None else result.loss),
    )
