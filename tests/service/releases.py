"""Each release's data and library. `python -m tests.service.releases` saves this release's."""

import subprocess
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import narrowcast
from tests.service.postgres import Postgres, find_programs
from tests.service.processes import run_command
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
    """A job in each state that a stopped installation can hold, and a key."""
    site.inputs, worker = site.store_inputs(width=WIDTH), site.start_worker()
    site.ended(site.submit())
    unmatched = site.submit(rules=[{"name": "absent", "precisions": ["fp32"]}])
    site.ended(unmatched)
    worker.stop()
    site.http.post(f"/v1/jobs/{site.submit(dataset_id=None)}/cancel")
    site.submit(seed=1, headers={"Idempotency-Key": "waiting"})
    variables = {"NARROWCAST_DATABASE_URL": site.settings.database_url or ""}
    created = run_command("keys", "create", "--home", site.settings.home, variables=variables)
    (site.settings.home / KEY).write_text(created.stdout.strip())


def _save(destination: Path, database_url: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with Site(Path(folder), database_url=database_url).serve() as site:
            _fill(site)
        home = site.settings.home
        if database_url:
            _run("pg_dump", "--no-owner", "--file", home / DUMP, database_url)
        with zipfile.ZipFile(destination, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in home.iterdir():
                if file.suffix in (".db", ".sql", ".txt"):
                    archive.write(file, file.name)


def save_files(release: Path) -> None:
    """A report with its plan, and the library, whose client must go on working."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = write_model(Path(folder, "model.onnx")), write_data(Path(folder, "data.npz"))
        report = narrowcast.tune(*inputs, **QUICK_JOB).report
    (release / "report.json").write_text(report.model_dump_json() + "\n")
    (release / "plan.json").write_text(report.plan.model_dump_json() + "\n")
    package = Path(narrowcast.__file__).parent
    with zipfile.ZipFile(release / "library.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(package.rglob("*.py")):  # this leaves out the linked folders
            archive.write(file, file.relative_to(package.parent))


def _run(program: str, *arguments) -> None:
    subprocess.run([find_programs() / program, *arguments], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    release = FOLDER / version("narrowcast")
    release.mkdir(parents=True, exist_ok=True)
    save_files(release)
    _save(release / "sqlite.zip", None)
    with Postgres() as postgres:
        _save(release / "postgresql.zip", postgres.create_database())
