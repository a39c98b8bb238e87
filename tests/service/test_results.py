"""Everything that can be had from one finished job, by HTTP, the client and the commands."""

import csv
import hashlib
import io
import json

import httpx
import pytest
from typer.testing import CliRunner

from narrowcast.cli import app
from narrowcast.client import Client
from narrowcast.errors import InputError
from narrowcast.report import Plan, Report
from narrowcast.spec import Spec
from tests.service.processes import run_command
from tests.service.samples import QUICK_JOB, cosine_between, write_data, write_model
from tests.service.site import problem

FORMULA = '=SUM(A1),"x"'


@pytest.fixture(scope="module")
def client(server_url):
    with Client(server_url) as client:
        yield client


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("results") / "modèle; 1.onnx", first_name=FORMULA)


@pytest.fixture(scope="module")
def job(client, original):
    model = client.upload_model(original)
    # Unlike any other test's data, or the client would reuse that upload, with its name.
    dataset = client.upload_dataset(write_data(original.with_name("data.npz"), samples=167))
    return client.wait(client.submit(model.id, dataset.id, Spec(**QUICK_JOB)).id, timeout=120)


@pytest.fixture
def http(server_url, job):
    with httpx.Client(base_url=f"{server_url}/v1/jobs/{job.id}") as http:
        yield http


@pytest.fixture
def jobs_command(server_url):
    def run(*arguments) -> str:
        command = ["jobs", *map(str, arguments), "--server", server_url]
        return CliRunner().invoke(app, command, catch_exceptions=False).stdout

    return run


def test_the_tuned_model_is_smaller_and_within_the_tolerance(client, job, original, tmp_path):
    progress = []
    [tuned] = client.download(
        job.id, tmp_path / "new" / "tuned.onnx", on_progress=lambda *p: progress.append(p)
    )
    assert progress[-1] == (tuned.stat().st_size, tuned.stat().st_size)
    assert tuned.stat().st_size < original.stat().st_size / 2
    assert cosine_between(original, tuned) > 0.99


@pytest.mark.parametrize(("flags", "code"), [([], 4), (["--accept", "unverified"], 0)])
def test_a_job_has_passed_exactly_if_its_command_exits_with_0(
    server_url, jobs_command, original, tmp_path, flags, code
):
    without_data = "--objective size --precisions int8 --metric cosine --threads 1 --json"
    command = ["tune", str(original), *without_data.split(), "-o", str(tmp_path / "tuned.onnx")]
    done = CliRunner().invoke(app, [*command, "--server", server_url, *flags])
    assert done.exit_code == code
    job_id = json.loads(done.stdout)["job_id"]
    assert ("not passed: unverified" in jobs_command("list", "--limit", 1)) == (code == 4)
    [listed] = json.loads(jobs_command("list", "--id", job_id, "--json"))
    for job in (listed, json.loads(jobs_command("show", job_id, "--json"))):
        assert (job["result"]["accepted"], job["result"]["passed"]) == (True, code == 0)


def test_a_worker_runs_a_job_in_openvino(client, job):
    spec = Spec(**QUICK_JOB, target="openvino", emulate=True)
    done = client.wait(client.submit(job.model_id, job.dataset_id, spec).id, timeout=120)
    assert (done.result.passed, done.result.emulated) == (True, False)
    assert done.result.size_ratio < 0.5
    assert client.report(done.id).requires.runtime == "OpenVINO"


def test_the_job_carries_its_reports_headline(client, job, http):
    report = client.report(job.id)
    assert (job.progress, job.result.accepted) == (1, True)
    assert (job.result.summary, job.result.size_ratio) == (report.summary, report.size.ratio)
    assert job in client.jobs(status="succeeded", model_id=job.model_id)
    assert client.trials(job.id) == report.trials != []
    assert Plan.model_validate_json(http.get("/plan").content) == report.plan
    assert report.summary in client.log(job.id)[-1].message


def test_a_download_is_named_and_hashed(http, job):
    response = http.get("/model")
    assert response.headers["ETag"] == f'"{hashlib.sha256(response.content).hexdigest()}"'
    rest = f"v1_data_{job.created_at:%Y-%m-%d}_{job.id[-6:]}"
    assert response.headers["Content-Disposition"] == (
        f'attachment; filename="mod_le-1_{rest}.tuned.onnx"; '
        f"filename*=UTF-8''mod%C3%A8le-1_{rest}.tuned.onnx"
    )
    for part in ("report", "report.html", "plan", "ops.csv"):
        assert f"mod_le-1_{rest}.{part}" in http.get(f"/{part}").headers["Content-Disposition"]
    assert int(http.head("/model").headers["Content-Length"]) == len(response.content)


def test_ranges(http):
    def get(span, **headers):
        return http.get("/model", headers={"Range": f"bytes={span}", **headers})

    whole = http.get("/model").content
    parts = {"10-19": whole[10:20], "10-": whole[10:], "-5": whole[-5:], "5-99999999": whole[5:]}
    for span, part in parts.items():
        assert (get(span).status_code, get(span).content) == (206, part)
    assert get("10-19").headers["Content-Range"] == f"bytes 10-19/{len(whole)}"
    for ignored in (get("9-1"), get("0-1,5-6"), get("x"), get("0-1", **{"If-Range": '"old"'})):
        assert (ignored.status_code, ignored.content) == (200, whole)
    assert str(len(whole)) in problem(get(f"{len(whole)}-"), 416)


def test_a_nodes_name_stays_text_in_the_csv(http):
    rows = list(csv.DictReader(io.StringIO(http.get("/ops.csv").content.decode("utf-8-sig"))))
    assert (rows[0]["name"], rows[0]["precision"]) == (f"'{FORMULA}", "int8")


def test_the_jobs_commands(jobs_command, job, tmp_path):
    assert job.id in [each["id"] for each in json.loads(jobs_command("list", "--json"))]
    assert job.model_name in jobs_command("list", "--status", "succeeded")
    shown = json.loads(jobs_command("show", job.id, "--log", "--json"))
    assert shown["report"]["summary"] in shown["log"][-1]["message"]
    assert "attempt 1 started" in jobs_command("show", job.id, "--log")
    saved = json.loads(jobs_command("download", job.id, "-o", tmp_path / "out.onnx", "--json"))
    assert saved == {"files": [str(tmp_path / "out.onnx")]}
    assert (tmp_path / "out.onnx").stat().st_size == job.result.size_bytes
    with pytest.raises(InputError, match="already succeeded"):
        jobs_command("cancel", job.id)


def test_a_name_that_a_pipe_cannot_encode_is_escaped(job, server_url):
    variables = {"PYTHONIOENCODING": "ascii", "NARROWCAST_SERVER": server_url}
    assert "mod\\xe8le" in run_command("jobs", "show", job.id, variables=variables).stdout


def test_a_report_quotes_samples_only_if_its_job_or_the_request_asks(client, job, http):
    def names(report):
        return {sample.name.split()[0] for sample in report.changed_samples}

    assert names(client.report(job.id)) == {"sample"}
    asked = Report.model_validate(http.get("/report?quote_samples=true").json())
    assert (names(asked), asked.spec) == ({"row"}, job.spec)

    spec = Spec(metric="cosine", threads=1, quote_samples=True)
    check = client.submit(job.model_id, job.dataset_id, spec, tuned_model_id=job.model_id)
    assert names(client.report(client.wait(check.id, timeout=120).id)) == {"row"}


def test_a_job_that_asks_for_emulation_says_that_it_was_emulated(client, job, jobs_command):
    spec = Spec(
        target="cuda", precisions=["fp16"], objective="coverage", metric="cosine", emulate=True
    )
    emulated = client.wait(client.submit(job.model_id, job.dataset_id, spec).id, timeout=120)
    assert (emulated.result.emulated, emulated.result.speedup) == (True, None)
    assert "emulated, latency not measured" in jobs_command("list", "--limit", 1)
