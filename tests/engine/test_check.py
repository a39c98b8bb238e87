"""A verdict on a model that any tool made."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

import narrowcast
from tests.engine.checks import session
from tests.service.samples import build_model, write_data, write_model


@pytest.fixture
def files(tmp_path):
    original = write_model(tmp_path / "model.onnx")
    quantize_dynamic(original, tmp_path / "int8.onnx", reduce_range=True)
    return original, tmp_path / "int8.onnx", write_data(tmp_path / "data.npz")


def cosine_loss(original, tuned, data):
    rows = np.load(data)["x"][:, None]
    a, b = (
        np.vstack([s.run(None, {"x": x})[0] for x in rows]) for s in map(session, (original, tuned))
    )
    return 1 - np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


def with_weight(change):
    model = build_model()
    weight = numpy_helper.to_array(model.graph.initializer[1])
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(change(weight), "w1"))
    return model


def test_every_sample_counts_and_the_tolerance_decides(files):
    loss = cosine_loss(*files)
    passing, failing = (
        narrowcast.check(*files, metric="cosine", tolerance=share * loss, objective="size")
        for share in (1.5, 0.7)
    )
    assert passing.metrics[0].loss == pytest.approx(loss, rel=0.01)
    assert (passing.metrics[0].samples, passing.holdout.steering_samples) == (160, 0)
    assert (passing.passed, passing.verdict) == (True, "confirmed")
    assert (failing.passed, failing.verdict) == (False, "rejected")
    assert "over the tolerance" in failing.summary
    assert failing.size.tuned_bytes == files[1].stat().st_size and failing.latency.speedup > 0


def test_limits_and_a_confidence_level_gate(files, tmp_path):
    report = narrowcast.check(*files, metric="cosine", max_size=0.1)
    assert report.accepted and not report.passed and "times max_size" in report.summary
    newer = build_model()
    newer.ir_version, newer.opset_import[0].version = 10, 21
    report = narrowcast.check(files[0], newer, files[2], runtime_version="1.17")
    assert report.accepted and not report.passed and report.requires.onnxruntime == "1.18"
    few = write_data(tmp_path / "few.npz", samples=10)
    report = narrowcast.check(*files[:2], few, metric="cosine", confidence=0.95)
    assert (report.passed, report.verdict) == (False, "likely")


def test_a_broken_model_fails_with_the_cause(files):
    report = narrowcast.check(files[0], with_weight(lambda w: w * np.nan), files[2])
    assert (report.passed, report.verdict) == (False, "rejected")
    assert 'output "y"' in report.summary and "NaN" in report.summary
    fixed, few = build_model(), {"x": np.load(files[2])["x"][:4]}
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4
    report = narrowcast.check(files[0], fixed, few, batch_size=8)
    assert not report.passed and "fails as it would be deployed" in report.summary


def test_a_half_precision_interface_is_cast(files):
    model = build_model()
    for weight in model.graph.initializer:
        half = numpy_helper.to_array(weight).astype(np.float16)
        weight.CopyFrom(numpy_helper.from_array(half, weight.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    report = narrowcast.check(files[0], model, files[2], metric="relative_l2")
    assert 1e-4 < report.metrics[0].loss < 1e-3
    assert report.size.tuned_bytes == model.ByteSize()
    assert any("were cast" in note for note in report.notes)


def test_what_cannot_be_checked_is_refused(files):
    original, tuned, data = files
    renamed, unknown = build_model(), build_model()
    renamed.graph.input[0].name = renamed.graph.node[0].input[0] = "pixels"
    unknown.graph.node[1].domain = "example"
    unknown.opset_import.append(helper.make_opsetid("example", 1))
    with pytest.raises(narrowcast.ModelError, match=r'inputs "x" but the tuned model has "pixels"'):
        narrowcast.check(original, renamed, data)
    with pytest.raises(narrowcast.ModelError, match="cannot load the tuned model"):
        narrowcast.check(original, unknown, data)
    with pytest.raises(narrowcast.SpecError, match="needs samples"):
        narrowcast.check(original, tuned, None)
    with pytest.raises(narrowcast.SpecError, match="real provider"):
        narrowcast.check(*files, target="cuda", emulate=True)


def test_the_headline_names_the_metric_nearest_its_limit(files):
    further = [{"name": "relative_l2", "tolerance": 0.001}]
    report = narrowcast.check(*files, metric="cosine", metrics=further)
    assert [result.verdict for result in report.metrics] == ["confirmed", "rejected"]
    assert "its relative_l2 loss is" in report.summary and "cosine" not in report.summary
    assert json.loads(report.model_dump_json())["nearest_limit"] == 1
    further = [{"name": "cosine", "tolerance": 1e-9, "output": "y[:, :4]"}]
    report = narrowcast.check(*files, metric="cosine", metrics=further)
    assert 'its cosine loss on "y[:, :4]" is' in report.summary


def test_the_original_does_not_pass_for_the_tuned_model_beside_it(files, tmp_path):
    original, tuned, data = files
    (folder := tmp_path / "builds").mkdir()
    shutil.copy(original, folder / "model.onnx")
    assert "is the original itself" in narrowcast.check(original, folder, data).warnings[0]
    shutil.copy(tuned, folder / "model_quantized.onnx")
    with pytest.raises(narrowcast.ModelError, match="name the file to judge"):
        narrowcast.check(folder, folder, data)
    report = narrowcast.check(folder, folder / "model_quantized.onnx", data)
    assert report.size.ratio < 0.3 and "original itself" not in str(report.warnings)
