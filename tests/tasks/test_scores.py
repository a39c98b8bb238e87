"""The metrics of the tasks, against counts that are made by hand."""

from dataclasses import replace

import numpy as np
import pytest

from narrowcast.data.batch import Batch
from narrowcast.metrics import get_metric
from narrowcast.metrics.base import Pair
from tests.metrics.helpers import Scoring, normal


def entity_f1(classes, truth, found, **batch):
    fp32, tuned = (
        np.eye(max(len(classes), 3), dtype="f")[[row, row]] * 9 - 1 for row in (truth, found)
    )
    metric = get_metric("entity_f1").with_classes(classes).against_fp32()
    return metric.score(metric.terms(Pair(tuned, fp32, Batch({}, (0, 1), **batch))))


@pytest.mark.parametrize(
    ("classes", "truth", "found", "score"),
    [
        ("O B-A I-A B-B", [1, 2, 0, 3], [1, 2, 0, 3], 1),
        ("O B-A I-A B-B", [1, 2, 0, 3], [1, 0, 0, 3], 1 / 2),  # one ends too early
        ("O B-A I-A B-B", [1, 2, 0, 3], [1, 1, 0, 3], 2 / 5),  # one is cut in two
        ("O B-A I-A B-B", [1, 2, 0, 3], [2, 2, 0, 3], 1),  # I after O starts one too
        ("B-A O E-A S-A", [0, 2, 3, 1], [0, 2, 2, 1], 1),
        ("B-A O E-A S-A", [3, 3, 1, 1], [0, 2, 1, 1], 0),
        ("", [1, 1, 0, 2], [1, 1, 2, 2], 1 / 2),
    ],
)
def test_an_entity_counts_only_whole(classes, truth, found, score):
    assert entity_f1(classes.split(), truth, found) == pytest.approx(score)


def test_special_tokens_hold_no_entities():
    inner = np.array([[False, True, True, False]] * 2)
    assert entity_f1(["O", "A"], [0, 1, 0, 0], [1, 1, 0, 1], text_tokens=inner) == 1


def best_span(starts, ends, first):
    spans = [(a, b) for a in range(first, len(starts)) for b in range(a, min(a + 15, len(starts)))]
    return max([(0, 0), *spans], key=lambda span: starts[span[0]] + ends[span[1]])


@pytest.mark.parametrize("is_labelled", [False, True])
def test_an_answer_is_the_best_span_of_the_context(is_labelled):
    fp32 = {name: normal(seed, 70, 40) for seed, name in enumerate(["start_logits", "end_logits"])}
    tuned = {name: value + 0.3 * normal(len(name), 70, 40) for name, value in fp32.items()}
    truth, found = (
        [best_span(*row, 10) for row in zip(*each.values(), strict=True)] for each in (fp32, tuned)
    )
    scoring = Scoring("answer_match", fp32, np.array(truth) if is_labelled else None)
    context = np.tile(np.arange(40) >= 10, (7, 1))
    scoring.batches = [replace(batch, text_tokens=context) for batch in scoring.batches]
    share = np.mean([a == b for a, b in zip(truth, found, strict=True)])
    assert scoring.score(fp32) == 1 and scoring.score(tuned) == pytest.approx(share) and share < 0.8
    assert scoring.stand_in(tuned).mean() > 0.05


def test_neighbours_are_found_among_all_samples():
    fp32 = normal(0, 70, 16)
    tuned, scoring = fp32 + 0.2 * normal(1, 70, 16), Scoring("neighbours", fp32)
    units = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (fp32, tuned))
    nearest = [np.argsort(-each @ each.T)[:, 1:11] for each in units]
    share = np.mean([len({*a} & {*b}) / 10 for a, b in zip(*nearest, strict=True)])
    assert scoring.metric.score(scoring.metric.together(scoring.terms(tuned))) == pytest.approx(
        share
    )
    assert 0.5 < share < 0.95
