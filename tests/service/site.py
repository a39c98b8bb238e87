"""One test's installation: a database, the API on a real socket, and workers on demand."""

import threading
from contextlib import ExitStack
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import httpx
import sqlalchemy as sa

from narrowcast.data.inspect import inspect_dataset
from narrowcast.graph.inspect import inspect_model
from narrowcast.service.backend import open_backend
from narrowcast.service.server import open_server
from narrowcast.service.settings import Settings
from narrowcast.service.storage.blobs import HashedFile
from narrowcast.service.storage.database import now
from narrowcast.service.storage.schema import migrate
from narrowcast.service.storage.tables import DatasetRow, ModelRow, WorkerRow
from narrowcast.service.workers import registry
from tests.service.processes import Worker, wait_for
from tests.service.samples import QUICK_JOB, write_data, write_model


class Site:
    def __init__(self, folder: Path, **options) -> None:
        self.folder, self._options, self._stack = folder, options, ExitStack()
        self.settings = Settings(home=folder / "home", **options)
        migrate(self.settings)
        self.backend = self._stack.enter_context(open_backend(self.settings))
        self.database = self.backend.database

    def serve(self) -> "Site":
        server = self._stack.enter_context(open_server(self.settings, "127.0.0.1", 0))
        thread = threading.Thread(target=server.run)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(server.stop)
        self.url = server.url
        self.http = self._stack.enter_context(httpx.Client(base_url=server.url, timeout=120))
        return self

    def start_worker(self, *options: str, home="worker", variables=None, **settings) -> Worker:
        """With a folder of its own, as on another machine."""
        chosen = self._options | {"database_url": self.database.url} | settings
        variables = {f"NARROWCAST_{k.upper()}": str(v) for k, v in chosen.items()} | (
            variables or {}
        )
        return self._stack.enter_context(Worker(self.folder / home, *options, variables=variables))

    def register_worker(self, worker_id: str, *, gone=False, **traits) -> WorkerRow:
        """A worker's record without its process, for hardware that this machine lacks."""
        usual = {"device": "cpu", "hardware": "Some CPU", "labels": [], "targets": ["cpu"]}
        row = WorkerRow(id=worker_id, host="box", memory_bytes=1, version="1", **usual | traits)
        with self.database.write() as session:
            registry.check_in(session, row, gone=gone)
        return row

    def store(self, path: Path) -> str:
        """What an upload does, less the second that its subprocess takes."""
        is_model = path.suffix == ".onnx"
        table, inspect = (ModelRow, inspect_model) if is_model else (DatasetRow, inspect_dataset)
        file, info = HashedFile.of(path), inspect(path).model_dump(mode="json")
        row = table(name=path.name, sha256=file.sha256, size_bytes=file.size_bytes, info=info)
        row.file_name = path.name

        def link(session):
            row.created_at = now(session)
            session.add(row)

        self.backend.blobs.put(file, link)
        return row.id

    def store_inputs(self, **options) -> dict[str, str]:
        return {
            "model_id": self.store(write_model(self.folder / "model.onnx", **options)),
            "dataset_id": self.store(write_data(self.folder / "data.npz", **options)),
        }

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The ids of the sample model and data."""
        return self.store_inputs()

    def upload(self, collection: str, content: bytes, name: str = "upload") -> httpx.Response:
        return self.http.post(f"/v1/{collection}", files={"file": (name, content)})

    def post_job(self, *, headers=None, **options) -> httpx.Response:
        return self.http.post("/v1/jobs", json=self.inputs | QUICK_JOB | options, headers=headers)

    def submit(self, **options) -> str:
        response = self.post_job(**options)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def get(self, path: str, **query):
        response = self.http.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def job(self, job_id: str) -> dict:
        return self.get(f"/v1/jobs/{job_id}")

    def ended(self, job_id: str) -> dict:
        wait_for(lambda: self.job(job_id)["finished_at"])
        return self.job(job_id)

    def log(self, job_id: str) -> list[str]:
        return [line["message"] for line in self.get(f"/v1/jobs/{job_id}/log")]

    def make_older(self, *tables, days: float) -> None:
        with self.database.write() as session:
            for row in [row for table in tables for row in session.scalars(sa.select(table))]:
                for name in ("created_at", "used_at", "finished_at"):
                    if time := getattr(row, name, None):
                        setattr(row, name, time - timedelta(days=days))

    def count(self, table) -> int:
        with self.database.read() as session:
            return session.scalar(sa.select(sa.func.count()).select_from(table))

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        self._stack.close()


def problem(response: httpx.Response, status: int) -> str:
    """The detail of what must be a problem document with this status."""
    assert response.status_code == status, response.text
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()["detail"]
