"""Paired one-sided bounds on a loss. The unit of chance is a whole sample, or a group of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from narrowcast.metrics.base import TINY, Array
from narrowcast.metrics.requirements import Requirement

DEFAULT_CONFIDENCE = 0.95
ERROR_SHARES = (0.8, 0.1, 0.05, 0.05)
"""Each candidate that meets the held-out samples spends this share of the error rate, so that
`confirmed` keeps its level however many it takes (Bonferroni)."""
FEWEST_TO_CONFIRM = 30
FEWEST_TO_BOUND = 5
"""Fewer samples cannot even bound their median at 95%, whatever their spread."""
_MOST_BLOCKS = 100
_MOST_SAMPLES = 10**7
_LARGEST_EXPONENT = 50.0
_HIDDEN_TAIL = 1.5


def level_for(attempt: int, confidence: float, shares: Sequence[float] = ERROR_SHARES) -> float:
    return 1 - (1 - confidence) * shares[attempt]


@dataclass(frozen=True)
class Flips:
    """Decisions that the candidate lost and gained against fp32, among `tries`."""

    lost: float
    gained: float
    tries: float

    def upper(self, level: float, scale: float) -> float:
        """Tango's score bound (1998), or Clopper and Pearson's exact one where that is wider."""
        lost, gained, tries = self.lost * scale, self.gained * scale, self.tries * scale
        exact = 1.0 if lost >= tries else float(special.betaincinv(lost + 1, tries - lost, level))
        return max(_tango(lost, gained, tries, float(special.ndtri(level))), exact - gained / tries)

    def lower(self, level: float) -> float:
        return -_tango(self.gained, self.lost, self.tries, float(special.ndtri(level)))


@dataclass(frozen=True)
class Estimate:
    """A loss in the tolerance's unit, with what is needed to bound it."""

    fp32: float
    tuned: float
    loss: float
    samples: int
    groups: int
    """This many were drawn independently. It equals `samples` if each stands alone."""
    witnesses: int
    """This many of those hold anything that the score could lose."""
    unit: float
    """The change of the score that is a loss of 1."""
    error: float = 0.0
    """The standard error, by the jackknife."""
    skew: float = 0.0
    flips: Flips | None = None
    jumps: bool = False
    one_sided: bool = False
    """Every sample loses something, as with a distance."""

    def upper(self, level: float, *, scale: float = 1.0) -> float:
        """The bound at `level`, had there been `scale` times as many such samples."""
        if round(self.groups * scale, 6) < FEWEST_TO_BOUND:
            return math.inf
        bound = self.loss + self._margin(level, self.skew, scale)
        if self.one_sided:  # such losses scatter by a factor, so the bound is on their logarithm
            bound = self.loss * math.exp(min(bound / self.loss - 1, _LARGEST_EXPONENT))
        if self.flips is not None:
            counted = self.flips.upper(level, scale) / self.unit
            return counted if self.flips.tries <= self.samples else max(bound, counted)
        if self.jumps:
            # A share of samples too small to have been drawn may each be wholly wrong.
            unseen = 1 - (1 - level) ** (1 / (max(self.witnesses, 1) * scale))
            return float(max(bound, self.loss + unseen / self.unit))
        return bound

    def least_upper(self, level: float, *, scale: float = 1.0) -> float:
        """The bound that a model without any loss would get."""
        flips = self.flips and Flips(0, 0, self.flips.tries)
        lossless = replace(self, loss=0.0, error=0.0, flips=flips, one_sided=False)
        return lossless.upper(level, scale=scale)

    def plain_upper(self, level: float) -> float:
        """Student's bound, without the safeguards that a verdict needs."""
        return self.loss + self._margin(level, 0.0, 1.0)

    def lower(self, level: float) -> float:
        bound = self.loss - self._margin(level, -self.skew, 1.0)
        if self.flips is None:
            return bound
        counted = self.flips.lower(level) / self.unit
        return counted if self.flips.tries <= self.samples else min(bound, counted)

    def samples_within(self, bound: float, level: float, presumed: float) -> int | None:
        """How many samples would bring the bound down to `bound` if the loss is `presumed`."""
        samples = self.samples
        while self.upper(level, scale=samples / self.samples) - self.loss + presumed > bound:
            samples = math.ceil(samples * 1.05)
            if samples > _MOST_SAMPLES:
                return None
        return samples

    def _margin(self, level: float, skew: float, scale: float) -> float:
        """Student's t with Johnson's correction (1978), used only where it widens the bound."""
        blocks = min(self.groups, _MOST_BLOCKS) * scale
        if blocks < 2:
            return math.inf
        t = float(special.stdtrit(blocks - 1, level))
        t += max(skew, 0) * (2 * t * t + 1) / (6 * math.sqrt(blocks))
        return t * self.error / math.sqrt(scale)


def estimate(
    requirement: Requirement, terms: Array, fp32_terms: Array, group_ids: Array | None = None
) -> Estimate:
    metric, samples = requirement.metric, len(terms)
    numbers = np.arange(samples) if group_ids is None else number_groups(group_ids)
    groups = int(numbers.max(initial=-1)) + 1
    sign = 1 if metric.higher_is_better else -1

    def unit_of(fp32: float) -> float:
        return 1.0 if requirement.absolute else max(abs(fp32), TINY)

    def loss_without(block: Array) -> float:
        fp32 = metric.score(np.delete(fp32_terms, block, axis=0))
        return sign * (fp32 - metric.score(np.delete(terms, block, axis=0))) / unit_of(fp32)

    fp32, tuned = metric.score(fp32_terms), metric.score(terms)
    # Rounding makes 2 in 200 exactly 0.01, and adding zero takes the sign off -0.
    loss = round(sign * (fp32 - tuned) / unit_of(fp32), 15) + 0.0
    counts = samples, groups, len(np.unique(numbers[metric.witnesses(fp32_terms)]))
    result = Estimate(fp32, tuned, loss, *counts, unit_of(fp32), jumps=metric.counts_labels)
    if not math.isfinite(loss):
        return replace(result, loss=math.inf)
    # The flips of one group come together, so they cannot be counted as separate draws.
    if metric.is_proportion and groups == samples and (tries := float(terms[:, 1].sum())):
        change = fp32_terms[:, 0] - terms[:, 0]
        flips = Flips(float(change.clip(min=0).sum()), float(-change.clip(max=0).sum()), tries)
        result = replace(result, flips=flips)
        if tries <= samples:
            return replace(result, error=float(change.std()) / math.sqrt(tries) / result.unit)
    blocks = min(groups, _MOST_BLOCKS) if groups > 1 else 0
    partial = np.array([loss_without(numbers % blocks == block) for block in range(blocks)])
    return _with_spread(result, blocks * loss - (blocks - 1) * partial[np.isfinite(partial)])


def number_groups(group_ids: Array) -> Array:
    """Return the ids renumbered from 0, in the order in which they first occur."""
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(own, len(numbers)) for own in group_ids.tolist()], int)


def _with_spread(result: Estimate, pseudo_values: Array) -> Estimate:
    """The jackknife's pseudo-values act as each block's own loss."""
    if len(pseudo_values) < 2 or (spread := float(pseudo_values.std(ddof=1))) <= TINY:
        return result
    skew = float(np.mean(((pseudo_values - pseudo_values.mean()) / spread) ** 3))
    one_sided = result.loss > 0 and pseudo_values.min() >= 0 and not result.jumps
    if one_sided:
        # A sample that missed the tail has too low a mean and too low a skew together.
        # A log-normal distribution of the same spread says how much skew to expect.
        variation = spread / result.loss
        skew = _HIDDEN_TAIL * max(skew, 3 * variation + variation**3)
    error = spread / math.sqrt(len(pseudo_values))
    return replace(result, error=error, skew=skew, one_sided=bool(one_sided))


def _tango(lost: float, gained: float, tries: float, z: float) -> float:
    """The largest net loss that the score test does not reject."""
    low, high = (lost - gained) / tries, 1.0
    for _ in range(50):
        delta = (low + high) / 2
        linear = (2 * tries - lost + gained) * delta - lost - gained
        root = math.sqrt(max(linear**2 + 8 * tries * gained * delta * (1 - delta), 0))
        gain_rate = (root - linear) / (4 * tries)
        variance = max(tries * (2 * gain_rate + delta * (1 - delta)), 0)
        if tries * delta - lost + gained > z * math.sqrt(variance):
            high = delta
        else:
            low = delta
    return high
