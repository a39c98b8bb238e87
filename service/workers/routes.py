"""Listing workers, and retiring those that will not come back."""

from dataclasses import replace

from fastapi import APIRouter

from narrowcast.client.resources import Page, WorkerState
from narrowcast.service.dependencies import PageSize, TheBackend
from narrowcast.service.errors import ConflictError
from narrowcast.service.storage.queries import find, list_newest
from narrowcast.service.storage.tables import WorkerRow
from narrowcast.service.workers.registry import describe_workers, fail_hopeless_jobs, load_fleet

router = APIRouter(prefix="/v1/workers", tags=["workers"])


@router.get("")
def list_workers(
    backend: TheBackend, limit: PageSize = 50, cursor: str | None = None
) -> Page[WorkerState]:
    with backend.database.read() as session:
        workers, next_cursor = list_newest(session, WorkerRow, limit, cursor)
        fleet = replace(load_fleet(session, backend.settings), workers=workers)
        return Page[WorkerState](items=describe_workers(session, fleet), next_cursor=next_cursor)


@router.get("/{worker_id}")
def get_worker(backend: TheBackend, worker_id: str) -> WorkerState:
    with backend.database.read() as session:
        worker = find(session, WorkerRow, worker_id)
        fleet = replace(load_fleet(session, backend.settings), workers=[worker])
        return describe_workers(session, fleet)[0]


@router.delete("/{worker_id}", status_code=204)
def delete_worker(backend: TheBackend, worker_id: str) -> None:
    """Forget a worker that is away. Queued jobs for a GPU fail if no other can run them."""
    with backend.database.write() as session:
        worker = find(session, WorkerRow, worker_id, lock=True)
        if not load_fleet(session, backend.settings).is_away(worker):
            raise ConflictError(f"worker {worker.id} is running: stop it first")
        session.delete(worker)
        fail_hopeless_jobs(session, backend.settings)
