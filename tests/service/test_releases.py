"""What each release wrote still opens, and its client still works. Databases: test_schema.py."""

import json
import subprocess
import sys

import pytest

import narrowcast
from tests.service import releases
from tests.service.processes import environment, run_command
from tests.service.samples import QUICK_JOB, cosine_between, write_data, write_model

every_release = pytest.mark.parametrize(
    "release", sorted(releases.FOLDER.iterdir()), ids=lambda path: path.name
)
DRIVE_THE_SERVER = f"""
import sys
import narrowcast
from narrowcast.cli import main

assert "library.zip" in narrowcast.__file__
with narrowcast.Client(sys.argv[1]) as client:
    model, data = client.upload_model("model.onnx"), client.upload_dataset("data.npz")
    spec = narrowcast.Spec(**{QUICK_JOB})
    job = client.wait(client.submit(model.id, data.id, spec).id, timeout=120)
    assert job.result.accepted and job.id in [each.id for each in client.jobs()]
    assert client.trials(job.id) == client.report(job.id).trials != []
    client.download(job.id, "tuned.onnx")
arguments = f"tune model.onnx --data data.npz --objective size --json --server {{sys.argv[1]}}"
sys.argv[1:] = arguments.split()
main()
"""


@pytest.fixture
def inputs(tmp_path):
    return write_model(tmp_path / "model.onnx"), write_data(tmp_path / "data.npz")


@every_release
def test_its_report_opens_whole(release):
    def assert_kept(old, new):
        if isinstance(old, dict):
            for name in old:
                assert_kept(old[name], new[name])
        elif isinstance(old, list):
            for pair in zip(old, new, strict=True):
                assert_kept(*pair)
        else:
            assert old == new

    text = (release / "report.json").read_text()
    assert_kept(
        json.loads(text), narrowcast.Report.model_validate_json(text).model_dump(mode="json")
    )


@every_release
@pytest.mark.parametrize("name", ["plan.json", "report.json"])
def test_its_plan_applies(release, name, inputs, tmp_path):
    model, data = inputs
    tuned = tmp_path / "tuned.onnx"
    options = "--data", data, "--plan", release / name, "-o", tuned, "--home", tmp_path, "--json"
    done = run_command("convert", model, *options)
    assert json.loads(done.stdout)["lowered_ops"] == 2
    assert 0.99 < cosine_between(model, tuned) < 1


@every_release
def test_its_client_drives_this_server(release, inputs, local_site, tmp_path):
    local_site.start_worker()
    command = [sys.executable, "-c", DRIVE_THE_SERVER, local_site.url]
    variables = environment(
        {"PYTHONPATH": str(release / "library.zip"), "ORT_DISABLE_TELEMETRY": "1"}
    )
    done = subprocess.run(
        command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["passed"]
    assert 0.99 < cosine_between(inputs[0], tmp_path / "tuned.onnx") < 1
