"""Step 9: the verdict of the held-out samples on the very files that the user gets."""

import math
from dataclasses import dataclass, field

import numpy as np

from narrowcast.measure.benchmark import choose_finalist
from narrowcast.measure.risk import by_bucket, stand_in
from narrowcast.measure.scoring import BrokenOutputError, Column, Examiner, Scores
from narrowcast.measure.store import Ledger, cache_key
from narrowcast.metrics.bounds import estimate
from narrowcast.metrics.requirements import Requirement
from narrowcast.pipeline.prepare import Study
from narrowcast.report import BucketResult, ChangedSample, MetricResult, Verdict
from narrowcast.results.deliver import Delivery, deliver
from narrowcast.search.loop import Candidate, Verifier, finite
from narrowcast.validate import verdicts

_CHANGED_SAMPLES = 10


@dataclass(frozen=True)
class Evidence:
    verdict: Verdict
    metrics: list[MetricResult] = field(default_factory=list)
    buckets: list[BucketResult] = field(default_factory=list)
    changed: list[ChangedSample] = field(default_factory=list)


@dataclass(frozen=True)
class Confirmation:
    """The default: no plan reached the held-out samples."""

    winner: Candidate | None = None
    delivery: Delivery | None = None
    evidence: Evidence | None = None
    """On the winner, or else on the last plan that was rejected."""
    attempts: int = 0
    jobs: int = 0


def confirm(study: Study, verifier: Verifier, first: Candidate) -> Confirmation:
    def advance(done: float) -> None:
        study.clock.advance(done, "checking the held-out samples")

    examiner = Examiner(
        study, [stratum.held_out for stratum in study.strata], lambda d: advance(d / 2)
    )
    jobs, candidate, attempt = _count_job(study), first, 0
    while True:
        delivery = deliver(study, verifier.context, candidate.solution.choices)
        # Under emulation only the twin can run, and a lowered interface takes other feeds.
        files = candidate.files if study.runtime.emulated or delivery.lowered_io else delivery.files
        runner = files.open(study.runtime.for_accuracy)
        try:
            scores = examiner.score(runner, lambda d: advance(0.5 + d / 2), track_changes=True)
            evidence = _weigh(study, examiner, scores, attempt)
        except BrokenOutputError:
            evidence = Evidence("rejected")
        attempt += 1
        if _accepts(study, evidence.verdict):
            return Confirmation(candidate, delivery.placed(study, runner), evidence, attempt, jobs)
        del runner
        safer = verifier.safer_than(candidate) if attempt < len(verdicts.ERROR_SHARES) else None
        if safer is None or choose_finalist(study, [safer]) is None:
            return Confirmation(None, None, evidence, attempt, jobs)
        candidate = safer


def cannot_confirm(study: Study, fp32: Scores) -> str | None:
    """With `confidence`: why not even a lossless plan could be accepted."""
    if study.spec.confidence is None:
        return None
    if study.dataset.generated:
        return "generated inputs cannot confirm a plan: give data, or drop the confidence level"
    level = verdicts.level_for(0, study.spec.confidence)
    for index, bucket, _, column, _ in by_bucket(study, fp32, fp32):
        requirement = study.requirements[index]
        held = sum(len(each.held_out) for each in study.strata if each.bucket == bucket)
        rows = column.rows(np.arange(max(held, 1)) % len(column.samples))
        lossless = estimate(requirement, rows.terms, rows.terms)
        if verdicts.judge(lossless, requirement.tolerance, level, None) != "confirmed":
            needed = verdicts.samples_to_confirm(lossless, requirement.tolerance, level, None)
            remedy = f"it takes at least {needed}" if needed else "no number can"
            return (
                f"{held} held-out samples cannot confirm {requirement.metric.name} within "
                f"{requirement.tolerance:g} even for a lossless plan; {remedy}. Add samples, raise "
                "the holdout share, or drop the confidence level"
            )
    return None


def _accepts(study: Study, verdict: Verdict) -> bool:
    return verdict == "confirmed" or (study.spec.confidence is None and verdict != "rejected")


def _count_job(study: Study) -> int:
    held_out = [stratum.held_out for stratum in study.strata]
    key = cache_key("holdout", study.model_sha256, study.data_sha256, held_out)
    ledger = Ledger(study.job.cache, key, study.job.work_dir)
    jobs: int = ledger.entries.get("jobs", 0) + 1
    ledger.entries["jobs"] = jobs
    ledger.save()
    return jobs


def _weigh(study: Study, examiner: Examiner, scores: Scores, attempt: int) -> Evidence:
    level = verdicts.level_for(attempt, study.spec.confidence or verdicts.DEFAULT_CONFIDENCE)

    def worst(entries: list[tuple[int, str, Column, Column]]) -> list[MetricResult]:
        results: dict[int, list[MetricResult]] = {}
        for index, output, tuned, fp32 in entries:
            result = _result(study, study.requirements[index], output, tuned, fp32, level)
            results.setdefault(index, []).append(result)
        return [min(results[index], key=_badness) for index in sorted(results)]

    metrics = worst([(i, name, c, examiner.fp32[i, name]) for (i, name), c in scores.items()])
    buckets = []
    parts = list(by_bucket(study, scores, examiner.fp32)) if len(study.buckets) > 1 else []
    for number, bucket in enumerate(study.buckets):
        if results := worst([(i, name, t, f) for i, b, name, t, f in parts if b == number]):
            buckets.append(
                BucketResult(
                    name=bucket.name,
                    samples=len(bucket.samples),
                    share=len(bucket.samples) / len(study.dataset),
                    pooled=list(bucket.pooled),
                    metrics=results,
                )
            )
    every = [*metrics, *(result for bucket in buckets for result in bucket.metrics)]
    most = sorted(examiner.changes.items(), key=lambda item: -item[1])[:_CHANGED_SAMPLES]
    changed = [
        ChangedSample(index=index, name=study.dataset.name(index), change=change)
        for index, change in most
        if math.isfinite(change)
    ]
    return Evidence(verdicts.weakest(result.verdict for result in every), metrics, buckets, changed)


def _badness(result: MetricResult) -> tuple[int, float]:
    return verdicts.rank(result.verdict), -(math.inf if result.loss is None else result.loss)


def _result(
    study: Study, requirement: Requirement, output: str, tuned: Column, fp32: Column, level: float
) -> MetricResult:
    measured, tolerance = estimate(requirement, tuned.terms, fp32.terms), requirement.tolerance
    smooth = (stand_in(requirement, tuned, fp32) or (None,))[0]
    verdict = verdicts.judge(measured, tolerance, level, smooth)
    if study.dataset.generated and verdict != "rejected":
        verdict = "unverified"
    is_open = verdict in ("likely", "inconclusive")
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
        verdict=verdict,
        samples_to_confirm=(
            verdicts.samples_to_confirm(measured, tolerance, level, smooth) if is_open else None
        ),
    )
