import numpy as np
import pytest

from narrowcast.data.batch import Batch
from narrowcast.errors import DataError, SpecError
from narrowcast.metrics.base import MismatchError
from tests.metrics.helpers import Scoring, normal, requirement_for

IMAGES, OBJECTS, CLASSES = 40, 4, 3
_RANDOM = np.random.default_rng(0)
_ORIGINS = 100.0 * np.arange(OBJECTS)[:, None] + _RANDOM.uniform(0, 20, (IMAGES, OBJECTS, 2))
BOXES = np.concatenate([_ORIGINS, _ORIGINS + 50], -1)
SCORES = _RANDOM.uniform(0.5, 0.95, (IMAGES, OBJECTS))
KINDS = _RANDOM.integers(0, CLASSES, (IMAGES, OBJECTS))
TRUTH = np.concatenate([BOXES, KINDS[..., None]], -1)
BY_CLASS = np.eye(CLASSES)[KINDS] * SCORES[..., None]


def rows_of_six(boxes, scores=SCORES):
    return np.concatenate([boxes, scores[..., None], KINDS[..., None]], -1)


def centred(boxes):
    return np.concatenate(
        [(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1
    )


def anchors(boxes, *columns):
    """Each object thrice, a little fainter each time, and many empty anchors."""
    copies = [
        np.concatenate([centred(boxes), *(c * fade for c in columns)], -1) for fade in (1, 0.9, 0.8)
    ]
    return np.concatenate([*copies, np.zeros((IMAGES, 20, copies[0].shape[-1]))], 1)


def detr(boxes):
    chances = np.concatenate([BY_CLASS + 1e-6, 1 - SCORES[..., None]], -1)
    nothing = np.broadcast_to([-5.0, -5, -5, 5], (IMAGES, 8, 4))
    return {
        "logits": np.concatenate([np.log(chances), nothing], 1),
        "pred_boxes": np.concatenate([centred(boxes), np.ones((IMAGES, 8, 4))], 1),
    }


LAYOUTS = {
    "rows of six": rows_of_six,
    "three outputs": lambda boxes: {"boxes": boxes, "labels": KINDS, "scores": SCORES},
    "scores by class": lambda boxes: {"scores": BY_CLASS, "boxes": boxes},
    "dets and labels": lambda boxes: {"dets": rows_of_six(boxes)[..., :5], "labels": KINDS},
    "yolov5": lambda boxes: anchors(boxes, np.ones((IMAGES, OBJECTS, 1)), BY_CLASS),
    "yolov8": lambda boxes: anchors(boxes, BY_CLASS).swapaxes(1, 2),
    "detr": detr,
}


@pytest.mark.parametrize("labels", [TRUTH, None], ids=["labels", "fp32"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_is_read(layout, labels):
    shifted = BOXES + np.array([10, 0, 10, 0])  # an IoU of 2/3, which meets 4 thresholds of 10
    scoring = Scoring("map", layout(BOXES), labels, batch_size=13)
    assert scoring.score(layout(BOXES)) == 1
    assert scoring.score(layout(shifted)) == pytest.approx(0.4)
    assert Scoring("map50", layout(BOXES), labels).score(layout(shifted)) == 1


def test_average_precision_by_hand():
    truth = np.array([[[0, 0, 10, 10, 0], [20, 20, 30, 30, 0], [0, 0, 0, 0, -1]]])
    hit, duplicate, other = [0, 0, 10, 10, 0.9, 0], [0, 0, 10, 10, 0.8, 0], [20, 20, 30, 30, 0.7, 0]
    found = np.array([[other, hit, duplicate]])
    # Precision is 1 at the 51 recalls up to a half, and 2/3 at the other 50.
    assert Scoring("map50", found, truth).score(found) == pytest.approx((51 + 50 * 2 / 3) / 101)


def test_the_order_and_number_of_boxes_may_differ_from_fp32s():
    def outputs(order):
        return {"boxes": BOXES[0, order], "scores": SCORES[0, order], "labels": KINDS[0, order] * 0}

    fp32 = outputs([0, 1, 2, 3])
    requirement = requirement_for("map", fp32)

    def pair(tuned):
        (found,) = requirement.pairs(tuned, fp32, Batch({}, (0,))).values()
        return found

    def score(order):
        return requirement.metric.score(requirement.metric.terms(pair(outputs(order))))

    assert [score([3, 1, 0, 2]), score([3, 1]), score([])] == pytest.approx([1, 51 / 101, 0])
    assert requirement.metric.drift(pair(outputs([3, 1, 0, 2]))) == 0
    with pytest.raises(MismatchError, match='output "scores" has a NaN'):
        pair(fp32 | {"scores": SCORES[0] * np.nan})


def test_drift_is_quadratic_and_adds_up():
    scoring = Scoring("map", rows_of_six(BOXES))
    moves, changes = 0.2 * normal(1, *BOXES.shape), 0.005 * normal(2, *SCORES.shape)

    def drift(move, change):
        return scoring.drifts(rows_of_six(BOXES + move, SCORES + change)).mean()

    assert drift(2 * moves, 2 * changes) == pytest.approx(4 * drift(moves, changes))
    assert drift(moves, changes) == pytest.approx(drift(moves, 0) + drift(0, changes))
    assert min(drift(moves, 0), drift(0, changes)) > 0


def test_the_stand_in_follows_the_loss():
    scoring, tuned = (
        Scoring("map", rows_of_six(BOXES)),
        rows_of_six(BOXES + normal(1, *BOXES.shape)),
    )
    assert not scoring.stand_in(rows_of_six(BOXES)).any()
    assert scoring.stand_in(tuned).mean() == pytest.approx(1 - scoring.score(tuned), rel=0.25)


def test_other_outputs_and_other_labels_are_refused():
    with pytest.raises(SpecError, match='metric "map" cannot read output "y"'):
        Scoring("map", normal(0, 4, 10))
    with pytest.raises(DataError, match=r"detection needs \[boxes, 5\]"):
        Scoring("map", rows_of_six(BOXES), KINDS).score(rows_of_six(BOXES))
