import re

import numpy as np
import pytest
from scipy import special

from narrowcast.metrics.warnings import blind_spots
from tests.metrics.helpers import Scoring, normal, requirement_for


def warnings(values, name="relative_l2", *, also=(), **options):
    scoring = Scoring(name, values, **options)
    others = [requirement_for("relative_l2", scoring.fp32, output=each) for each in also]
    output, pairs = options.get("output", "y"), list(scoring.pairs(values))
    return blind_spots(scoring.requirement, output, pairs, [scoring.requirement, *others])


def scaled(shape, index, factor):
    values = normal(0, *shape)
    values[index] *= factor
    return values


def remedies(found):
    return re.findall(r'"(y\[.*?\])"', " ".join(found))


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize(
    ("values", "producer", "slices"),
    [
        (scaled((20, 6), np.s_[:, :4], 600), None, ["y[..., 4:]"]),
        (scaled((20, 84, 9), np.s_[:, :4], 300), None, ["y[:, 4:]"]),
        (scaled((20, 56, 9), np.s_[:, 4::3], 0.002), None, ["y[:, 4::3]"]),
        (scaled((20, 17, 3, 9), np.s_[:, :, 1], 0.002), None, ["y[:, :, 1:2]"]),
        (scaled((20, 9, 39), np.s_[..., 4], 0.002), "Concat", ["y[..., 4:5]"]),
        (
            scaled((20, 6), np.s_[:], [1e4, 1e4, 1, 1, 1e-4, 1e-4]),
            None,
            ["y[..., 2:4]", "y[..., 4:]"],
        ),
        (scaled((20, 8), np.s_[:, [0, 1, 5]], 0.002), None, ["y[..., :2]", "y[..., 5:6]"]),
    ],
)
def test_small_parts_are_named_until_a_requirement_reads_them(values, producer, slices, batch_size):
    options = {"producer": producer, "batch_size": batch_size}
    assert remedies(warnings(values, **options)) == slices
    assert warnings(values, also=slices, **options) == []
    assert warnings(values, also=["y[:]"], **options) != []
    assert warnings(values, output=slices[0], **options) == []


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(scaled((20, 384), np.s_[:, [0, 127, 383]], 200), id="outlier channels"),
        pytest.param(scaled((20, 384), np.s_[:, [127, 383]], 1e-30), id="dead channels"),
        pytest.param(scaled((20, 32, 64), np.s_[:, 0], 100), id="a massive first token"),
        pytest.param(scaled((20, 32, 64), np.s_[:, 20:], 0), id="padding"),
        pytest.param(scaled((20, 200), np.s_[:], np.logspace(0, -4, 200)), id="a spectrum"),
        pytest.param(5 * normal(0, 20, 10) - 3, id="logits"),
        pytest.param(special.softmax(normal(0, 20, 6) - [0, 0, 0, 9, 9, 9], 1), id="rare classes"),
    ],
)
def test_ordinary_outputs_raise_no_warning(values):
    assert warnings(values, "cosine") == []


def test_key_points_are_not_taken_for_class_scores():
    head = np.random.default_rng(0).random((2, 11, 40), np.float32)
    head[:, :4] *= 600
    assert warnings(head, "map") == []
    head[:, [5, 6, 8, 9]] *= 600
    assert "look like pixels" in warnings(head, "map")[0]


def test_agreement_on_a_single_score_says_what_it_sees():
    logits = normal(0, 20, 3)
    assert "scores only its sign" in warnings(logits[:, :1], "agreement")[0]
    assert "scores only its sign" in warnings(logits, "agreement", output="y[:, 2]")[0]
    chances = special.expit(logits[:, :1])
    assert warnings(chances, "agreement", producer="Sigmoid") == []
    (ranked,) = warnings(chances, "agreement", producer="Sigmoid", groups=np.arange(20) // 4)
    assert "which side of 0.5" in ranked
    assert warnings(logits, "agreement") == []


def test_a_single_logit_near_one_is_no_probability():
    fp32 = np.ones((1, 1), np.float32)
    assert Scoring("agreement", fp32).drifts(fp32 - 1.5) == pytest.approx(1.5**2 / 4)
