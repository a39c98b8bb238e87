"""`narrowcast.tune`, with the real search."""

import gc
import tempfile
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest

from narrowcast.api import tune
from narrowcast.errors import InputError, SpecError
from tests.data.helpers import zipped
from tests.intake.models import classifier, samples, save_with_external_data

SMALLER = {"objective": "size", "metric": "relative_l2", "tolerance": 0.05}


def logits(model):
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(
        None, {"x": samples(500)["x"]}
    )[0]


def test_a_model_in_memory_is_tuned_and_leaves_nothing_behind(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    seen = []
    result = tune(classifier(), samples(), on_progress=seen.append, **SMALLER)
    first, second = (result.save(tmp_path / name)[0] for name in ("a.onnx", "b.onnx"))
    expected = logits(classifier().SerializeToString())
    assert 0 < np.linalg.norm(logits(first) - expected) / np.linalg.norm(expected) < 0.05
    assert first.read_bytes() == second.read_bytes()
    assert seen[-1].stage == "confirm"
    del result
    gc.collect()
    assert not list((tmp_path / "temporary").glob("narrowcast-*"))


def test_a_home_keeps_the_probes(tmp_path):
    reports = [tune(classifier(), samples(), home=tmp_path, **SMALLER).report for _ in range(2)]
    assert [report.reused_cache for report in reports] == [False, True]


def test_a_function_is_the_metric():
    def worst_error(output, fp32_output):
        return np.abs(output - fp32_output).max()

    options = {"objective": "size", "tolerance": 0.05, "absolute": True}
    report = tune(
        classifier(), samples(), metric=worst_error, higher_is_better=False, **options
    ).report
    (result,) = report.metrics
    assert (report.accepted, result.name, result.fp32) == (True, "worst_error", 0)
    assert 0 < result.tuned <= 0.05


def test_without_data_the_result_is_unverified():
    assert tune(classifier(), **SMALLER).report.verdict == "unverified"


def test_a_set_of_models_is_saved_side_by_side_or_as_a_zip(tmp_path):
    for name in ("a", "b"):
        (tmp_path / "set").mkdir(exist_ok=True)
        onnx.save(classifier(), tmp_path / f"set/{name}.onnx")
    feeds = [{"x": row[None]} for row in samples(80)["x"]]
    result = tune(zipped(tmp_path / "set", tmp_path / "set.zip"), feeds, **SMALLER)
    assert [file.name for file in result.save(tmp_path / "out.onnx")] == [
        "out.a.onnx",
        "out.b.onnx",
    ]
    with zipfile.ZipFile(*result.save(tmp_path / "out.zip")) as archive:
        assert archive.namelist() == ["a.onnx", "b.onnx"]


def test_saving_spares_the_model_and_its_weights(tmp_path):
    path = save_with_external_data(tmp_path / "model.onnx", "old.onnx.data")
    result = tune(path, samples(), **SMALLER)
    for name in ("model.onnx", "old.onnx.data", "old.onnx"):
        with pytest.raises(InputError, match="would overwrite the input"):
            result.save(tmp_path / name)


def test_an_unknown_option_is_named():
    with pytest.raises(SpecError, match="tolerence: there is no such option"):
        tune(classifier(), tolerence=0.1)
