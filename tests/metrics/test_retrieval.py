import numpy as np
import pytest
from scipy import stats

from narrowcast.errors import InputError
from narrowcast.metrics import get_metric
from narrowcast.metrics.bounds import estimate
from narrowcast.metrics.choice import LabelForm
from narrowcast.metrics.requirements import Requirement
from narrowcast.metrics.resolve import resolve_requirements
from narrowcast.spec import Spec
from narrowcast.validate.verdicts import judge, samples_within
from tests.data.helpers import signature, tokens, value
from tests.metrics.helpers import Scoring, normal

# Query 7 ranks its labels 0, 2, 1, and query 3 ranks them 0, 0, 0, 1. Their rows are interleaved.
QUERIES = np.array([7, 3, 7, 3, 3, 7, 3])
SCORES = np.float32([[0.5], [4], [0.9], [3], [2], [-1], [1]])
LABELS = np.array([2, 0, 0, 0, 0, 1, 1])
NDCG_OF_7 = (2 / np.log2(3) + 1 / 2) / (2 + 1 / np.log2(3))


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    ("name", "by_query"),
    [
        ("ndcg", [NDCG_OF_7, 1 / np.log2(5)]),
        ("nDCG@3", [NDCG_OF_7, 0]),
        ("mrr", [1 / 2, 1 / 4]),
        ("mrr@2", [1 / 2, 0]),
        ("recall@2", [1 / 2, 0]),
        ("recall@4", [1, 1]),
    ],
)
def test_each_query_is_ranked_by_itself(name, by_query, batch_size):
    scoring = Scoring(name, SCORES, LABELS, groups=QUERIES, batch_size=batch_size)
    assert scoring.score(SCORES) == pytest.approx(np.mean(by_query))


@pytest.mark.parametrize(
    "scores", [SCORES[:, 0], np.hstack([9 * SCORES, 10 * SCORES]) * [-1, -0.5]]
)
def test_a_score_may_be_a_vector_or_the_second_of_two_classes(scores):
    assert Scoring("mrr", scores, LABELS, groups=QUERIES).score(scores) == pytest.approx(3 / 8)


def test_a_long_row_of_scores_is_a_query():
    scores, places = normal(0, 12, 500), np.arange(12) * 3
    relevant = np.argsort(-scores)[np.arange(12), places]
    expected = np.mean((places < 20) / (places + 1))
    for labels in (relevant, np.eye(500)[relevant]):
        assert Scoring("mrr@20", scores, labels).score(scores) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mrr", 1 / 3),
        ("recall@2", 1 / 2),
        ("ndcg@3", (1 / 2 + 1 / 3 / np.log2(3) + 1 / 2) / (1 + 1 / 2 / np.log2(3) + 1 / 6)),
    ],
)
def test_without_labels_fp32s_ranking_is_the_truth(name, expected):
    fp32 = np.float32([[4, 3, 2, 1], [1, 1, 1, 0]])
    scoring = Scoring(name, fp32)
    assert scoring.score(fp32) == scoring.score(5 * fp32 - 1) == 1
    assert scoring.score(np.float32([[2, 4, 3, 1], fp32[1]])) == pytest.approx((expected + 1) / 2)


def test_equal_scores_earn_nothing():
    labels = np.array([[1, 0, 0], [0, 0, 1]])
    assert Scoring("mrr", normal(0, 2, 3), labels).score(np.zeros((2, 3))) == pytest.approx(1 / 3)


@pytest.mark.parametrize("name", ["ndcg", "mrr", "recall@3"])
@pytest.mark.parametrize(("is_labelled", "noise"), [(False, 0.1), (True, 0.5)])
def test_the_stand_in_follows_the_loss(name, is_labelled, noise):
    fp32, groups = normal(0, 12_000, 1), np.arange(12_000) // 12
    labels = (fp32[:, 0] + 0.6 * normal(1, 12_000) > 1.2).astype(int) if is_labelled else None
    scoring = Scoring(name, fp32, labels, groups=groups, batch_size=4000)
    tuned = fp32 + noise * normal(2, 12_000, 1)
    assert not scoring.stand_in(fp32).any()
    loss = scoring.score(fp32) - scoring.score(tuned)
    assert scoring.stand_in(tuned).mean() == pytest.approx(loss, rel=0.35)


def test_bounds_are_over_groups():
    """A whole group is right or wrong, so its rows are far less evidence than their number."""
    requirement = Requirement(get_metric("agreement"), 0.01, absolute=False)
    rng, groups = np.random.default_rng(0), np.arange(1000) // 25

    def measure(loss, ids):
        hits = (rng.random(40) >= loss)[groups]
        return estimate(requirement, np.stack([hits, np.ones(1000)], 1), np.ones((1000, 2)), ids)

    def confirmations(ids):
        return sum(judge(measure(0.011, ids), 0.01, 0.95, None) == "confirmed" for _ in range(40))

    assert confirmations(groups) == 0
    assert stats.binomtest(confirmations(None), 40, 0.05).pvalue < 1e-6
    assert samples_within(measure(0, groups), 0.01, 0.95, 0.0) >= 299 * 25


def resolve(shape, group_column, *, name="logits", **options):
    model = signature(*tokens("input_ids"), outputs=[value(name, shape)])
    return resolve_requirements(
        Spec(**options), model, labels=LabelForm(), group_column=group_column
    )


def test_queries_choose_ndcg_and_other_groups_do_not():
    assert resolve(["batch", 1], "query_id")[0][0].metric.name == "ndcg"
    assert resolve(["batch", 1], "patient")[0][0].metric.name == "spearman"


@pytest.mark.parametrize(
    ("shape", "group_column", "options", "message"),
    [
        (["batch", 1], None, {}, "name that column or array with --group-column"),
        (["batch", 3], None, {"output": "logits[:, 2]"}, "with --group-column"),
        (["batch", 3], "qid", {}, "3 values for each row"),
        (["batch", 8, 3], None, {}, "one score for each candidate"),
        (["batch", 384], None, {"name": "sentence_embedding"}, "looks like an embedding"),
    ],
)
def test_what_cannot_be_ranked_is_refused(shape, group_column, options, message):
    with pytest.raises(InputError, match=message):
        resolve(shape, group_column, metric="ndcg", **options)
