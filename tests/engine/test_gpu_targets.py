"""NVIDIA's targets. Tests marked `gpu` take the real path; the others emulate."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import narrowcast
from narrowcast.backends.diagnosis import check_device, diagnose
from narrowcast.measure import op_timers
from narrowcast.measure.op_timers import WallClock
from narrowcast.search.program import OWN
from narrowcast.targets import TARGETS, cuda
from narrowcast.targets.base import Device
from tests.engine import checks, hard_graphs, models
from tests.engine.applying import open_bench
from tests.engine.nets import WIDTH, build_case

needs_no_gpu = pytest.mark.skipif(bool(cuda.list_gpus()), reason="needs a machine without a GPU")
FP16 = {"target": "cuda", "precisions": "fp16", "objective": "coverage", "emulate": True}


def test_emulation_overflows_where_the_cpu_provider_would_hide_it(tmp_path):
    def squares(n):
        h = n.op("Mul", n.rows(), "x")
        n.output(n.op("Mul", n.op("Relu", h), n.const(0.001), out="y"))

    model, data = build_case(squares, tmp_path)
    large = {"x": np.full((1, WIDTH), 300, np.float32)}
    with open_bench(model, data, target="cuda") as bench:
        plan = bench.uniform("fp16")
        assert len(plan) == 3
        assert np.isinf(bench.harness.backend.open(bench.write(plan)).run(large)["y"]).all()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_emulated_loss_is_that_of_true_rounding(precision, tmp_path):
    model, data = build_case(models.three_layers, tmp_path)
    report, tuned = checks.tune(model, data, **FP16 | {"precisions": precision})
    true_loss = checks.distance(model, tuned, data, true_halves=True)
    assert report.metrics[0].loss == pytest.approx(true_loss, rel=0.1)
    assert "emulated, latency not measured" in report.summary
    assert all(op.time_saved_ms is None for op in report.ops)
    assert all(point.speedup is None for point in report.frontier)


@pytest.mark.parametrize(
    ("target", "precision", "objective", "capability"),
    [
        ("cuda", "fp16", "size", None),
        ("cuda", "bf16", "coverage", "8.0"),
        ("webgpu", "fp16", "coverage", None),
        ("tensorrt", "int8", "coverage", None),
        ("tensorrt", "fp8", "coverage", "8.9"),
    ],
)
def test_emulation_never_confirms(target, precision, objective, capability, tmp_path):
    case = build_case(models.three_layers, tmp_path, samples=128)
    options = {"target": target, "precisions": precision, "objective": objective}
    report, _ = checks.tune(*case, tolerance=0.3, emulate=True, **options)
    assert report.metrics[0].loss_upper < 0.15
    assert (report.verdict, report.metrics[0].verdict) == ("likely", "likely")
    assert report.metrics[0].samples_to_confirm is None
    assert report.requires.compute_capability == capability
    assert (f"compute capability {capability}" in report.summary) == bool(capability)


def test_an_op_that_would_overflow_stays_fp32_and_says_so(tmp_path):
    report, _ = checks.tune(*build_case(hard_graphs.rmsnorm_overflow, tmp_path), **FP16)
    (power,) = (op for op in report.ops if op.op_type == "Pow")
    assert power.precision == "fp32"
    assert "overflow" in power.reason


def test_weights_can_stay_fp32(tmp_path):
    model, data = build_case(models.three_layers, tmp_path)
    _, tuned = checks.tune(model, data, keep_fp32_weights=True, **FP16)
    assert {t.data_type for t in onnx.load(tuned).graph.initializer} == {onnx.TensorProto.FLOAT}
    assert checks.half_share(tuned) == 1


def test_the_interface_can_be_lowered(tmp_path):
    model, data = build_case(models.three_layers, tmp_path)
    _, tuned = checks.tune(model, data, lower_io=True, **FP16)
    onnx.checker.check_model(tuned, full_check=True)
    graph = onnx.load(tuned).graph
    edges = [(v.name, v.type.tensor_type.elem_type) for v in (*graph.input, *graph.output)]
    assert edges == [("x", onnx.TensorProto.FLOAT16), ("y", onnx.TensorProto.FLOAT16)]
    assert "Cast" not in checks.op_types(tuned)


@pytest.mark.parametrize(
    ("target", "precisions", "objective", "expected"),
    [
        ("cuda", "int4,fp16", "latency", "MatMulNBits"),
        ("cuda", "int4", "size", "MatMulNBits"),
        ("tensorrt", "int8", "coverage", "QuantizeLinear"),
        ("tensorrt", "fp8", "coverage", "QuantizeLinear"),
    ],
)
def test_narrow_types(target, precisions, objective, expected, tmp_path):
    model, data = build_case(models.three_layers, tmp_path)
    options = {"target": target, "precisions": precisions, "objective": objective}
    report, tuned = checks.tune(model, data, tolerance=0.3, emulate=True, **options)
    checks.assert_valid_with_same_interface(model, tuned)
    assert report.accepted
    assert expected in checks.op_types(tuned)


@pytest.mark.parametrize("case", [models.three_layers, models.residual_convnet])
@pytest.mark.parametrize("recipe", ["fp8-static", "int8-static"])
def test_activations_survive_the_cpu_optimizer_in_a_tensorrt_model(case, recipe, tmp_path):
    model, data = build_case(case, tmp_path)
    with open_bench(model, data, target="tensorrt") as bench:
        tuned = bench.write(bench.uniform(recipe))
    assert 0 < checks.distance(model, tuned, data) < 0.15


def dead_channel(n, op_type):
    """As batch normalisation leaves a pruned channel: no weights to speak of, and a bias."""
    is_dense = op_type in ("Gemm", "MatMul")
    weight, bias = n.normal(WIDTH, WIDTH, scale=0.02), np.eye(WIDTH)[0]
    weight[0], weight[:, 0] = 1e-9, 1e-9
    shape = (WIDTH, WIDTH) if is_dense else (WIDTH, WIDTH, 1, 1)
    given = n.rows() if is_dense else n.image(WIDTH), n.const(weight.reshape(shape)), n.const(bias)
    if op_type == "MatMul":
        h = n.op("Add", n.op("MatMul", *given[:2]), given[2])
    else:
        h = n.op(op_type, *given)
    n.op("MatMul" if is_dense else "Conv", h, n.const(np.eye(WIDTH).reshape(shape)), out="y")
    n.output("y", ["batch", WIDTH] if is_dense else ["batch", WIDTH, 8, 8])


@pytest.mark.parametrize(
    ("op_type", "recipe"),
    [
        *((op_type, "int8-static") for op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")),
        ("Conv", "fp8-static"),
    ],
)
def test_a_tensorrt_bias_fits_the_int32_that_loading_makes_of_it(op_type, recipe, tmp_path):
    model, data = build_case(lambda n: dead_channel(n, op_type), tmp_path, samples=8)
    feed = next(checks.feeds(data))
    with open_bench(model, data, target="tensorrt") as bench:
        tuned = bench.write(bench.uniform(recipe))
        emulated = bench.harness.backend.open(tuned).run(feed)["y"]
    options = ort.SessionOptions()  # with the rewrites that come before any provider
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    (loaded,) = ort.InferenceSession(tuned, options, ["CPUExecutionProvider"]).run(None, feed)
    assert [emulated[0, 0].mean(), loaded[0, 0].mean()] == pytest.approx([1, 1], abs=0.07)


def test_the_wall_clock_times_each_shape_of_heavy_op_once(tmp_path, monkeypatch):
    timed = []
    monkeypatch.setattr(op_timers, "interleave", lambda runs, seconds: timed.append(runs) or 1.0)
    with open_bench(*build_case(models.three_layers, tmp_path), target="cuda") as bench:
        timer, (trace,) = WallClock(bench.harness, bench.context), bench.traces
        seconds = {c.op.name: timer.seconds(c.op, c, trace)[OWN] for c in bench.uniform("fp16")}
    assert len(timed) == 1
    assert [name for name in seconds if seconds[name] > 0.5] == ["MatMul0", "MatMul3", "MatMul6"]


@needs_no_gpu
@pytest.mark.parametrize("target", ["cuda", "tensorrt"])
def test_without_a_gpu_a_job_fails_unless_it_asks_for_emulation(target, tmp_path):
    with pytest.raises(narrowcast.DeviceError, match="emulate"):
        checks.tune(*build_case(models.three_layers, tmp_path), target=target)


@needs_no_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_falling_back_to_the_cpu_is_an_error(tmp_path, monkeypatch):
    listed = [Device(0, "a GPU without its libraries")]
    monkeypatch.setitem(vars(cuda.CUDA.device_kind), "discover", lambda: listed)
    with pytest.raises(narrowcast.DeviceError, match="install Narrowcast's `cuda` extra"):
        checks.tune(*build_case(models.three_layers, tmp_path), target="cuda")
    states = {finding.target: finding.state for finding in diagnose()}
    assert (states["cuda"], states["tensorrt"]) == ("broken", "broken")


@pytest.mark.gpu("cuda")
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int4"])
def test_a_real_gpu_is_measured(precision, tmp_path):
    model, data = build_case(models.wide_layers, tmp_path)
    options = {"target": "cuda", "precisions": precision, "objective": "size", "tolerance": 0.3}
    report, _ = checks.tune(model, data, **options)
    assert report.accepted
    assert not report.emulated
    assert report.latency.tuned_ms > 0
    assert {op.provider for op in report.ops} - {None} == {cuda.PROVIDER}


@pytest.mark.gpu("cuda")
def test_tensorrt_is_measured(tmp_path):
    if check_device(TARGETS["tensorrt"], cuda.list_gpus()[0]).state != "ready":
        pytest.skip("needs TensorRT")
    model, data = build_case(models.residual_convnet, tmp_path)
    options = {"target": "tensorrt", "objective": "coverage", "tolerance": 0.1}
    report, _ = checks.tune(model, data, **options)
    assert report.accepted
    assert report.latency.tuned_ms > 0
