"""The NPU target, judged on Qualcomm's own backend."""

import json
import os
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import narrowcast
from narrowcast.backends.diagnosis import diagnose
from narrowcast.backends.qnn import Qnn
from narrowcast.spec.requests import parse_spec
from narrowcast.targets import TARGETS
from narrowcast.targets.plugins import register_plugin
from tests import generative_models as tiny
from tests.engine import checks, hard_graphs, models
from tests.engine.nets import F32, I64, build_case
from tests.engine.test_runtimes import converted

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and not find_spec("onnxruntime_qnn"), reason="needs the qnn extra"
)
PROVIDER, WIDTH = "QNNExecutionProvider", 32
TOKENS = ["batch", "tokens"]


def on_npu(path):
    """A session as the docs open one, the number of its pieces, and the ops left to the CPU."""
    import onnxruntime_qnn as plugin

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    devices = register_plugin("onnxruntime_qnn", PROVIDER)[:1]
    options.add_provider_for_devices(devices, {"backend_path": plugin.get_qnn_htp_path()})
    session = ort.InferenceSession(path, options, enable_fallback=False)
    parts = session.get_provider_graph_assignment_info()
    left = {n.op_type for part in parts if part.ep_name != PROVIDER for n in part.get_nodes()}
    pieces = sum(part.ep_name == PROVIDER for part in parts)
    return session, pieces, left - {"QuantizeLinear", "DequantizeLinear"}


def distance(model, session, feeds):
    original = checks.session(model)
    found, expected = (checks.flatten([s.run(None, f) for f in feeds]) for s in (session, original))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def encoder(n):
    """A layer of BERT as old exporters write it."""
    ids, mask = (n.input(name, I64, TOKENS) for name in ("input_ids", "attention_mask"))
    x = n.op("Gather", n.weight(len(tiny.WORDS), WIDTH, fan_in=1), ids)
    length = n.op("Gather", n.op("Shape", ids), n.ints([1]))
    positions = n.op("Slice", n.weight(1, 20, WIDTH, fan_in=1), n.ints([0]), length, n.ints([1]))
    x = n.op("Add", x, positions)
    centred = n.op("Sub", x, n.op("ReduceMean", x, axes=[-1]))
    variance = n.op("ReduceMean", n.op("Pow", centred, n.const(2)), axes=[-1])
    x = n.op("Div", centred, n.op("Sqrt", n.op("Add", variance, n.const(1e-12))))
    x = n.op("Add", n.op("Mul", x, n.const(1 + n.normal(WIDTH, scale=0.2))), n.bias(WIDTH))
    query, key, value = (n.dense(x, WIDTH, WIDTH) for _ in range(3))
    scores = n.op("MatMul", query, n.op("Transpose", key, perm=[0, 2, 1]))
    hidden = n.op("Sub", n.const(1), n.op("Cast", n.op("Unsqueeze", mask, n.ints([1])), to=F32))
    hidden = n.op("Mul", hidden, n.const(np.finfo(np.float32).min))
    weights = n.op("Softmax", n.op("Add", n.op("Div", scores, n.const(WIDTH**0.5)), hidden))
    h = n.dense(n.op("Add", x, n.op("MatMul", weights, value)), WIDTH, 64)
    gate = n.op("Add", n.op("Erf", n.op("Div", h, n.const(2**0.5))), n.const(1))
    h = n.op("Mul", n.op("Mul", h, gate), n.const(0.5))
    rows = n.op("Concat", n.op("Shape", ids), n.ints([-1]), axis=0)
    n.output(n.op("Reshape", n.dense(h, 64, WIDTH), rows, out="y"), [*TOKENS, WIDTH])


@pytest.fixture
def texts(tmp_path):
    """The encoder, and a folder with its tokenizer and texts of 4 to 11 tokens."""
    model, _ = build_case(encoder, tmp_path, samples=0)
    tiny.write_texts(tmp_path / "data" / "texts.txt", count=96, lengths=(4, 12))
    (tmp_path / "data" / "tokenizer.json").write_text(json.dumps(tiny.tokenizer()))
    return model, tmp_path / "data"


@pytest.mark.slow
def test_an_encoder_is_one_piece_and_holds_its_tolerance(texts):
    model, data = texts
    options = {"target": "qnn", "tolerance": 0.03, "shape": "input_ids=2x16"}
    report, tuned = checks.tune(model, data, **options)
    onnx.checker.check_model(tuned, full_check=True)
    assert (report.passed, report.ops_on_cpu, report.latency.speedup) == (True, [], None)
    assert report.requires.shapes == {"input_ids": (2, 16), "attention_mask": (2, 16)}
    assert "no device ran it" in report.summary and "inputs of 2x16" in report.summary
    assert report.rewrites["narrowed masks"] == 1
    assert not any(trial.note for trial in report.trials)
    assert {"LayerNormalization", "Gelu"} <= {op.op_type for op in report.ops}
    assert {op.precision for op in report.ops} == {"int8", "int16"}
    large = [t for t in onnx.load(tuned).graph.initializer if np.prod(t.dims) > 1000]
    large = [t for t in large if len(t.dims) == 2]  # the positions have the activations' width
    assert {t.data_type for t in large} <= {onnx.TensorProto.INT8, onnx.TensorProto.UINT8}

    session, *placed = on_npu(tuned)
    assert placed == [1, set()]
    assert session.get_outputs()[0].shape == [2, 16, WIDTH]
    rng, original, found, expected = np.random.default_rng(1), checks.session(model), [], []
    for length in list(range(4, 12)) * 3:  # the original gets no padding
        ids = rng.integers(2, len(tiny.WORDS), (2, length))
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        padded = {name: np.pad(rows, [(0, 0), (0, 16 - length)]) for name, rows in feed.items()}
        found.append(session.run(None, padded)[0][:, :length])
        expected.append(original.run(None, feed)[0])
    found, expected = map(checks.flatten, (found, expected))
    real = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert report.metrics[0].loss == pytest.approx(real, rel=0.3) and real < 0.03

    checked = narrowcast.check(
        model, tuned, data, target="qnn", metric="relative_l2", tolerance=0.03
    )
    assert checked.passed and checked.metrics[0].loss == pytest.approx(real, rel=0.3)
    with pytest.raises(narrowcast.SpecError, match='made for target "qnn"'):
        narrowcast.check(model, tuned, data)
    written = tuned.read_bytes()
    again, _ = checks.tune(model, data, from_plan=report.plan, tolerance=0.03)
    assert again.from_plan.held and tuned.read_bytes() == written
    assert on_npu(converted(model, data, report.plan))[1:] == (1, set())


def test_a_text_that_does_not_fit_is_named(texts):
    with pytest.raises(narrowcast.DataError, match=r"line \d+.* \[1, 8\].* --max-length 8"):
        checks.tune(*texts, target="qnn", shape="attention_mask=1x8")


def test_a_shape_that_the_model_cannot_take_or_ignore_is_refused(texts):
    model, data = texts
    with pytest.raises(narrowcast.DataError, match="give a smaller --shape"):
        checks.tune(model, data, target="qnn", shape="input_ids=1x32")

    def pooled_without_its_mask(n):
        encoder(n)
        n.outputs.clear()
        n.output(n.op("ReduceMean", "y", axes=[1], keepdims=0, out="mean"), ["batch", WIDTH])

    pooled, _ = build_case(pooled_without_its_mask, data.with_name("pooled"), samples=0)
    with pytest.raises(narrowcast.DataError, match='"mean" changes when a sample is padded'):
        checks.tune(pooled, data, target="qnn")


def test_what_the_backend_computes_wrongly_is_found_and_avoided(tmp_path):
    def raised_floor(n):
        """The backend drops this clamp's lower bound after an integer convolution."""
        h = n.op("Clip", n.conv(n.image(8, 8), 8, 16), n.const(0.5), n.const(2))
        n.output(n.conv(h, 16, 16, out="y"), ["batch", 16, 8, 8])

    model, data = build_case(raised_floor, tmp_path, samples=64)
    report, tuned = checks.tune(model, data, target="qnn", precisions="int16", tolerance=0.05)
    assert "computes it otherwise" in report.trials[0].note
    assert any("computes it otherwise" in op.reason for op in report.ops)
    assert report.verdict == "likely"  # an op stays in floats
    assert distance(model, on_npu(tuned)[0], list(checks.feeds(data))[:4]) < 0.05


def depthwise(n):
    """Two tensors have one very wide channel. Only that behind a Relu can be evened out."""

    def through_a_wide_channel(h, activation, wide):
        scale = np.r_[wide, np.ones(15)][:, None, None, None]
        h = n.op(activation, n.op("Conv", h, n.const(n.normal(16, 16, 1, 1, scale=0.4) * scale)))
        return n.op(
            "Conv", h, n.const(n.normal(16, 1, 3, 3, scale=0.4) / scale), group=16, pads=[1] * 4
        )

    h = through_a_wide_channel(n.conv(n.image(8, 8), 8, 16), "Relu", 1000)
    h = through_a_wide_channel(n.op("Mul", h, n.op("HardSigmoid", h, alpha=1 / 6)), "HardSwish", 40)
    h = n.op("Clip", n.op("Add", h, n.conv(h, 16, 16)), n.const(0), n.const(2))
    n.output(n.conv(h, 16, 16, out="y"), ["batch", 16, 8, 8])


def widths(report):
    return [op.precision for op in report.ops if op.op_type == "Conv"]


@pytest.mark.slow
def test_a_depthwise_network_gets_16_bits_just_where_it_needs_them(tmp_path):
    model, data = build_case(depthwise, tmp_path, samples=96)
    report, tuned = checks.retune(model, data, target="qnn", tolerance=0.08)
    assert widths(report) == ["int8"] * 3 + ["int16"] * 2 + ["int8"] * 2
    session, *placed = on_npu(tuned)
    assert report.passed and placed == [1, set()]
    assert distance(model, session, list(checks.feeds(data))[:8]) < 0.08

    rules = [
        {"op_type": "Conv", "precisions": ["int16"]},
        {"name": "Conv0", "precisions": ["int8"]},
    ]
    report, tuned = checks.retune(model, data, target="qnn", tolerance=0.08, rules=rules)
    assert widths(report) == ["int8", *["int16"] * 6]
    beyond = [{"image": 2 * feed["image"].clip(-1.5, 1.5)} for feed in checks.feeds(data)][:4]
    assert distance(model, on_npu(tuned)[0], beyond) < 0.1  # the clamp still holds

    report, _ = checks.retune(model, data, target="qnn", tolerance=0.08, precisions="int8")
    assert not report.accepted and "not fit for" in report.summary and "may lose" in report.summary


def foreign_gelu(n):
    """ONNX cannot tell the shapes behind an op of ONNX Runtime's own."""
    n.opsets["com.microsoft"] = 1
    h = n.dense(n.input("x", F32, ["batch", 4, 128], lambda i: n.normal(2, 4, 128)))
    n.output(n.dense(n.op("Gelu", h, domain="com.microsoft"), out="y"), ["batch", 4, 128])


@pytest.mark.parametrize(
    ("build", "on_cpu"),
    [
        (hard_graphs.zero_channels, []),
        (hard_graphs.tied_weights, []),
        (foreign_gelu, []),
        (hard_graphs.rnn_sequence_lens, ["GRU3", "LSTM0"]),
    ],
)
def test_awkward_graphs_hold_in_16_bits(build, on_cpu, tmp_path):
    case = build_case(build, tmp_path)
    report, _ = checks.tune(*case, target="qnn", precisions="int16", tolerance=0.05)
    assert report.accepted and report.metrics[0].loss < 0.03
    assert report.ops_on_cpu == on_cpu and "fp16" not in str(report.notes)


def test_an_op_that_the_npu_lacks_is_named_with_the_reason(tmp_path):
    def with_sinh(n):
        h = n.dense(n.input("x", F32, ["batch", WIDTH], lambda i: n.normal(4, WIDTH)), WIDTH, WIDTH)
        n.output(n.dense(n.op("Sinh", h), WIDTH, WIDTH, out="y"), ["batch", WIDTH])

    report, tuned = checks.tune(*build_case(with_sinh, tmp_path), target="qnn", precisions="int16")
    (sinh,) = (op for op in report.ops if op.op_type == "Sinh")
    assert report.ops_on_cpu == [sinh.name] and "not supported" in sinh.reason
    assert any(sinh.name in note and "not supported" in note for note in report.notes)
    assert on_npu(tuned)[1:] == (2, {"Sinh"})


@pytest.mark.slow
def test_only_the_samples_that_the_backend_has_time_for_count(tmp_path, monkeypatch):
    model, data = build_case(models.three_layers, tmp_path, samples=96)
    _, tuned = checks.tune(model, data, target="qnn", precisions="int8", tolerance=0.05)
    report = narrowcast.check(
        model, tuned, data, target="qnn", metric="relative_l2", tolerance=0.05
    )
    assert (report.verdict, report.holdout.held_out_samples) == ("confirmed", 96)
    report = narrowcast.check(
        model, tuned, data, target="qnn", metric="relative_l2", tolerance=0.05, timeout=1e-6
    )
    assert (report.verdict, report.holdout.held_out_samples) == ("likely", 1)
    assert report.metrics[0].samples == 1 and not report.passed
    assert "longer --timeout" in report.summary and "1 of the 96" in " ".join(report.notes)

    def on_a_device(self, activate=Qnn.activate):
        return replace(self, gpu=replace(activate(self).gpu, name="Hexagon", is_software=False))

    monkeypatch.setattr(Qnn, "activate", on_a_device)
    report, _ = checks.tune(model, data, target="qnn", precisions="int8", tolerance=0.05)
    assert report.passed and report.latency.tuned_ms > 0 and "No device" not in str(report.warnings)


def test_floats_are_not_confirmed_without_a_device(tmp_path):
    def fixed(n):
        n.output(
            n.dense(n.input("x", F32, [4, 128], lambda i: n.normal(4, 128)), out="y"), [4, 128]
        )

    model, data = build_case(fixed, tmp_path, samples=64)
    report = narrowcast.check(model, model, data, target="qnn")
    assert report.verdict == "likely" and any("in fp16" in note for note in report.notes)
    free, data = build_case(models.three_layers, tmp_path / "free")
    with pytest.raises(narrowcast.ModelError, match=r'needs fixed shapes.* "x" free'):
        narrowcast.check(free, free, data, target="qnn")


def counting(n):
    h = n.dense(n.input("x", F32, [4, 128], lambda i: n.normal(4, 128)))
    n.output(n.op("Cast", n.op("NonZero", n.op("Relu", h)), to=F32, out="y"), [2, "found"])


def uneven(n):
    x = n.input("x", F32, [1, "frames", 128], lambda i: n.normal(1, 1 + i, 128))
    n.output(n.dense(x, out="y"), [1, "frames", 128])


def branching(n):
    x, branches = n.input("x", F32, [4, 128], lambda i: n.normal(4, 128)), {}
    for side in ("then_branch", "else_branch"):
        body = n.child(side)
        body.output(body.dense(x), [4, 128])
        branches[side] = body.graph()
    is_large = n.op("Greater", n.op("ReduceSum", x, keepdims=0), n.const(0))
    n.output(n.op("If", is_large, out="y", **branches), [4, 128])


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (counting, {}, 'NonZero "NonZero3" gives a shape that depends on the data'),
        (branching, {}, 'If "If2" is control flow'),
        (models.three_layers, {"batch_size": 4}, r"\[8, 128\].* fewer rows"),
        (uneven, {}, "does not fit.* samples of one size"),
        (models.three_layers, {"shape": "y=1x128"}, 'no input "y"'),
        (models.three_layers, {"shape": "x=8x64"}, r"is \[batch, 128\], so it cannot be \[8, 64\]"),
        (models.three_layers, {"shape": "x=8x128", "batch_size": 4}, "contradicts the batch size"),
        (models.three_layers, {"precisions": "fp32"}, "cannot run fp32: choose from int16, int8"),
        (models.three_layers, {"shape": "x=8x128", "target": "cpu"}, "leave out shape"),
    ],
)
def test_what_an_npu_cannot_run_is_refused(build, options, message, tmp_path):
    with pytest.raises(narrowcast.InputError, match=message):
        checks.tune(*build_case(build, tmp_path), **{"target": "qnn"} | options)


def test_a_cache_or_no_data_is_refused(tmp_path):
    with pytest.raises(narrowcast.ModelError, match="without a cache"):
        narrowcast.tune(tiny.decoder_folder(tmp_path / "decoder"), target="qnn")
    with pytest.raises(narrowcast.SpecError, match="needs samples"):
        narrowcast.tune(build_case(models.three_layers, tmp_path)[0], target="qnn")


def test_a_shape_is_read_as_users_write_it():
    for given in ("a=1x8, b:0=2X3", ["a=1x8", "b:0=2×3"], {"a": [1, 8], "b:0": "2x3"}):
        assert parse_spec({"target": "qnn", "shape": given}).shape == {"a": (1, 8), "b:0": (2, 3)}
    for wrong in ("1x8", "a=1x", "a=0x8", "a=1x8,a=2x8", "a=one", 8):
        with pytest.raises(narrowcast.SpecError, match="shape"):
            parse_spec({"target": "qnn", "shape": wrong})


def test_doctor_shows_the_backend_or_its_command(monkeypatch):
    (found,) = (each for each in diagnose() if each.target == "qnn")
    assert found.state == "ready" and "latency is not measured" in found.detail
    monkeypatch.setitem(TARGETS, "qnn", replace(TARGETS["qnn"], package="absent"))
    (found,) = (each for each in diagnose() if each.target == "qnn")
    assert found.state == "missing" and 'pip install ".[qnn]"' in found.detail
