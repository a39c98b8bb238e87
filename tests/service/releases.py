"""What each release stored. `python -m tests.service.releases` adds the current commit's."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import yaml

import narrowcast
from tests.service.postgres import Postgres, find_programs
from tests.service.processes import run_command
from tests.service.receiver import SECRET, deaf_address
from tests.service.samples import QUICK_JOB, write_data, write_model
from tests.service.site import Site

FOLDER = Path(__file__).with_name("released")
DUMP, KEY = "postgresql.sql", "api-key.txt"
WIDTH = 48


def restore(release: Path, home: Path, database_url: str | None) -> str:
    """Put a release's database in place, and return an API key that it holds."""
    kind = "postgresql" if database_url else "sqlite"
    with zipfile.ZipFile(release / f"{kind}.zip") as archive:
        archive.extractall(home)
    if database_url:
        _run("psql", "--set=ON_ERROR_STOP=1", "--file", home / DUMP, database_url)
    return (home / KEY).read_text()


def _fill(site: Site) -> None:
    """A job in each state that a stopped installation can hold, unsent notices, and a key."""
    site.inputs, worker = site.store_inputs(width=WIDTH), site.start_worker()
    site.ended(done := site.submit())
    unmatched = site.submit(rules=[{"name": "absent", "precisions": ["fp32"]}])
    site.ended(unmatched)
    tuned = site.folder / "tuned.onnx"
    tuned.write_bytes(site.http.get(f"/v1/jobs/{done}/model").content)
    site.http.patch(f"/v1/models/{(tuned_id := site.store(tuned))}", json={"tags": ["released"]})
    site.ended(site.submit(tuned_model_id=tuned_id, tags=["check"]))
    site.ended(site.submit(dataset_id=None, tags=["unverified"]))
    worker.stop()
    site.http.post(f"/v1/jobs/{(cancelled := site.submit(dataset_id=None))}/cancel")
    again = site.http.post(f"/v1/jobs/{cancelled}/retry").json()["id"]
    site.http.patch(f"/v1/jobs/{again}", json={"tags": ["retry"]})
    site.http.post(f"/v1/jobs/{again}/cancel")
    site.submit(seed=1, headers={"Idempotency-Key": "waiting"})
    variables = {"NARROWCAST_DATABASE_URL": site.settings.database_url or ""}
    created = run_command("keys", "create", "--home", site.settings.home, variables=variables)
    (site.settings.home / KEY).write_text(created.stdout.strip())


def _save(destination: Path, database_url: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder, deaf_address() as receiver:
        hook = {"webhook_urls": receiver, "webhook_secrets": SECRET}
        with Site(Path(folder), database_url=database_url, **hook).serve() as site:
            _fill(site)
        home = site.settings.home
        if database_url:
            _run("pg_dump", "--no-owner", "--file", home / DUMP, database_url)
        with zipfile.ZipFile(destination, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in home.iterdir():
                if file.suffix in (".db", ".sql", ".txt"):
                    archive.write(file, file.name)


def _save_files(release: Path) -> None:
    """A report, with its plan and its options."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = write_model(Path(folder, "model.onnx")), write_data(Path(folder, "data.npz"))
        report = narrowcast.tune(*inputs, **QUICK_JOB).report
    (release / "report.json").write_text(report.model_dump_json() + "\n")
    (release / "plan.json").write_text(report.plan.model_dump_json() + "\n")
    (release / "spec.yaml").write_text(yaml.safe_dump(report.spec.model_dump(mode="json")))


def _run(program: str, *arguments) -> None:
    subprocess.run([find_programs() / program, *arguments], check=True, stdout=subprocess.DEVNULL)


def save(release: Path) -> None:
    if release.exists():
        sys.exit(f"{release} exists, and what a release stored must never change: commit first")
    release.mkdir()
    _save_files(release)
    _save(release / "sqlite.zip", None)
    with Postgres() as postgres:
        _save(release / "postgresql.zip", postgres.create_database())


if __name__ == "__main__":
    # Several commits share a version.
    command = ["git", "-C", Path(narrowcast.__file__).parent, "rev-parse", "--short=7", "HEAD"]
    save(FOLDER / subprocess.check_output(command, text=True).strip())
