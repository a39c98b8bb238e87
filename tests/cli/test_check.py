import json

import pytest

from tests.service.samples import write_data, write_model

JOB = "--data data.npz --home home --metric cosine"


@pytest.fixture(autouse=True)
def files(tmp_path):
    write_model(tmp_path / "model.onnx")
    write_model(tmp_path / "other.onnx", seed=1)
    write_data(tmp_path / "data.npz")


def test_a_tuned_model_is_checked_and_its_report_starts_the_next_job(command, tmp_path):
    (tmp_path / "spec.yaml").write_text("objective: size\nprecisions: int8")
    tuned = json.loads(command(f"tune model.onnx {JOB} --spec spec.yaml --report r.json --json"))
    checked = json.loads(
        command(f"check model.onnx model.tuned.onnx {JOB} --spec spec.yaml --json")
    )
    assert checked.keys() == tuned.keys() and checked["report"].keys() == tuned["report"].keys()
    assert checked["passed"] and checked["report"]["size"] == tuned["report"]["size"]

    out = command(f"tune other.onnx {JOB} --spec spec.yaml --from-plan r.json")
    assert "The given plan holds." in out


def test_exit_codes(command, tmp_path):
    command(f"check model.onnx other.onnx {JOB} --report report.html", 3)
    assert "over the tolerance" in (tmp_path / "report.html").read_text()
    assert "does not exist" in command(f"check model.onnx missing.onnx {JOB}", 2)
    assert "--data" in command("check model.onnx other.onnx", 2)
    assert "input" in command(f"check model.onnx other.onnx {JOB} --report other.onnx", 2)
    assert "add --server" in command(f"tune model.onnx {JOB} --from-job abc", 2)


def test_a_bound_that_says_nothing_is_put_in_words(command, tmp_path):
    write_data(tmp_path / "few.npz", samples=4)
    check = "check model.onnx model.onnx --home home --metric agreement --accept likely --data"
    assert "loss 0 (too few samples to bound it)" in command(f"{check} few.npz")
    assert "loss 0 (at most 0.01" in command(f"{check} data.npz")
