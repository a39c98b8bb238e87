"""Jobs on the real WebGPU provider. A software adapter is enough for all of them."""

import itertools
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import narrowcast
from narrowcast.backends import choose_backend
from narrowcast.backends.diagnosis import diagnose
from narrowcast.backends.ort_sessions import OrtSession
from narrowcast.targets import webgpu
from tests.engine import checks, hard_graphs, models
from tests.engine.applying import open_bench
from tests.engine.nets import F32, WIDTH, build_case

pytestmark = pytest.mark.gpu
ON_DEVICE = {"target": "webgpu"}
FP16 = ON_DEVICE | {"precisions": "fp16", "objective": "coverage"}
# The provider has no fp16 kernels for LSTM and GRU.
LEAST_HALF_SHARES = {"nms_dynamic_output": 0, "rnn_sequence_lens": 0.3}


def pretend(monkeypatch, *, software):
    adapter = replace(webgpu.list_adapters()[0], is_software=software)
    monkeypatch.setitem(vars(webgpu.WEBGPU.device_kind), "discover", lambda: [adapter])
    return adapter


@pytest.mark.parametrize("case", hard_graphs.CASES, ids=lambda case: case.__name__)
def test_hard_graphs_compute_in_fp16(case, tmp_path):
    model, data = build_case(case, tmp_path)
    report, tuned = checks.tune(model, data, **FP16)
    checks.assert_valid_with_same_interface(model, tuned)
    assert not report.emulated
    assert checks.distance(model, tuned, data, on_webgpu=True) <= 0.025
    assert checks.half_share(tuned) >= LEAST_HALF_SHARES.get(case.__name__, 0.9)


@pytest.mark.parametrize("case", [hard_graphs.scalar_inputs, models.tied_language_model])
def test_tables_shrink(case, tmp_path):
    model, data = build_case(case, tmp_path)
    report, tuned = checks.tune(model, data, objective="size", **ON_DEVICE)
    assert report.size.ratio < 0.35
    assert report.ops_on_cpu == []
    assert checks.distance(model, tuned, data, on_webgpu=True) <= 0.025


@pytest.mark.parametrize("activations", ["", "+fp16"])
@pytest.mark.parametrize(("recipe", "most"), [("int4-blocks32", 0.25), ("int8-blocks128", 0.02)])
def test_blocks_run_on_the_provider(recipe, most, activations, tmp_path):
    model, data = build_case(models.three_layers, tmp_path)
    with open_bench(model, data, target="webgpu") as bench:
        tuned = bench.write(bench.uniform(recipe + activations))
    assert checks.op_types(tuned).count("MatMulNBits") == 3
    assert 0 < checks.distance(model, tuned, data, on_webgpu=True) < most


@pytest.mark.parametrize("opset", [11, 17])
def test_a_layer_norm_runs_whichever_of_its_parts_are_in_fp16(opset, tmp_path):
    def norm(n):
        n.opsets[""] = opset
        models.written_out_layer_norm(n)

    model, data = build_case(norm, tmp_path, samples=4)
    parts = [
        slice(0, 1),
        slice(1, 3),
        slice(3, 8),
        slice(8, 10),
    ]  # input, centring, division, scale
    with open_bench(model, data, target="webgpu") as bench:
        ops = bench.uniform("fp16")
        assert len(ops) == 10
        for halved in itertools.product((False, True), repeat=len(parts)):
            tuned = bench.write(
                [op for part in itertools.compress(parts, halved) for op in ops[part]]
            )
            checks.assert_valid_with_same_interface(model, tuned)
            assert checks.distance(model, tuned, data, on_webgpu=True) < 0.01, halved


def test_the_verdict_is_that_of_the_provider(tmp_path):
    model, data = build_case(models.three_layers, tmp_path, samples=128)
    report, tuned = checks.tune(model, data, **FP16)
    real = checks.distance(model, tuned, data, on_webgpu=True)
    assert report.verdict == "confirmed"
    assert report.metrics[0].loss == pytest.approx(real, rel=0.15)
    assert {op.provider for op in report.ops} - {None} == {webgpu.PROVIDER}


def overflowing_means(n):
    """Every tensor fits fp16 well, but the sum inside each mean does not."""
    h = n.rows()
    for _ in range(12):
        h = n.op("MatMul", h, n.weight(WIDTH, WIDTH))
        mean = n.op("ReduceMean", n.op("Add", h, n.const(700)), axes=[1])
        h = n.op("Mul", h, n.op("Div", mean, n.const(700)))
    n.output(n.dense(h, out="y"))


def long_sum(n):
    """Rounding the operands does no harm, but a sum in fp16 stops growing."""
    x = n.input("x", F32, [1, 8192], lambda i: n.rng.uniform(1, 1.1, (1, 8192)).astype(np.float32))
    h = n.op("MatMul", x, n.const(n.rng.uniform(1, 1.1, (8192, WIDTH)) / 8192))
    n.output(n.dense(n.hidden(h), out="y"), [1, WIDTH])


@pytest.mark.parametrize(
    ("case", "faulty"),
    [(overflowing_means, "ReduceMean"), (long_sum, "MatMul0")],
)
def test_an_op_that_only_the_real_kernel_gets_wrong_is_kept_wider(case, faulty, tmp_path):
    model, data = build_case(case, tmp_path)
    with open_bench(model, data, target="webgpu") as bench:
        all_half = bench.write(bench.uniform("fp16"))
    assert checks.distance(model, all_half, data, true_halves=True) < 0.01
    unguarded = {"output": "y", "ignore_output": "y"}  # its small variation allows no fp16
    report, tuned = checks.tune(model, data, tolerance=0.01, **FP16, **unguarded)
    if report.trials[0].passed:
        pytest.skip("this adapter sums in fp32")
    assert len(report.trials) <= 3
    for op in report.ops:
        if op.name.startswith(faulty):
            assert op.recipe != "fp16"
        elif op.op_type == "MatMul":
            assert op.recipe == "fp16"
    assert checks.distance(model, tuned, data, on_webgpu=True) < 0.01


@pytest.mark.parametrize("tolerance", [0.02, 0])
def test_an_op_without_a_kernel_is_named(tolerance, tmp_path):
    def with_selu(n):
        n.output(n.dense(n.op("Selu", n.dense(n.rows())), out="y"))

    report, _ = checks.tune(*build_case(with_selu, tmp_path), tolerance=tolerance, **FP16)
    (selu,) = (op for op in report.ops if op.op_type == "Selu")
    assert report.accepted == bool(tolerance)
    assert (selu.precision, selu.provider) == ("fp32", "CPUExecutionProvider")
    assert "no kernel" in selu.reason
    assert report.ops_on_cpu == [selu.name]
    assert any(selu.name in note for note in report.notes)


def test_ops_that_fell_to_the_cpu_are_named_for_each_model_of_a_set(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for rows, activation in ((1, "Selu"), (2, "Relu")):

            def member(n, rows=rows, activation=activation):
                n.output(
                    n.op(activation, n.dense(n.input("x", F32, [rows, WIDTH])), out="y"),
                    [rows, WIDTH],
                )
                n.nodes[-1].name = "act"

            archive.write(build_case(member, tmp_path / activation)[0], f"{rows}.onnx")
    rng = np.random.default_rng(0)
    feeds = [{"x": rng.standard_normal((1 + n % 2, WIDTH), np.float32)} for n in range(32)]
    report = narrowcast.tune(tmp_path / "set.zip", feeds, metric="cosine", **FP16).report
    assert report.accepted
    assert report.ops_on_cpu == ["1.onnx:act"]


def test_a_model_that_falls_to_the_cpu_whole_is_an_error(tmp_path):
    def only_selu(n):
        n.output(n.op("Selu", n.rows(), out="y"))

    with pytest.raises(narrowcast.DeviceError, match="every op fell to the CPU"):
        checks.tune(*build_case(only_selu, tmp_path), **FP16)


def test_a_pin_that_the_provider_cannot_follow_is_refused(tmp_path):
    rules = [{"op_type": "LSTM", "precisions": ["fp16"]}]
    case = build_case(hard_graphs.rnn_sequence_lens, tmp_path)
    report, _ = checks.tune(*case, rules=rules, **FP16)
    assert report.plan.recipes["LSTM0"] == "fp16-weights"
    with pytest.raises(narrowcast.SpecError, match="no kernel"):
        checks.tune(*case, rules=rules, keep_fp32_weights=True, **FP16)


def test_a_software_adapter_is_named_and_not_timed(tmp_path, monkeypatch):
    adapter = pretend(monkeypatch, software=True)
    report, _ = checks.tune(*build_case(models.three_layers, tmp_path), **ON_DEVICE)
    assert (report.accepted, report.emulated, report.latency.speedup) == (True, False, None)
    assert (report.environment.gpu, report.environment.software_adapter) == (adapter.name, True)
    assert "software adapter, latency not measured" in report.summary
    assert all(op.time_saved_ms is None for op in report.ops)
    (finding,) = (each for each in diagnose() if each.target == "webgpu")
    assert (finding.state, finding.device) == ("ready", f"webgpu:0 {adapter.name}")
    assert "latency is not measured" in finding.detail


def test_a_hardware_adapter_is_timed(tmp_path, monkeypatch):
    pretend(monkeypatch, software=False)
    report, _ = checks.tune(*build_case(models.three_layers, tmp_path), **FP16)
    assert report.latency.tuned_ms > 0
    assert all(op.time_saved_ms is not None for op in report.ops if op.precision == "fp16")


def test_a_timed_run_has_its_inputs_on_the_device_and_waits_for_its_outputs(tmp_path, monkeypatch):
    model, data = build_case(models.three_layers, tmp_path)
    session = choose_backend(narrowcast.Spec(**ON_DEVICE), 0).open_timed(model)
    binding, feed = session.inner.io_binding(), next(checks.feeds(data))
    monkeypatch.setattr(session.inner, "io_binding", lambda: binding)
    expected, run = session.run(feed)["y"], session.bind(feed)
    feed["x"][:] = 0
    for _ in range(2):
        run()
        (output,) = binding.get_outputs()
        assert output.device_name() == "cpu"
        np.testing.assert_array_equal(output.numpy(), expected)


def test_a_model_that_the_provider_cannot_run_is_not_blamed_on_a_recipe(tmp_path, monkeypatch):
    def run(self, *given, plain=OrtSession.run):
        if webgpu.PROVIDER in self.inner.get_providers():
            raise RuntimeError("Too many storage buffers in shader")
        return plain(self, *given)

    monkeypatch.setattr(OrtSession, "run", run)
    with pytest.raises(narrowcast.DeviceError, match="cannot run the original model: Too many"):
        checks.tune(*build_case(models.three_layers, tmp_path), **FP16)


def test_a_provider_that_errs_in_fp32_is_named_as_the_cause(tmp_path, monkeypatch):
    run = OrtSession.run

    def run_askew(session, *arguments):
        outputs, is_gpu = run(session, *arguments), webgpu.PROVIDER in session.inner.get_providers()
        return {name: np.roll(value, is_gpu) for name, value in outputs.items()}

    monkeypatch.setattr(OrtSession, "run", run_askew)
    report, _ = checks.tune(*build_case(models.three_layers, tmp_path), max_trials=1, **FP16)
    assert not report.accepted
    assert "even with every op in fp32 the WebGPU provider loses" in report.summary
