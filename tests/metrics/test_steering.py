"""What the search relies on: drifts that add up, and stand-ins that follow the real loss."""

import numpy as np
import pytest

from narrowcast.metrics import METRICS
from tests.metrics.helpers import Scoring, normal

SHAPE = 3000, 6
FP32 = 2 * normal(0, *SHAPE)
LABELS = (FP32 + 0.5 * normal(1, *SHAPE)).argmax(1)


def scoring_for(name):
    if name == "perplexity":
        ids = np.random.default_rng(0).integers(0, 6, (300, 10))
        return Scoring(name, FP32.reshape(300, 10, 6), ids=ids, batch_size=100)
    if name == "entity_f1":
        return Scoring(name, FP32.reshape(300, 10, 6), batch_size=100)
    if name == "answer_match":
        return Scoring(name, {"start": FP32, "end": FP32}, batch_size=1000)
    if name == "log_mel":
        return Scoring(name, normal(0, 8, 16_000))
    labels = FP32 + 1 if name in ("mae", "rmse", "spearman") else LABELS
    return Scoring(name, FP32, labels, batch_size=1000)


@pytest.mark.parametrize("name", sorted(METRICS.keys() - {"map", "map50", "wer", "cer"}))
def test_drift_is_quadratic_and_adds_up(name):
    scoring = scoring_for(name)
    fp32 = next(iter(scoring.fp32.values()))
    first, second = (0.01 * normal(seed, *fp32.shape) for seed in (2, 3))

    def drift(error):
        return scoring.drifts(dict.fromkeys(scoring.fp32, fp32 + error)).mean()

    assert drift(0) == 0 < drift(first)
    assert drift(3 * first) == pytest.approx(9 * drift(first), rel=0.02)
    assert drift(first + second) == pytest.approx(drift(first) + drift(second), rel=0.06)


@pytest.mark.parametrize(
    ("name", "labels"),
    [("agreement", None), ("miou", None), ("accuracy", LABELS), ("f1", LABELS), ("miou", LABELS)],
)
def test_a_stand_in_follows_the_counted_loss(name, labels):
    scoring = Scoring(name, FP32, labels, batch_size=1000)
    tuned = FP32 + (0.05 if labels is None else 0.6) * normal(4, *SHAPE)
    loss = scoring.score(FP32) - scoring.score(tuned)
    assert not scoring.stand_in(FP32).any()
    assert scoring.stand_in(tuned).shape == (len(FP32),)
    assert scoring.stand_in(tuned).mean() == pytest.approx(loss, rel=0.3)


@pytest.mark.parametrize("name", ["agreement", "miou"])
def test_a_stand_in_sees_errors_that_flip_nothing(name):
    scoring, tuned = Scoring(name, FP32[:100]), FP32[:100] + 1e-4 * normal(5, 100, 6)
    assert scoring.score(tuned) == pytest.approx(1)
    assert scoring.stand_in(tuned).mean() > 0
