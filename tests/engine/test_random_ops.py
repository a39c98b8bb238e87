"""Models that draw random numbers are compared on the same noise, and delivered still random."""

import zipfile

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.graph.noise import save_repeatable
from narrowcast.graph.signature import NOISE
from narrowcast.measure.runner import ModelFiles
from narrowcast.pipeline.job import Job
from narrowcast.pipeline.prepare import prepare
from narrowcast.runtime.threads import parallel_map
from tests.engine import checks
from tests.engine.nets import F32, I64, WIDTH, build_case

X = np.tile(np.float32([0.1, 0.3, 0.9]), (6000, 1))
DRAWS = {
    "normal": (17, "float", "y = RandomNormal<shape = [6000, 3], mean = 2.0, scale = 3.0>()"),
    "uniform": (17, "double", "y = RandomUniform<shape = [6000, 3], low = -3.0, dtype = 11>()"),
    "seeded": (17, "float", "y = RandomNormalLike<seed = 1.0>(x)"),
    "opset 7": (7, "double", "h = Cast<to = 11>(x) y = RandomUniformLike<high = 5.0>(h)"),
    "unknown type": (17, "double", "h = Cast<to = 11>(x) y = RandomNormalLike(h)"),
    "bernoulli": (17, "int64", "y = Bernoulli<dtype = 7>(x)"),
    "multinomial": (9, "int32", "y = Multinomial<sample_size = 3>(x)"),
    "dropout": (
        13,
        "float",
        "r = Constant<value = float {0.2}>() t = Constant<value = bool {1}>() y = Dropout(x, r, t)",
    ),
    "dropout's mask": (13, "bool", "t = Constant<value = bool {1}>() h, y = Dropout(x, , t)"),
    "two ops": (17, "float", "a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)"),
    "two calls": (17, "float", "a = local.Draw(x) b = local.Draw(x) y = Sub(a, b)"),
    "branch": (
        17,
        "float",
        """n = Size(x) c = Cast<to = 9>(n) y = If(c) <
            then_branch = yes () => (float[N, 3] a) { a = RandomUniformLike(x) },
            else_branch = no () => (float[N, 3] b) { b = Identity(x) }>""",
    ),
    "loop": (
        17,
        "float",
        """n = Constant<value = int64 {4}>() y = Loop(n, , x) <
            body = turn (int64 i, bool go, float[N, 3] h) => (bool on, float[N, 3] sum) {
                on = Identity(go) e = RandomNormalLike(h) sum = Add(h, e) }>""",
    ),
    "scan": (
        17,
        "float",
        """y = Scan(x) <num_scan_inputs = 1, body = turn (float[3] row) => (float[3] sum) {
            a = RandomNormalLike(row) b = RandomNormalLike(row) sum = Add(a, b) }>""",
    ),
}
FUNCTION = '<domain: "local", opset_import: ["": 17]> Draw (a) => (b) { b = RandomNormalLike(a) }'


def written(path, opset, dtype, nodes):
    function = FUNCTION if "local" in nodes else ""
    header = f'<ir_version: {3 if opset < 9 else 8}, opset_import: ["": {opset}, "local": 1]>'
    text = f"{header} g (float[N, 3] x) => ({dtype}[N, 3] y) {{ {nodes} }} {function}"
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def repeatable(path):
    (folder := path.with_suffix(".copy")).mkdir()
    session = checks.session(save_repeatable(path, folder))
    return lambda feed, number: session.run(None, {**feed, NOISE: np.array(number)})[0]


@pytest.mark.parametrize("name", DRAWS)
def test_repeatable_noise_is_distributed_as_the_runtimes_own(name, tmp_path):
    path = written(tmp_path / "model.onnx", *DRAWS[name])
    draw, real = repeatable(path), checks.session(path).run(None, {"x": X})[0]
    first, other, again = (draw({"x": X}, number) for number in (5, 10**9, 5))
    np.testing.assert_array_equal(first, again, strict=True)
    assert (first != other).mean() > 0.2
    assert (first.dtype, first.shape) == (real.dtype, real.shape)
    for statistic in np.mean, np.std:
        assert (abs(statistic(first, 0) - statistic(real, 0)) < 0.12 * real.std(0)).all()


def test_noise_does_not_depend_on_the_names_or_the_order_of_nodes(tmp_path):
    versions = (
        "a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)",
        "dead = RandomNormalLike(x) q = RandomNormalLike(x) p = RandomNormalLike(x) y = Sub(p, q)",
    )
    paths = [written(tmp_path / f"{n}.onnx", 17, "float", text) for n, text in enumerate(versions)]
    np.testing.assert_array_equal(*(repeatable(path)({"x": X}, 3) for path in paths))


def vocoder(n, frames=None):
    """Noise as loud as the input is added to it, and the sum is upsampled to a wave."""
    mean = frames or n.input("mean", F32, [1, 64, "frames"], lambda i: n.normal(1, 64, 16 + i % 9))
    h = n.op("Add", mean, n.op("RandomNormalLike", mean))
    h = n.op("Conv", h, n.weight(WIDTH, 64, 5, fan_in=640), pads=[2, 2])
    h = n.op(
        "ConvTranspose", n.op("LeakyRelu", h), n.weight(WIDTH, 16, 16, fan_in=256), strides=[8]
    )
    h = n.op("Conv", n.op("LeakyRelu", h), n.weight(1, 16, 7, fan_in=112), pads=[3, 3])
    n.output(n.op("Tanh", h, out="y"), [1, 1, "samples"])


def voice(n):
    """Each token lasts for a predicted, noisy number of frames, as in VITS."""
    ids = n.input("ids", I64, ["tokens"], lambda i: n.rng.integers(0, 50, 8 + i % 5))
    h = n.op("Tanh", n.dense(n.op("Gather", n.weight(50, 32, fan_in=1), ids), 32, 64))
    logs = n.op("MatMul", h, n.weight(64, 1))
    logs = n.op("Add", logs, n.op("RandomNormalLike", logs, scale=0.3))
    ends = n.op("CumSum", n.op("Ceil", n.op("Exp", logs)), n.ints(0))
    length = n.op("Cast", n.op("ReduceMax", ends, keepdims=0), to=I64)
    times = n.op("Cast", n.op("Range", n.ints(0), length, n.ints(1)), to=F32)
    passed = n.op("Cast", n.op("LessOrEqual", ends, times), to=I64)
    tokens = n.op("ReduceSum", passed, n.ints([0]), keepdims=0)
    frames = n.op("Transpose", n.op("Gather", n.dense(h, 64, 64), tokens))
    vocoder(n, n.op("Unsqueeze", frames, n.ints([0])))


def distance_on_the_runtimes_noise(model, tuned, data):
    """Seed both models' own ops alike. Fresh sessions then draw the same numbers."""
    for path in model, tuned:
        proto = onnx.load(path)
        for node in proto.graph.node:
            if node.op_type == "RandomNormalLike":
                node.attribute.append(onnx.helper.make_attribute("seed", 1.0 + len(node.attribute)))
        onnx.save(proto, path.with_suffix(".seeded.onnx"))
    return checks.distance(*(path.with_suffix(".seeded.onnx") for path in (model, tuned)), data)


def test_a_vocoder_is_lowered_and_still_random(tmp_path):
    model, data = build_case(vocoder, tmp_path)
    report, tuned = checks.tune(model, data, objective="size")
    assert report.accepted
    assert checks.size(tuned) < 0.4 * checks.size(model)
    assert any("still random" in note for note in report.notes)
    checks.assert_valid_with_same_interface(model, tuned)
    session, feed = checks.session(tuned), next(checks.feeds(data))
    assert np.std(session.run(None, feed)[0] - session.run(None, feed)[0]) > 0.1
    assert 0 < distance_on_the_runtimes_noise(model, tuned, data) < 0.025


def test_what_decides_a_voices_length_stays_in_fp32(tmp_path):
    model, data = build_case(voice, tmp_path)
    report, tuned = checks.tune(model, data, objective="size", metric=None, tolerance=0.01)
    assert report.accepted
    assert report.metrics[0].name == "log_mel"
    kept = {op.name for op in report.ops if 'the length of output "y"' in op.reason}
    heavy = [op for op in report.ops if op.op_type in {*checks.HEAVY, "Gather"}]
    assert [op.name for op in heavy if op.name in kept] == ["Gather0", "MatMul1", "MatMul4"]
    assert all(op.precision != "fp32" for op in heavy if op.op_type == "ConvTranspose")
    assert 0 < distance_on_the_runtimes_noise(model, tuned, data) < 0.1


def test_a_rule_may_lower_what_decides_a_length_and_is_warned_of(tmp_path):
    rules = [{"name": "MatMul1", "precisions": ["fp16"]}]
    options = {"metric": "log_mel", "tolerance": 0.1, "rules": rules, "max_trials": 1}
    report, _ = checks.tune(*build_case(voice, tmp_path), objective="size", **options)
    assert any('"MatMul1" nonetheless' in warning for warning in report.warnings)


def test_a_set_with_external_data_shares_its_noise(tmp_path):
    def stored_apart(n):
        n.external_data = True
        vocoder(n)

    model, data = build_case(stored_apart, tmp_path, samples=12)
    with zipfile.ZipFile(archive := tmp_path / "set.zip", "w") as file:
        file.write(tmp_path / "weights.data", "weights.data")
        for name in "a", "b":
            file.write(model, f"{name}.onnx")
            (data / name).mkdir()
    for number, path in enumerate(sorted(data.glob("*.npz"))):
        path.rename(data / "ab"[number % 2] / path.name)
    report = narrowcast.tune(archive, data, objective="size", max_trials=2).report
    assert report.accepted
    assert report.metrics[0].loss > 0


def noisy_stream(n):
    """The output is the step's noise, plus a trace of a state that a lowered model changes."""
    x = n.input("x", F32, [1, WIDTH], lambda i: np.full((6, 1, WIDTH), 1 + i / 1000, "f"))
    faded = n.op("Mul", n.input("state", F32, [1, WIDTH]), n.const(0.1))
    state = n.op("Tanh", n.dense(n.op("Add", x, faded)), out="new_state")
    n.output(n.op("Add", n.op("RandomNormalLike", x), state, out="y"), [1, WIDTH])
    n.output(state, [1, WIDTH])


def test_each_sample_and_step_has_its_own_noise_in_any_order_of_runs(tmp_path):
    model, data = build_case(noisy_stream, tmp_path, samples=8)
    _, tuned = checks.tune(model, data, objective="size", max_trials=1)
    (work := tmp_path / "work").mkdir()
    with prepare(Job(model=model, data=data, spec=narrowcast.Spec(), work_dir=work)) as prepared:
        harness, batches = prepared.harness, list(prepared.harness.split.batches(range(8)))
        lowered = harness.deployed(ModelFiles({"model.onnx": tuned}, 0))
        backwards = [outputs["y"] for outputs in parallel_map(lowered.run, batches[::-1])]
        fp32 = np.array([harness.reference(prepared.original).run(b)["y"] for b in batches])
    assert 0 < np.std(fp32 - backwards[::-1]) < 0.05
    assert np.diff(fp32, axis=0).std(-1).min() > 1
    assert np.diff(fp32, axis=1).std(-1).min() > 1


def test_a_count_of_what_passes_a_threshold_is_no_predicted_length(tmp_path):
    def best_rows(n):
        h = n.dense(n.rows())
        passed = n.op("Greater", n.op("ReduceMax", h, axes=[1], keepdims=0), n.const(0))
        count = n.op("ReduceSum", n.op("Cast", passed, to=I64))
        n.output(n.op("Slice", h, n.ints([0]), count, out="y"), ["found", WIDTH])

    report, _ = checks.tune(*build_case(best_rows, tmp_path), objective="size")
    assert report.accepted
