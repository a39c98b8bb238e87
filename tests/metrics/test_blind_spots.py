"""What a metric cannot see of an output gets a guard."""

import numpy as np
import pytest
from scipy import special

from narrowcast.metrics.bounds import estimate
from narrowcast.metrics.guards import find_guards, reader_for
from tests.metrics.helpers import Scoring, normal, requirement_for


def guards(values, name="relative_l2", labels=None, *, also=(), **options):
    """Each guard as a `Scoring`, by what it reads."""
    scoring, found = Scoring(name, values, labels, **options), {}
    others = [requirement_for("relative_l2", scoring.fp32, output=each) for each in also]
    asked, scoring.requirement = scoring.requirement, reader_for(scoring.requirement)
    examples = {options.get("output", "y"): list(scoring.pairs(values))}
    for guard in find_guards(asked, examples, others, ()):
        own = Scoring(name, values, labels, **options)
        own.requirement, own.metric = guard, guard.metric
        found[guard.part.name("y") if guard.part else guard.metric.name] = own
    return found


def scaled(shape, index, factor):
    values = normal(0, *shape)
    values[index] *= factor
    return values


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize(
    ("values", "producer", "slices"),
    [
        (scaled((20, 6), np.s_[:, :4], 20), None, ["y[..., 4:]"]),
        (scaled((20, 84, 9), np.s_[:, :4], 300), None, ["y[..., 4:, :]"]),
        (scaled((20, 56, 9), np.s_[:, 4::3], 0.002), None, ["y[..., 4::3, :]"]),
        (scaled((20, 17, 3, 9), np.s_[:, :, 1], 0.002), None, ["y[..., 1:2, :]"]),
        (scaled((20, 9, 39), np.s_[..., 4], 0.002), "Concat", ["y[..., 4:5]"]),
        (
            scaled((20, 6), np.s_[:], [1e4, 1e4, 1, 1, 1e-4, 1e-4]),
            None,
            ["y[..., 2:4]", "y[..., 4:]"],
        ),
    ],
)
def test_a_small_part_is_held_on_its_own_scale(values, producer, slices, batch_size):
    options = {"producer": producer, "batch_size": batch_size}
    found = guards(values, **options)
    assert list(found) == [f"{each} (variation)" for each in slices]
    for guard in found.values():
        assert guard.score(values * (1 + 0.1 * normal(1, *values.shape))) == pytest.approx(0.1, 0.4)
    assert guards(values, also=slices, **options) == {}
    assert guards(values, also=["y[:]"], **options).keys() == found.keys()


def test_scales_without_a_gap_between_them_are_held_too():
    scales = np.logspace(0, -4, 40)
    values = scaled((50, 40), np.s_[:], scales)
    tuned = values + np.float32(1e-4) * normal(1, 50, 40)
    assert max(guard.score(tuned) for guard in guards(values).values()) > 0.2


@pytest.mark.parametrize(
    "offset", [100, 100 * normal(2, 24), 100 * normal(2, 60, 1)], ids=["one", "channel", "sample"]
)
def test_an_offset_hides_no_error(offset):
    values = normal(0, 60, 24) + offset
    (guard,) = guards(values).values()
    assert guard.score(values + 0.1 * normal(1, 60, 24)) == pytest.approx(0.1, rel=0.1)


def test_a_cosine_holds_the_variation_as_loosely_as_the_whole():
    (guard,) = guards(normal(0, 60, 24) + 10, "cosine").values()
    assert guard.requirement.tolerance == 0.14  # noise of that size costs a cosine 0.01


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(scaled((20, 384), np.s_[:, [127, 383]], 1e-30), id="dead channels"),
        pytest.param(scaled((20, 32, 64), np.s_[:, 20:], 0), id="padding"),
        pytest.param(5 * normal(0, 20, 10) - 3, id="logits"),
        pytest.param(np.ones((20, 10), np.float32), id="a constant"),
        pytest.param(
            special.softmax(3 * normal(0, 20, 6) - [0, 0, 0, 19, 19, 19], 1), id="rare classes"
        ),
    ],
)
def test_ordinary_outputs_need_no_guard(values):
    assert guards(values, "cosine") == guards(values) == {}


def test_key_points_are_guarded_and_not_taken_for_class_scores():
    head = np.random.default_rng(0).random((8, 11, 40), np.float32)
    head[:, :4] *= 600
    assert guards(head, "map") == {}
    head[:, [5, 6, 8, 9]] *= 600
    assert list(guards(head, "map")) == [
        "y[..., 5:7 8:10, :] (variation)",
        "y[..., 7::3, :] (variation)",
    ]
    assert not any(pair.fp32[..., 5].any() for pair in Scoring("map", head).pairs(head))


def test_the_order_of_a_single_score_is_guarded():
    logits = normal(0, 20, 3)
    assert list(guards(logits[:, :1], "agreement")) == ["spearman"]
    assert list(guards(logits, "agreement", output="y[:, 2]")) == ["spearman"]
    chances, options = special.expit(logits[:, :1]), {"producer": "Sigmoid"}
    assert guards(chances, "agreement", **options) == guards(logits, "agreement") == {}
    assert list(guards(chances, "agreement", groups=np.arange(20) // 4, **options)) == ["spearman"]


@pytest.mark.parametrize("name", ["accuracy", "agreement"])
def test_the_probability_of_a_rare_event_is_guarded(name):
    chances, labels = special.expit(normal(0, 200, 1) - 5), np.zeros(200, int)
    found = guards(chances, name, labels if name == "accuracy" else None, producer="Sigmoid")
    assert found["relative_l2"].score(1.1 * chances) == pytest.approx(0.1, 0.01)


def test_heads_that_are_joined_are_not_one_choice():
    values = special.expit(normal(0, 40, 24))
    values[:, :4] = 300 + 40 * normal(1, 40, 4)
    found = guards(values, "agreement", producer="Concat")
    assert {"relative_l2", "y[..., 4:] (variation)"} <= found.keys()
    two_classes = special.softmax(normal(0, 40, 2), axis=1)
    assert guards(two_classes, "agreement", producer="Concat") == {}


def test_a_tagger_without_labels_keeps_its_entities():
    classes = np.zeros((50, 40), int)
    classes[:25, 0] = 1
    chances = np.eye(3, dtype=np.float32)[classes]
    found = guards(chances, producer="Softmax")
    assert found["rare_iou"].score(chances[:, ::-1]) == 0


def test_a_single_logit_near_one_is_no_probability():
    fp32 = np.ones((1, 1), np.float32)
    assert Scoring("agreement", fp32).drifts(fp32 - 1.5) == pytest.approx(1.5**2 / 4)


@pytest.mark.parametrize("name", ["accuracy", "agreement"])
def test_rare_classes_count_by_themselves(name):
    classes = np.zeros((50, 40), int)
    classes[:25, 0], classes[:25, 1] = 1, 2
    logits = np.eye(3, dtype=np.float32)[classes]
    guard = guards(logits, name, classes if name == "accuracy" else None)["rare_iou"]
    tuned = logits.copy()
    tuned[:5, 0] = 2, 0, 0
    assert guard.score(tuned) == pytest.approx(45 / 50)
    # Only the 25 texts with an entity can show that none is lost.
    lossless = estimate(guard.requirement, guard.terms(logits), guard.terms(logits))
    assert lossless.upper(0.95) == pytest.approx(1 - 0.05 ** (1 / 25))


def test_a_models_stray_mistakes_are_no_rare_class():
    labels = np.arange(200) % 4
    logits = np.eye(10, dtype=np.float32)[np.where(np.arange(200) < 4, 6 + labels, labels)]
    assert guards(logits, "accuracy", labels) == guards(logits, "agreement") == {}


@pytest.mark.parametrize(
    "squash", [special.expit, lambda logits: logits], ids=["chances", "logits"]
)
def test_tags_are_scored_one_by_one(squash):
    fp32, tuned = (squash(np.float32([[3, 3, -3], [last, -3, 3]] * 4)) for last in (-3, 3))
    labels = np.array([[1, 1, 0], [0, 1, 1]] * 4)
    assert Scoring("tag_f1", fp32, labels).score(tuned) == pytest.approx(2 * 3 / (4 + 4))
    assert Scoring("tag_iou", fp32).score(tuned) == pytest.approx(3 / 4)
    assert guards(fp32, "tag_iou") == {}
    assert list(guards(squash(-np.abs(normal(0, 8, 3))), "tag_iou")) == ["agreement"]
