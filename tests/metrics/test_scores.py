"""Each metric against its definition, written out on whole arrays."""

import numpy as np
import pytest
from scipy import special, stats

from narrowcast.errors import DataError
from tests.metrics.helpers import Scoring, normal

FP32 = 2 * normal(0, 50, 8)
TUNED = FP32 + 0.7 * normal(1, 50, 8)
LABELS = (FP32 + normal(2, 50, 8)).argmax(1)
TARGETS = FP32 + normal(3, 50, 8)
CHOSEN = TUNED.argmax(1)


def overlap(chosen, labels, formula):
    scores = []
    for each in np.union1d(chosen, labels):
        both, either = (chosen == each) & (labels == each), (chosen == each) | (labels == each)
        scores.append(formula(both.sum(), either.sum()))
    return np.mean(scores)


def dice(both, either):
    return 2 * both / (both + either)


def area(scores, positive):
    wins = stats.mannwhitneyu(scores[positive], scores[~positive]).statistic
    return wins / (positive.sum() * (~positive).sum())


def norms(array):
    return np.linalg.norm(array, axis=1)


DEFINITIONS = [
    ("cosine", None, ((TUNED * FP32).sum(1) / norms(TUNED) / norms(FP32)).mean()),
    ("relative_l2", None, np.linalg.norm(TUNED - FP32) / np.linalg.norm(FP32)),
    ("agreement", None, (FP32.argmax(1) == CHOSEN).mean()),
    ("kl", None, stats.entropy(special.softmax(FP32, 1), special.softmax(TUNED, 1), axis=1).mean()),
    ("accuracy", LABELS, (CHOSEN == LABELS).mean()),
    ("accuracy", np.eye(8)[LABELS], (CHOSEN == LABELS).mean()),
    ("Top-3", LABELS, (np.argsort(TUNED)[:, -3:] == LABELS[:, None]).any(1).mean()),
    ("f1", LABELS, overlap(CHOSEN, LABELS, dice)),
    ("miou", LABELS, overlap(CHOSEN, LABELS, np.divide)),
    ("miou", None, overlap(CHOSEN, FP32.argmax(1), np.divide)),
    (
        "auc",
        LABELS,
        np.mean([area(special.softmax(TUNED, 1)[:, c], c == LABELS) for c in range(8)]),
    ),
    ("auc", TARGETS > 0, np.mean([area(TUNED[:, c], TARGETS[:, c] > 0) for c in range(8)])),
    ("mae", TARGETS, np.abs(TUNED - TARGETS).mean()),
    ("mae", None, np.abs(TUNED - FP32).mean()),
    ("rmse", TARGETS, np.sqrt(np.square(TUNED - TARGETS).mean())),
    ("spearman", TARGETS.round(), stats.spearmanr(TUNED.ravel(), TARGETS.round().ravel())[0]),
    ("spearman", None, stats.spearmanr(TUNED.ravel(), FP32.ravel())[0]),
]


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize(
    ("name", "labels", "expected"), DEFINITIONS, ids=[d[0] for d in DEFINITIONS]
)
def test_a_score_is_its_definition(name, labels, expected, batch_size):
    scoring = Scoring(name, FP32, labels, batch_size=batch_size)
    assert scoring.score(TUNED) == pytest.approx(expected, rel=1e-5)


def test_allclose_is_the_least_tolerance_that_numpy_accepts():
    least = Scoring("allclose", FP32).score(TUNED)
    assert np.allclose(TUNED, FP32, rtol=least * 1.001, atol=least * 1.001)
    assert not np.allclose(TUNED, FP32, rtol=least * 0.999, atol=least * 0.999)


@pytest.mark.parametrize(
    ("as_output", "producer"),
    [
        (lambda margin: np.stack([0 * margin, margin], 1), None),
        (lambda margin: margin[:, None], None),
        (lambda margin: margin, None),
        (lambda margin: special.expit(margin)[:, None], "Sigmoid"),
        (lambda margin: special.expit(np.stack([-margin, margin], 1)), None),
    ],
)
def test_two_classes_score_alike_in_any_form(as_output, producer):
    labels, margin = (TARGETS[:, 0] > 0).astype(int), TUNED[:, 0]
    hits = ((margin > 0) & (labels == 1)).sum()
    expected = {
        "accuracy": ((margin > 0) == labels).mean(),
        "f1": 2 * hits / ((margin > 0).sum() + labels.sum()),
        "auc": area(margin, labels == 1),
    }
    for name, score in expected.items():
        scoring = Scoring(name, as_output(FP32[:, 0]), labels, producer=producer)
        assert scoring.score(as_output(margin)) == pytest.approx(score), name


def test_a_model_that_outputs_the_class_itself():
    assert Scoring("f1", FP32.argmax(1), LABELS).score(CHOSEN) == pytest.approx(
        overlap(CHOSEN, LABELS, dice)
    )
    names = np.array(list("abcdefgh"))
    scoring = Scoring("accuracy", names[FP32.argmax(1)], names[LABELS])
    assert scoring.score(names[CHOSEN]) == pytest.approx((CHOSEN == LABELS).mean())


def test_mean_iou_reads_channels_first_and_skips_void_pixels():
    fp32, tuned = normal(0, 6, 3, 5, 5), normal(1, 6, 3, 5, 5)
    labels = fp32.argmax(1)
    labels[:, 0] = 255
    expected = overlap(tuned.argmax(1)[:, 1:], labels[:, 1:], np.divide)
    assert Scoring("miou", fp32, labels, batch_size=4).score(tuned) == pytest.approx(expected)


class TestTokens:
    IDS = np.random.default_rng(0).integers(0, 9, (6, 5))
    FP32, TUNED = normal(0, 6, 5, 9), normal(1, 6, 5, 9)
    REAL = np.arange(5) < np.array([5, 2, 3, 5, 4, 1])[:, None]

    @pytest.mark.parametrize("real", [None, REAL])
    @pytest.mark.parametrize("batch_size", [1, 4])
    def test_perplexity_predicts_each_real_token_from_those_before(self, real, batch_size):
        logs = special.log_softmax(self.TUNED[:, :-1], -1)
        losses = -np.take_along_axis(logs, self.IDS[:, 1:, None], -1)[..., 0]
        expected = np.exp(losses[... if real is None else real[:, 1:]].mean())
        scoring = Scoring("perplexity", self.FP32, ids=self.IDS, real=real, batch_size=batch_size)
        assert scoring.score(self.TUNED) == pytest.approx(expected, rel=1e-5)

    @pytest.mark.parametrize(
        "name", ["cosine", "relative_l2", "allclose", "kl", "agreement", "mae", "miou"]
    )
    def test_added_padding_is_not_scored_but_arrays_are_scored_whole(self, name):
        tuned = np.where(self.REAL[..., None], self.FP32, self.TUNED)
        padded, whole = Scoring(name, self.FP32, real=self.REAL), Scoring(name, self.FP32)
        assert padded.score(tuned) == padded.score(self.FP32)
        assert not padded.drifts(tuned).any()
        assert whole.score(tuned) != whole.score(self.FP32)


@pytest.mark.parametrize(
    ("name", "labels", "message"),
    [
        ("accuracy", LABELS + 1, "a label is 8 but the output has 8 classes"),
        ("accuracy", LABELS + 0.5, "no class index"),
        ("f1", TARGETS, "not one-hot"),
        ("rmse", LABELS, r"the output is \[7, 8\] but its labels are \[7\]"),
        ("auc", TARGETS, "labels of 0 or 1"),
    ],
)
def test_labels_that_do_not_suit_the_metric(name, labels, message):
    with pytest.raises(DataError, match=message):
        Scoring(name, FP32, labels).score(FP32)
