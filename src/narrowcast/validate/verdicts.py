"""Decide what the held-out samples say about one requirement."""

import math
from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING, Context

from narrowcast.metrics.bounds import Estimate
from narrowcast.report import Verdict, rank

FEWEST_TO_CONFIRM = 30
DEFAULT_CONFIDENCE = 0.95
ERROR_SHARES = (0.8, 0.1, 0.05, 0.05)
"""Each candidate that meets the held-out samples spends this share of the error rate, so that
`confirmed` keeps its level however many it takes (Bonferroni)."""


def level_for(attempt: int, confidence: float, shares: Sequence[float] = ERROR_SHARES) -> float:
    return 1 - (1 - confidence) * shares[attempt]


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
    return float(Context(2, ROUND_CEILING).create_decimal(least)) if math.isfinite(least) else 0


def samples_to_confirm(
    estimate: Estimate, tolerance: float, level: float, smooth_loss: float | None
) -> int | None:
    presumed = estimate.loss if smooth_loss is None or not estimate.jumps else smooth_loss
    needed = estimate.samples_to_confirm(tolerance, level, max(presumed, 0))
    fewest = math.ceil(FEWEST_TO_CONFIRM * estimate.samples / estimate.groups)
    return None if needed is None else max(needed, fewest, estimate.samples + 1)


def weakest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=rank, default="unverified")
