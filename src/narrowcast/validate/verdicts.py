"""Decide what the held-out samples say about one requirement."""

import math
from collections.abc import Iterable

from narrowcast.errors.wording import rounded_up
from narrowcast.metrics.bounds import FEWEST_TO_CONFIRM, Estimate
from narrowcast.report import Verdict, rank


def judge(estimate: Estimate, tolerance: float, level: float, smooth_loss: float | None) -> Verdict:
    """Return one requirement's verdict. `smooth_loss` is the metric's smooth estimate, if any."""
    if estimate.groups >= FEWEST_TO_CONFIRM and estimate.upper(level) <= tolerance:
        return "confirmed"
    if estimate.loss <= tolerance:
        return "likely"
    excused = estimate.jumps and smooth_loss is not None and smooth_loss <= tolerance
    return "inconclusive" if excused and estimate.lower(level) <= tolerance else "rejected"


def borne_out(estimate: Estimate, level: float) -> float:
    """Return the least tolerance of two digits that the samples confirm, or else make likely."""
    bound = estimate.upper(level) if estimate.groups >= FEWEST_TO_CONFIRM else math.inf
    least = max(bound if math.isfinite(bound) else estimate.loss, 0)
    return rounded_up(least) if math.isfinite(least) else 0


def samples_within(
    estimate: Estimate, bound: float, level: float, smooth_loss: float | None
) -> int | None:
    """Return how many held-out samples would bring the loss's bound down to `bound`."""
    presumed = estimate.loss if smooth_loss is None or not estimate.jumps else smooth_loss
    needed = estimate.samples_within(bound, level, max(presumed, 0))
    return needed and max(needed, estimate.samples + 1)


def fewest_samples(estimate: Estimate) -> int:
    """Return how many such samples hold enough groups to confirm anything."""
    return math.ceil(FEWEST_TO_CONFIRM * estimate.samples / estimate.groups)


def weakest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=rank, default="unverified")
