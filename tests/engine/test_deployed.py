"""With default settings, a verdict holds as the model is really used."""

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.data.inspect import inspect_dataset
from narrowcast.graph.inspect import inspect_model
from narrowcast.inputs.admission import check_job
from narrowcast.spec import Spec
from tests.engine import checks
from tests.engine.nets import F32, WIDTH, Net, build_case
from tests.metrics.helpers import normal

pytestmark = pytest.mark.slow

INT8 = {"objective": "coverage", "precisions": "int8"}


@pytest.fixture
def tune(tmp_path):
    """Tune with no metric given, and return the report with a function that runs both models."""

    def run(build, data, **options):
        build(net := Net(np.random.default_rng(0)))
        onnx.save(net.model(), model := tmp_path / "model.onnx")
        result = narrowcast.tune(model, data, **{"objective": "size"} | options)
        sessions = [checks.session(path) for path in (model, *result.save(tmp_path / "t.onnx"))]
        return result.report, lambda x, at=0: [each.run(None, {"x": x})[at] for each in sessions]

    return run


def cosine_loss(before, after):
    norms = np.linalg.norm(before, axis=-1) * np.linalg.norm(after, axis=-1)
    return 1 - np.mean(np.vecdot(before, after) / norms)


def two_heads(n):
    x = n.rows()
    n.output(n.op("Slice", x, *map(n.ints, ([0], [3], [1])), out="logits"), ["batch", 3])
    n.output(n.dense(n.hidden(x), out="depth"))


def test_a_second_output_holds_unless_it_is_waived(tune):
    x, fresh = normal(0, 300, WIDTH), normal(1, 300, WIDTH)
    data, errors = {"x": x, "label": x[:, :3].argmax(1)}, []
    for waived in ([], ["depth"]):
        report, run = tune(two_heads, data, ignore_output=waived)
        before, after = run(fresh, 1)
        errors.append(np.linalg.norm(after - before) / np.linalg.norm(before))
        assert [each.output for each in report.metrics] == ["logits", "depth"][: 2 - len(waived)]
    assert 0 < errors[0] < 0.011 < 0.1 < errors[1]


def test_a_job_says_which_guard_left_it_without_a_gain(tune):
    data = {"x": (x := normal(0, 60, WIDTH)), "label": x[:, :3].argmax(1)}
    report, _ = tune(two_heads, data, precisions="int4")
    assert report.summary.endswith('because of the guards on "depth".')


def encoder(n):
    n.output(n.dense(n.hidden(n.rows()), out="embedding"))


def test_a_sample_does_not_depend_on_its_batch(tune):
    report, run = tune(encoder, {"x": normal(0, 200, WIDTH)}, **INT8)
    assert (report.coverage, report.requires.batch_size) == (1, None)
    batch = normal(1, 8, WIDTH)
    batch[1] *= 1000
    batch[2, 5], batch[3, 7] = np.inf, np.nan
    np.testing.assert_allclose(run(batch)[1][:1], run(batch[:1])[1], atol=1e-6)


def test_samples_of_any_level_get_a_range_each(tune):
    def draw(seed):
        return normal(seed, 200, WIDTH) * np.exp(2 * normal(seed + 1, 200, 1))

    report, run = tune(encoder, {"x": draw(0)}, **INT8)
    assert report.coverage == 1
    assert cosine_loss(*run(draw(2))) < 0.01


@pytest.mark.parametrize(("rows", "batch_size"), [("batch", None), ("batch", 1), (1, None)])
def test_a_range_spans_a_batch_only_of_one_sample(tune, rows, batch_size):
    def lstm(n):
        x = n.op("Unsqueeze", n.input("x", F32, [rows, WIDTH]), n.ints([0]))
        weights = n.weight(1, 256, WIDTH, fan_in=WIDTH), n.weight(1, 256, 64, fan_in=64)
        h = n.op("LSTM", x, *weights, hidden_size=64)
        n.output(n.op("Reshape", h, n.ints([-1, 64]), out="hidden"), [rows, 64])

    report, _ = tune(lstm, {"x": normal(0, 60, WIDTH)}, batch_size=batch_size, **INT8)
    is_single = 1 in (rows, batch_size)
    assert (report.coverage, report.requires.batch_size) == ((1, 1) if is_single else (0, None))
    assert ("batches of 1" in report.summary) == is_single


def test_an_input_of_one_value_does_not_make_a_batch_of_one(tune):
    def lstm(n):
        gain = n.input("gain", F32, [1])
        x = n.op("Unsqueeze", n.op("Mul", n.input("x", F32, [4, WIDTH]), gain), n.ints([0]))
        weights = n.weight(1, 256, WIDTH, fan_in=WIDTH), n.weight(1, 256, 64, fan_in=64)
        h = n.op("LSTM", x, *weights, hidden_size=64)
        n.output(n.op("Reshape", h, n.ints([4, 64]), out="hidden"), [4, 64])

    data = [{"gain": np.ones(1, np.float32), "x": normal(i, 4, WIDTH)} for i in range(30)]
    assert tune(lstm, data, **INT8)[0].coverage == 0


def expert(n, x):
    return n.dense(n.hidden(x))


def is_rare(n, x):
    """About one row in thirty is."""
    return n.op("Greater", n.op("Gather", x, n.ints(0), axis=1), n.const(1.8))


def routed(n):
    rows = n.op("Transpose", n.op("NonZero", is_rare(n, x := n.rows())))
    n.output(
        n.op("ScatterND", expert(n, x), rows, expert(n, n.op("GatherND", x, rows)), out="hidden")
    )


def gated(n):
    gate = n.op("Unsqueeze", is_rare(n, x := n.rows()), n.ints([1]))
    n.output(n.op("Where", gate, expert(n, x), expert(n, x), out="hidden"))


def branched(n):
    x, branches = n.rows(), {name: n.child(name) for name in ("then_branch", "else_branch")}
    for each in branches.values():
        each.output(expert(each, x))
    bodies = {name: each.graph() for name, each in branches.items()}
    n.output(n.op("If", is_rare(n, x), out="hidden", **bodies))


@pytest.mark.parametrize("build", [routed, gated, branched])
def test_a_rare_path_does_not_pay_for_the_average(tune, build):
    report, run = tune(build, {"x": normal(0, 600, WIDTH)}, tolerance=0.004)
    rare = normal(1, 60, WIDTH)
    rare[:, 0] = 2
    before, after = np.concatenate([run(row[None]) for row in rare], axis=1)
    assert cosine_loss(before, after) < 0.005
    assert report.size.ratio < 0.3


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_stacked_experts_are_quantized(dtype, tmp_path):
    def stacked(n):
        x, stack = n.rows(), n.weight(3, WIDTH, WIDTH, fan_in=WIDTH, dtype=dtype)
        stack = n.op("Cast", stack, to=F32) if dtype == np.float16 else stack
        first = n.op("Gather", stack, n.ints(0))
        second = n.op("Squeeze", n.op("Gather", stack, n.ints([1])), n.ints([0]))
        third = n.op("Squeeze", n.op("Slice", stack, n.ints([2]), n.ints([3])), n.ints([0]))
        weights = first, n.op("Transpose", second), third
        n.output(n.op("Sum", *(n.op("MatMul", x, each) for each in weights), out="y"))

    model, data = build_case(stacked, tmp_path)
    _, tuned = checks.tune(model, data, tolerance=0.05, **INT8)
    assert checks.integer_kernels(tuned) == {"MatMul": 3}
    assert checks.distance(model, tuned, data) < 0.05
    assert checks.size(tuned) < 1.2 * 3 * WIDTH**2


def test_packed_weights_need_graph_optimizations(tune):
    data = {"x": normal(0, 200, WIDTH)}
    packed = {"target": "cpu", "recipes": {"MatMul0": "int8-fixed+smooth+packed6"}}
    assert "graph optimizations on" in tune(encoder, data, exact_plan=packed)[0].summary
    assert not tune(encoder, data, **INT8)[0].requires.graph_optimizations


def forecaster(n):
    n.output(n.dense(n.hidden(n.rows()), n_out=24, out="y"), ["batch", 24])


@pytest.mark.parametrize(
    ("to_labels", "metrics"),
    [(lambda y: y, ["rmse"]), (lambda y: (y > 0).astype(int), ["tag_f1", "tag_iou"])],
    ids=["numbers", "tags"],
)
def test_labels_for_each_value_are_read(tune, to_labels, metrics, tmp_path):
    forecaster(net := Net(np.random.default_rng(0)))
    x = normal(0, 200, WIDTH)
    (y,) = checks.session(net.model().SerializeToString()).run(None, {"x": x})
    np.savez(data := tmp_path / "data.npz", x=x, label=to_labels(y + 0.2 * normal(1, *y.shape)))
    report, _ = tune(forecaster, data)
    assert [each.name for each in report.metrics] == metrics
    assert report.size.ratio < 0.4
    admitted = check_job(inspect_model(tmp_path / "model.onnx"), inspect_dataset(data), Spec())
    assert admitted.metric == metrics[0]


def test_a_detectors_key_points_hold_beside_its_boxes(tune):
    def pose_head(n):
        values = n.op("Reshape", n.dense(n.hidden(n.rows()), n_out=320), n.ints([-1, 8, 40]))
        scales = n.const(np.reshape([600, 600, 60, 60, 1, 600, 600, 1], (8, 1)))
        n.output(n.op("Mul", n.op("Sigmoid", values), scales, out="y"), ["batch", 8, 40])

    report, run = tune(pose_head, {"x": normal(0, 60, WIDTH)}, metric="map50", tolerance=0.03)
    assert report.accepted
    for part in (np.s_[:, 5:7], np.s_[:, 7:]):
        before, after = (each[part] for each in run(normal(1, 60, WIDTH)))
        assert np.linalg.norm(after - before) < 0.033 * np.linalg.norm(before - before.mean(0))
