"""Estimate how large a plan's loss could be on unseen data, judging by the steering samples."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from narrowcast.measure.harness import Harness
from narrowcast.measure.scoring import SampleScores, Scores, original_scores
from narrowcast.metrics.base import TINY
from narrowcast.metrics.bounds import (
    DEFAULT_CONFIDENCE,
    FEWEST_TO_CONFIRM,
    Estimate,
    estimate,
    level_for,
    number_groups,
)
from narrowcast.metrics.requirements import Requirement
from narrowcast.report import PASSING_BOUND
from narrowcast.search.evaluator import Assessment
from narrowcast.spec import Spec

_LEVEL, _Z = 0.95, 1.645
_WORST_SAMPLES = 4
_STAND_IN_SPREAD = 0.5
"""A true loss lies within about this share of its stand-in."""
_LEAST_OF_STAND_IN = 1 / 3
"""Rounding can flatter a model on some data, as by tempering its logits. That does not carry."""
_PRICE_OF_CONFIRMING = 1.15
"""A plan aims to be confirmed if that raises its risk by no more, which is about 3% of a size."""


def stand_in(
    requirement: Requirement, tuned: SampleScores, fp32: SampleScores
) -> tuple[float, float] | None:
    """Return the metric's smooth estimate of the loss and its standard error, if it has one."""
    losses = requirement.metric.stand_in(tuned.terms, fp32.terms, tuned.drifts)
    if losses is None:
        return None
    unit = 1 if requirement.absolute else max(abs(requirement.metric.score(fp32.terms)), TINY)
    by_group = np.bincount(number_groups(tuned.group_ids), losses - losses.mean())
    return float(losses.mean()) / unit, float(np.linalg.norm(by_group)) / len(losses) / unit


def expected_loss(
    requirement: Requirement, tuned: SampleScores, fp32: SampleScores
) -> tuple[float, float]:
    if (smooth := stand_in(requirement, tuned, fp32)) is not None:
        return smooth
    measured = estimate(requirement, tuned.terms, fp32.terms, tuned.group_ids)
    return measured.loss, measured.error


def by_bucket(
    harness: Harness, scores: Scores, fp32: Scores
) -> Iterator[tuple[int, int, str, SampleScores, SampleScores]]:
    """Yield the requirement's index, the bucket's index, the output and both models' scores."""
    for (index, output), column in scores.items():
        spans_buckets = harness.requirements[index].metric.spans_buckets
        for number, bucket in enumerate(harness.split.buckets):
            if (chosen := np.isin(column.samples, bucket.samples) | spans_buckets).any():
                original = original_scores(fp32, scores, index, output)
                yield index, number, output, column.rows(chosen), original.rows(chosen)


def assess(
    harness: Harness, spec: Spec, scores: Scores, fp32: Scores, calibrated: Collection[int]
) -> Assessment:
    """Compute each constraint's loss, risk and drift, taking the worst over the outputs."""
    shape = len(harness.requirements), len(harness.split.buckets)
    losses, risks, drifts = np.full(shape, -np.inf), np.zeros(shape), np.zeros(shape)
    worst: list[list[int]] = [[] for _ in range(len(harness.constraints))]
    for index, bucket, _, tuned, reference in by_bucket(harness, scores, fp32):
        subsets = [subset for subset in harness.split.subsets if subset.bucket == bucket]
        scale = sum(len(each.held_out) for each in subsets) / sum(len(s.steering) for s in subsets)
        loss, risk = _risk(spec, harness.requirements[index], tuned, reference, calibrated, scale)
        place = index, bucket
        losses[place], risks[place] = max(losses[place], loss), max(risks[place], risk)
        if tuned.drifts.mean() >= drifts[place]:
            drifts[place], order = tuned.drifts.mean(), np.argsort(-tuned.drifts)[:_WORST_SAMPLES]
            worst[index * shape[1] + bucket] = tuned.samples[order].tolist()
    return Assessment(
        np.where(losses == -np.inf, 0, losses).ravel(), risks.ravel(), drifts.ravel(), worst
    )


def _risk(
    spec: Spec,
    requirement: Requirement,
    tuned: SampleScores,
    fp32: SampleScores,
    calibrated: Collection[int],
    scale: float,
) -> tuple[float, float]:
    """Return the loss and its risk. The held-out samples are `scale` times as many as these."""
    measured, smooth = (
        estimate(requirement, tuned.terms, fp32.terms, tuned.group_ids),
        stand_in(requirement, tuned, fp32),
    )
    overfit = _overfit(tuned, calibrated) ** requirement.metric.drift_power

    def unseen(loss: float) -> float:
        return max(loss, loss * overfit)

    if requirement.metric.counts_labels:  # a count is too noisy to steer by, unless it is clear
        loss, error = smooth or (measured.loss, measured.error)
        likely = unseen(loss)
        risk = max(likely + _Z * error, measured.lower(_LEVEL))
    else:
        margin = (
            measured.plain_upper(_LEVEL) - measured.loss if measured.groups > 1 else measured.loss
        )
        likely, least = unseen(measured.loss), 0.0
        if smooth is not None:
            likely = _blend(measured.loss, margin / _Z, smooth[0]) + unseen(smooth[0]) - smooth[0]
            least = _LEAST_OF_STAND_IN * unseen(smooth[0])
        risk = max(likely + margin, least)
    risk = _with_evidence(risk, spec, requirement.tolerance, measured, likely, scale)
    return measured.loss, math.inf if math.isnan(risk) else risk


def _with_evidence(
    risk: float, spec: Spec, tolerance: float, measured: Estimate, likely: float, scale: float
) -> float:
    """Raise a risk so that it meets the tolerance where the held-out bound would meet its aim.

    The aim is a verdict that passes, and a confirmed one where that costs little. Where the samples
    are too few even to pass, there is none, and the job ends by asking for more.
    """
    level = level_for(0, spec.confidence or DEFAULT_CONFIDENCE)
    least = measured.least_upper(level, scale=scale)
    bound = likely + measured.upper(level, scale=scale) - measured.loss

    def aiming_at(aim: float) -> float:
        is_open = aim > least and bound < math.inf
        return max(risk, tolerance * (bound - least) / (aim - least)) if is_open else risk

    if spec.confidence is not None:
        return aiming_at(tolerance)
    if spec.accept is not None or least > tolerance:
        return risk
    passing, confirmed = aiming_at(PASSING_BOUND * tolerance), aiming_at(tolerance)
    may_confirm = measured.groups * scale >= FEWEST_TO_CONFIRM
    is_cheap = passing <= confirmed <= _PRICE_OF_CONFIRMING * passing
    return confirmed if may_confirm and is_cheap else passing


def _blend(loss: float, error: float, smooth: float) -> float:
    """Weigh a noisy loss against its stand-in, each by how well it is known."""
    doubt = error**2 / (error**2 + (_STAND_IN_SPREAD * smooth) ** 2 + TINY)
    return loss + doubt * (smooth - loss)


def _overfit(column: SampleScores, calibrated: Collection[int]) -> float:
    """Return the factor, from 1 to 4, by which samples not used in calibration drift more."""
    fresh = ~np.isin(column.samples, list(calibrated))
    if fresh.sum() < 2 or not column.drifts.any():
        return 1.0
    return float(np.clip(column.drifts[fresh].mean() / column.drifts.mean(), 1, 4))
