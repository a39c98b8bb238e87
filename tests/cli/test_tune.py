"""`narrowcast tune`, from its flags to its files and exit code, with the real search."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

from narrowcast.cli import main
from narrowcast.report import Plan, Report
from tests.data.helpers import write
from tests.intake.models import classifier, samples, save_with_external_data

SMALLER = "model.onnx --data data.npz --objective size --metric cosine"


@dataclass(frozen=True)
class Run:
    code: int
    out: str
    err: str


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")
    np.savez("data.npz", **samples())

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["narrowcast", "tune", *arguments.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return Run(exit_info.value.code, *capsys.readouterr())

    return run


def read_report(path="report.json"):
    return Report.model_validate_json(Path(path).read_bytes())


def test_an_accepted_model_is_written_with_its_evidence(tune):
    run = tune(f"{SMALLER} -o new/out.onnx --report report.json --report a.html --plan plan.json")
    report = read_report()
    assert (run.code, report.accepted) == (0, True)
    assert Path("new/out.onnx").stat().st_size == report.size.tuned_bytes < report.size.fp32_bytes
    assert Plan.model_validate_json(Path("plan.json").read_bytes()) == report.plan
    assert "<html" in Path("a.html").read_text(encoding="utf-8")
    assert run.out.startswith(report.summary)
    assert "confirm" in run.err


def test_no_gain_exits_with_3_and_still_writes(tune):
    run = tune(f"{SMALLER} --precisions fp32 --report report.json")
    assert (run.code, read_report().accepted) == (3, False)
    onnx.checker.check_model("model.tuned.onnx", full_check=True)


def test_json_is_all_of_standard_output_and_a_gate_can_fail(tune):
    run = tune(f"{SMALLER} --json --min-speedup 1000")
    answer = json.loads(run.out)
    assert (run.code, answer["passed"], answer["report"]["accepted"]) == (3, False, True)
    assert answer["files"] == ["model.tuned.onnx"]
    assert "below --min-speedup 1000" in run.err


def test_an_emulated_target_shows_no_latency(tune):
    run = tune("model.onnx --data data.npz --target cuda --emulate --objective coverage")
    assert "emulated, latency not measured" in run.out
    assert "the speed" not in run.out


def test_a_csv_and_a_spec_file_on_a_server(tune, server_url):
    data = samples()
    rows = np.column_stack([data["label"], data["x"]])
    header = ";".join(["Class", *(f"feature {n}" for n in range(rows.shape[1] - 1))])
    np.savetxt("data.csv", rows, delimiter=";", header=header, comments="")
    write(".", {"spec.yaml": "objective: size\ntolerance: 0.5\n"})
    run = tune(f"model.onnx --data data.csv --spec spec.yaml --server {server_url} --json")
    answer = json.loads(run.out)
    metric = answer["report"]["metrics"][0]
    assert (run.code, metric["name"], metric["fp32"], metric["tolerance"]) == (
        0,
        "accuracy",
        1,
        0.5,
    )
    assert answer["job_id"]
    assert Path("model.tuned.onnx").stat().st_size < Path("model.onnx").stat().st_size


def test_a_server_refuses_bad_input_in_the_same_words(tune, server_url):
    np.savez("wide.npz", x=np.zeros((4, 7), np.float32))
    here = tune("model.onnx --data wide.npz")
    there = tune(f"model.onnx --data wide.npz --server {server_url}")
    assert (here.code, there.code) == (2, 2)
    assert here.err.splitlines()[-1].removeprefix("error: ") in there.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx", "missing.onnx does not exist"),
        ("empty.onnx", "is empty"),
        ("cut.onnx", "truncated"),
        ("pointer.onnx", "Git LFS pointer"),
        ("data.npz", "give it as the data"),
        ("split/model.onnx", '"weights.bin", which is missing'),
        ("model.onnx --data pickled.npz", "pickled Python objects"),
        ("model.onnx --data unlabelled.npz --metric accuracy", "needs labels"),
        ("model.onnx --tolerance -1", "tolerance: Input should be greater"),
        ("model.onnx --precisions fp8", 'target "cpu" cannot run fp8'),
        ("model.onnx -o model.onnx", "would overwrite the input"),
        ("split/model.onnx -o split/../split/model.onnx", "would overwrite the input"),
        ("model.onnx --data data.npz --report data.npz", "would overwrite the input"),
        ("model.onnx -o a.json --plan a.json", "named for two results"),
        ("model.onnx -o split", "is a folder"),
        ("model.onnx --report data.npz/report.json", "data.npz is a file"),
        ("model.onnx --output out.onnx", "use -o"),
        ("model.onnx --priority 1", "add --server"),
        ("model.onnx --target cuda --emulate --min-speedup 2", "needs a measured latency"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(tune, arguments, message):
    pointer, whole = "version https://git-lfs.github.com/spec/v1", Path("model.onnx").read_bytes()
    write(".", {"empty.onnx": b"", "cut.onnx": whole[:999], "pointer.onnx": pointer})
    save_with_external_data(Path("split/model.onnx")).with_name("weights.bin").unlink()
    np.savez("pickled.npz", x=np.array([{}, {}]))
    np.savez("unlabelled.npz", x=samples()["x"])

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = files()
    run = tune(arguments)
    assert (run.code, run.out) == (2, "")
    assert message in run.err
    assert files() == before


def test_names_from_a_model_stay_text(tune):
    model = classifier()
    model.graph.output[0].name = model.graph.node[-1].output[0] = "[red]logits\x1b[2J"
    onnx.save(model, "model.onnx")
    run = tune("model.onnx --data data.npz --objective size")
    assert r"[red]logits\x1b[2J" in run.out
    assert "\x1b" not in run.out + run.err
