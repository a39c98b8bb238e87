"""What each release stored still opens."""

import json
import os
from importlib.metadata import version

import pytest
import sqlalchemy as sa
import yaml
from typer.testing import CliRunner

import narrowcast
from narrowcast.cli import app
from narrowcast.service.storage.tables import BlobRow
from tests.service import releases
from tests.service.s3 import open_bucket
from tests.service.samples import QUICK_JOB, build_model, cosine_between, write_data, write_model
from tests.service.test_schema import assert_matches_the_code
from tests.service.test_uploads import read_in_this_process

pytestmark = pytest.mark.slow

every_release = pytest.mark.parametrize(
    "release", sorted(releases.FOLDER.iterdir()), ids=lambda path: path.name
)


@pytest.fixture
def inputs(tmp_path):
    return write_model(tmp_path / "model.onnx"), write_data(tmp_path / "data.npz")


def assert_kept(old, new):
    if isinstance(old, dict):
        for name in old.keys() - {"require_device"}:  # what it asked for now always holds
            assert_kept(old[name], new[name])
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            assert_kept(*pair)
    else:
        assert old == new


def test_the_command_prints_the_installed_version():
    done = CliRunner().invoke(app, ["--version"])
    assert (done.exit_code, done.stdout) == (0, f"narrowcast {version('narrowcast')}\n")


def test_what_a_release_stored_is_never_overwritten(tmp_path):
    (tmp_path / "report.json").write_text("kept")
    with pytest.raises(SystemExit, match="must never change"):
        releases.save(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


@every_release
def test_its_report_opens_whole(release):
    text = (release / "report.json").read_text()
    assert_kept(
        json.loads(text), narrowcast.Report.model_validate_json(text).model_dump(mode="json")
    )


@pytest.mark.parametrize(
    "spec", sorted(releases.FOLDER.glob("*/spec.yaml")), ids=lambda path: path.parent.name
)
def test_its_spec_file_tunes(spec, inputs, tmp_path):
    model, data = inputs
    tuned = tmp_path / "tuned.onnx"
    options = "--data", data, "--spec", spec, "-o", tuned, "--home", tmp_path, "--json"
    done = CliRunner().invoke(app, ["tune", *map(str, (model, *options))])
    assert done.exit_code == 0
    assert_kept(yaml.safe_load(spec.read_text()), json.loads(done.stdout)["report"]["spec"])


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
        site = open_site(**settings).serve()
        assert_matches_the_code(site)
        with narrowcast.Client(site.url) as client:
            queued = assert_jobs_are_kept(client, tmp_path / "kept")
        site.start_worker(variables={k: v for k, v in os.environ.items() if k.startswith("AWS_")})
        return site, queued

    return upgrade


def assert_jobs_are_kept(client, folder) -> str:
    jobs = {job.status: job for job in client.jobs() if not job.tags}
    assert set(jobs) == {"queued", "cancelled", "failed", "succeeded"}
    done, queued = jobs["succeeded"], jobs["queued"]
    assert client.trials(done.id) == client.report(done.id).trials
    assert_is_tuned(client, done.id, folder)
    assert (done.spec.batch_size, queued.spec.batch_size) == (1, None)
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
    assert client.wait(job_id, timeout=120).result.passed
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
def test_its_sqlite_database_goes_on(upgrade, tmp_path):
    site, queued = upgrade()
    with narrowcast.Client(site.url) as client:
        assert_is_tuned(client, queued, tmp_path)
        for job in client.jobs(tag="emulate"):
            assert client.wait(job.id, timeout=120).result.emulated


def test_the_jobs_of_117f1d6_follow_todays_rules(open_site, database, tmp_path):
    """Its databases also hold jobs for a GPU, which it emulated unless they had require_device."""
    key = releases.restore(
        releases.FOLDER / "117f1d6", tmp_path / "home", database.get("database_url")
    )
    site = open_site(**database).serve()
    with narrowcast.Client(site.url, api_key=key) as client:
        jobs = {job.tags[0]: job for job in client.jobs() if job.tags}
        [tuned] = client.uploads("models", tag="released")
        assert jobs["check"].tuned_model_id == tuned.id
        assert client.job(jobs["retry"].parent_id).status == "cancelled"
        for tag, passed in {"check": True, "unverified": False}.items():
            assert (jobs[tag].result.accepted, jobs[tag].result.passed) == (True, passed)
        report = client.report(jobs["emulated"].id)
        assert (report.emulated, report.confidence) == (True, 0.9)
        assert jobs["emulated"].result.passed == report.passed

        for tag in ("gpu", "require-device", "emulate-and-confirm"):
            assert (jobs[tag].status, jobs[tag].error_code) == ("failed", "device")
            assert "narrowcast worker --device cuda:0" in jobs[tag].error
        assert jobs["emulate"].message.startswith("waiting for a CPU worker")
