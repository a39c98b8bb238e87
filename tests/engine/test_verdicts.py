"""`confirmed` must be rare when the true loss is just over the tolerance, retries included."""

import numpy as np
import pytest
from scipy import stats

from narrowcast.metrics import get_metric
from narrowcast.metrics.bounds import ERROR_SHARES, estimate, level_for
from narrowcast.metrics.requirements import Requirement
from narrowcast.validate.verdicts import judge, samples_within

TOLERANCE = 0.01
RUNS = 200


def hits(right):
    return np.stack([right, np.ones_like(right)], axis=1).astype(float)


def agreement(rng, n, loss):
    return hits(rng.random(n) >= loss), hits(np.ones(n))


def accuracy(rng, n, loss):
    """fp32 scores 0.9, and the candidate also fixes some of its mistakes."""
    draw, gained = rng.random(n), 0.004
    return hits((draw > 0.9 * loss + gained) & (draw < 0.9 + gained)), hits(draw < 0.9)


def cosine(rng, n, loss):
    """Skewed, as real errors are: a few samples lose far more than the rest."""
    return 1 - loss * rng.lognormal(-0.32, 0.8, (n, 1)), np.ones((n, 1))


def perplexity(rng, n, loss):
    fp32 = np.stack([63 * rng.normal(4, 0.5, n), np.full(n, 63)], axis=1)
    change = 63 * rng.normal(np.log1p(loss), 0.012, n)
    return fp32 + np.stack([change, np.zeros(n)], axis=1), fp32


def measure(draw, rng, n, loss):
    requirement = Requirement(get_metric(draw.__name__), TOLERANCE, absolute=False)
    return estimate(requirement, *draw(rng, n, loss))


def ever_confirmed(draw, rng, n, loss):
    """The worst case: each retry is an independent candidate that is just as bad."""
    return any(
        judge(measure(draw, rng, n, loss), TOLERANCE, level_for(attempt, 0.95), None) == "confirmed"
        for attempt in range(len(ERROR_SHARES))
    )


@pytest.mark.parametrize(
    ("draw", "n"), [(agreement, 330), (accuracy, 1000), (cosine, 40), (perplexity, 32)]
)
def test_false_confirmations_are_rare(draw, n):
    rng = np.random.default_rng(0)
    false = sum(ever_confirmed(draw, rng, n, 1.01 * TOLERANCE) for _ in range(RUNS))
    assert stats.binomtest(false, RUNS, 0.05, alternative="greater").pvalue > 0.05
    true = sum(ever_confirmed(draw, rng, n, 0.05 * TOLERANCE) for _ in range(20))
    assert true >= 15


def test_no_flips_in_few_samples_confirm_nothing():
    lossless = measure(agreement, np.random.default_rng(0), 100, 0)
    assert judge(lossless, TOLERANCE, 0.95, 0.0) == "likely"
    assert 299 <= samples_within(lossless, TOLERANCE, 0.95, 0.0) <= 315  # ln 0.05 / ln 0.99


def test_fewer_than_thirty_samples_confirm_nothing():
    assert judge(measure(cosine, np.random.default_rng(0), 29, 1e-6), 0.01, 0.95, None) == "likely"


@pytest.mark.parametrize(
    ("flips", "smooth_loss", "verdict"),
    [
        (2, None, "likely"),
        (3, 0.004, "inconclusive"),
        (3, 0.02, "rejected"),
        (9, 0.004, "rejected"),
    ],
)
def test_a_count_that_is_over(flips, smooth_loss, verdict):
    requirement = Requirement(get_metric("agreement"), TOLERANCE, absolute=False)
    counted = estimate(requirement, hits(np.arange(200) >= flips), hits(np.ones(200)))
    assert judge(counted, TOLERANCE, 0.95, smooth_loss) == verdict
