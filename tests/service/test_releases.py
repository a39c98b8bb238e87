"""What each release wrote still opens, and its client still works."""

import json
import os
import subprocess
import sys

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

import narrowcast
from narrowcast.cli import app
from narrowcast.service.storage.tables import BlobRow
from tests.service import releases
from tests.service.processes import environment
from tests.service.s3 import open_bucket
from tests.service.samples import QUICK_JOB, build_model, cosine_between, write_data, write_model
from tests.service.test_schema import assert_matches_the_code
from tests.service.test_uploads import read_in_this_process

every_release = pytest.mark.parametrize(
    "release", sorted(releases.FOLDER.iterdir()), ids=lambda path: path.name
)
DRIVE_THE_SERVER = """
import sys
import narrowcast
from narrowcast.cli import main

assert "library.zip" in narrowcast.__file__
url = sys.argv[1]
sys.argv[1:] = f"tune model.onnx --data data.npz --objective size --json --server {url}".split()
try:
    main()
except SystemExit as ending:
    assert not ending.code
with narrowcast.Client(url) as client:
    job, *_ = client.jobs()
    assert client.upload_model("model.onnx").id == job.model_id
    assert client.wait(job.id).result.accepted
    assert client.trials(job.id) == client.report(job.id).trials != []
    client.download(job.id, "tuned.onnx")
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
    done = CliRunner().invoke(app, ["convert", *map(str, (model, *options))])
    assert json.loads(done.stdout)["lowered_ops"] == 2
    assert 0.99 < cosine_between(model, tuned) < 1


@pytest.fixture
def upgrade(open_site, release, tmp_path, monkeypatch):
    """Serve the release's database, check what it held, and start a worker on its queued job."""
    read_in_this_process(monkeypatch, tmp_path)

    def upgrade(**settings):
        key = releases.restore(release, tmp_path / "home", settings.get("database_url"))
        monkeypatch.setenv("NARROWCAST_API_KEY", key)
        site = open_site(require_keys=True, **settings).serve()
        assert_matches_the_code(site)
        with narrowcast.Client(site.url) as client:
            queued = assert_jobs_are_kept(client, tmp_path / "kept")
        site.start_worker(variables={k: v for k, v in os.environ.items() if k.startswith("AWS_")})
        return site, queued

    return upgrade


def assert_jobs_are_kept(client, folder) -> str:
    jobs = {job.status: job for job in client.jobs()}
    assert set(jobs) == {"queued", "cancelled", "failed", "succeeded"}
    done, queued = jobs["succeeded"], jobs["queued"]
    assert client.trials(done.id) == client.report(done.id).trials
    assert_is_tuned(client, done.id, folder)
    [model] = client.uploads("models", name=done.model_name)
    assert (model.version, model.tags, done.model_version) == (1, [], 1)
    assert done.result.loss == client.report(done.id).metrics[0].loss > 0
    assert list(client.jobs(name=model.name, id=done.id[-6:], since=model.created_at)) == [done]
    assert client.tag("jobs", done.id, add="kept") == ["kept"]
    retrained = write_model(folder / model.name, width=releases.WIDTH, seed=1)
    assert client.upload_model(retrained).version == 2
    assert client.cancel(client.retry(jobs["cancelled"].id).id).parent_id == jobs["cancelled"].id

    request = queued.model_id, queued.dataset_id, narrowcast.Spec(**QUICK_JOB, seed=1)
    assert client.submit(*request, idempotency_key="waiting").id == queued.id
    return queued.id


def assert_is_tuned(client, job_id, folder) -> None:
    assert client.wait(job_id, timeout=120).result.accepted
    [tuned] = client.download(job_id, folder / f"{job_id}.onnx")
    original = build_model(width=releases.WIDTH).SerializeToString()
    assert 0.99 < cosine_between(original, tuned, width=releases.WIDTH) < 1


@every_release
def test_its_postgresql_database_goes_on_with_new_files_in_s3(upgrade, postgres, tmp_path):
    with open_bucket() as bucket:
        site, queued = upgrade(database_url=postgres.create_database(), blob_url=bucket)
        with narrowcast.Client(site.url) as client:
            assert_is_tuned(client, queued, tmp_path)
            job = client.job(queued)
        with site.database.read() as session:
            stored = session.scalar(sa.select(BlobRow).filter_by(sha256=job.result.sha256))
            assert stored.location == "s3"


@every_release
def test_its_sqlite_database_and_its_client_go_on(upgrade, release, inputs, tmp_path):
    site, queued = upgrade()
    variables = {
        "PYTHONPATH": str(release / "library.zip"),
        "ORT_DISABLE_TELEMETRY": "1",
        "NARROWCAST_API_KEY": os.environ["NARROWCAST_API_KEY"],
    }
    done = subprocess.run(
        [sys.executable, "-c", DRIVE_THE_SERVER, site.url],
        cwd=tmp_path,
        env=environment(variables),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["passed"]
    assert 0.99 < cosine_between(inputs[0], tmp_path / "tuned.onnx") < 1
    with narrowcast.Client(site.url) as client:
        assert_is_tuned(client, queued, tmp_path)
