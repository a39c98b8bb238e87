"""Whole jobs, for what a metric needs from the data, the search and the report together."""

import re

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.graph.inspect import inspect_model
from narrowcast.inputs.admission import check_job
from narrowcast.spec import Spec
from tests.data.helpers import write
from tests.engine import checks
from tests.engine.nets import WIDTH, Net, build_case
from tests.metrics.helpers import normal

CANDIDATES = 8


@pytest.fixture
def reranker(tmp_path):
    net = Net(np.random.default_rng(0))
    net.output(net.dense(net.hidden(net.hidden(net.rows())), n_out=1, out="logits"), ["batch", 1])
    onnx.save(net.model(), path := tmp_path / "model.onnx")
    return path


def test_a_reranker_holds_on_unseen_queries(reranker):
    data = {"x": normal(0, 200 * CANDIDATES, WIDTH), "query_id": np.arange(1600) // CANDIDATES}
    options = {"metric": "recall@3", "tolerance": 0.03, "objective": "size", "batch_size": 32}
    report, tuned = checks.tune(reranker, data, **options)
    assert (report.metrics[0].samples, report.metrics[0].groups) == (125 * CANDIDATES, 125)
    assert report.size.ratio < 0.4

    def top_three(path):
        (scores,) = checks.session(path).run(None, {"x": normal(1, 1000 * CANDIDATES, WIDTH)})
        return np.argsort(-scores.reshape(-1, CANDIDATES))[:, :3]

    assert (top_three(reranker)[..., None] == top_three(tuned)[:, None]).any(-1).mean() >= 0.97


@pytest.mark.parametrize(
    ("metric", "message"),
    [("recall", "every order .* a cutoff below 10"), ("ndcg", "no better than chance")],
)
def test_labels_that_say_nothing_of_the_order_are_refused(reranker, metric, message):
    rows = np.arange(100 * CANDIDATES)
    data = {"x": normal(0, len(rows), WIDTH), "qid": rows // CANDIDATES, "label": rows % 4 == 0}
    with pytest.raises(narrowcast.DataError, match=message):
        narrowcast.tune(reranker, data, metric=metric)


def pose_head(net):
    hidden = net.hidden(net.rows())
    places = net.op("Mul", net.dense(hidden, n_out=34), net.const(300))
    seen = net.op("Sigmoid", net.dense(hidden, n_out=17))
    shape = net.ints([0, 17, -1])
    points = net.op("Concat", *(net.op("Reshape", each, shape) for each in (places, seen)), axis=2)
    net.output(net.op("Reshape", points, net.ints([0, 51]), out="y"), ["batch", 51])


def test_a_part_that_the_metric_does_not_see_holds_too(tmp_path):
    model, data = build_case(pose_head, tmp_path)
    report, tuned = checks.tune(model, data, objective="size")
    assert [each.output for each in report.metrics if each.is_guard] == ["y[..., 2::3] (variation)"]
    feed = {"x": normal(1, 500, WIDTH)}
    before, after = (checks.session(path).run(None, feed)[0][:, 2::3] for path in (model, tuned))
    assert 0 < np.linalg.norm(after - before) < 0.025 * np.linalg.norm(before - before.mean(0))


def root_of_a_difference(net):
    """The two products are equal, so rounding one makes some differences negative."""
    x, weight = net.rows(), net.normal(WIDTH, WIDTH)
    difference = net.op(
        "Sub", net.op("MatMul", x, net.const(weight)), net.op("Gemm", x, net.const(weight))
    )
    net.output(net.op("Sqrt", net.op("Add", difference, net.const(0.01)), out="y"))


def test_a_failed_trial_says_which_output_broke_and_how(tmp_path):
    rules = [
        {"op_type": "MatMul", "precisions": ["int4"]},
        {"op_type": "Gemm", "precisions": ["fp32"]},
    ]
    report, _ = checks.tune(*build_case(root_of_a_difference, tmp_path), rules=rules, max_trials=1)
    fault = (
        r'output "y" has a NaN where fp32 has 0\.\d+ \(\d+ of \d+ values\), in the .* sample \d+'
    )
    assert re.fullmatch(fault, report.trials[0].note)


class TestInstalledMetrics:
    DATA = {"x": normal(0, 40, WIDTH)}  # noqa: RUF012

    @pytest.fixture(autouse=True)
    def _package(self, tmp_path, monkeypatch):
        module = (
            "def gap(output, fp32_output):\n"
            "    return abs(output - fp32_output).max()\n"
            "gap.higher_is_better, gap.absolute = False, True\n"
        )
        entries = "[narrowcast.metrics]\nacme.gap = acme_metrics:gap\nbroken = acme_metrics:gone\n"
        files = {
            "acme_metrics.py": module,
            "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
            "acme-1.dist-info/entry_points.txt": entries,
        }
        monkeypatch.syspath_prepend(write(tmp_path / "site", files))

    def test_it_judges_a_job(self, reranker):
        options = {"metric": "acme.gap", "tolerance": 0.1, "objective": "size"}
        (result,) = checks.tune(reranker, self.DATA, **options)[0].metrics
        assert (result.name, result.absolute, result.fp32) == ("acme.gap", True, 0)
        assert 0 < result.loss == pytest.approx(result.tuned)

    def test_a_server_admits_what_only_a_worker_can_know(self, reranker):
        admitted = check_job(inspect_model(reranker), None, Spec(metric="acme.gaps"))
        assert "the worker will check it" in admitted.notes[-1]
        with pytest.raises(narrowcast.SpecError, match=r'not installed on .* mean "acme.gap"'):
            narrowcast.tune(reranker, self.DATA, metric="acme.gaps")

    @pytest.mark.parametrize(
        ("name", "message"),
        [("broken", "acme_metrics:gone does not load"), ("gap", "there is no metric .* acme.gap")],
    )
    def test_other_faults_are_refused_at_submission(self, reranker, name, message):
        with pytest.raises(narrowcast.SpecError, match=message):
            check_job(inspect_model(reranker), None, Spec(metric=name))
