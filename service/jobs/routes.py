"""Submitting, searching, tagging, cancelling and deleting jobs."""

from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from sqlalchemy.orm import Session

from narrowcast.client.resources import (
    ACTIVE_STATUSES,
    SHORT_ID_LENGTH,
    JobChange,
    JobRequest,
    JobState,
    JobStatus,
    Moment,
    Page,
)
from narrowcast.inputs.admission import Admission
from narrowcast.service.backend import Backend
from narrowcast.service.dependencies import Filter, PageSize, TheBackend
from narrowcast.service.errors import ConflictError
from narrowcast.service.jobs import lifecycle, submission
from narrowcast.service.jobs.search import is_named_like
from narrowcast.service.retention import job_expiry, retention_period
from narrowcast.service.storage.queries import delete_row, find, list_newest, set_tags
from narrowcast.service.storage.tables import JobRow
from narrowcast.service.workers.registry import load_fleet

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

IdempotencyKey = Annotated[
    str | None,
    Header(
        min_length=1,
        max_length=255,
        description="A repeated request with the same key answers with the first one's job",
    ),
]


@router.post("", status_code=202)
def create_job(
    backend: TheBackend,
    request: JobRequest,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> JobState:
    """Check that the data and options fit the model, and queue the job."""
    return _accepted(backend, submission.submit(backend, request, idempotency_key), response)


@router.post("/check")
def check_job(backend: TheBackend, request: JobRequest) -> Admission:
    """Make the checks of submission and say which metric the job would use. Queues nothing."""
    return submission.check(backend, request)


@router.get("")
def list_jobs(
    backend: TheBackend,
    status: JobStatus | None = None,
    model_id: str | None = None,
    dataset_id: str | None = None,
    name: Filter = None,
    search: Annotated[str | None, Query(min_length=1, max_length=200)] = None,
    tag: Filter = None,
    id: Annotated[str | None, Query(min_length=SHORT_ID_LENGTH)] = None,
    since: Moment | None = None,
    before: Moment | None = None,
    limit: PageSize = 50,
    cursor: str | None = None,
) -> Page[JobState]:
    """`name` is the model's, and `search` a part of it in any case. `id` may be a short id.

    The dates are of creation, by default in UTC.
    """
    filters = {"status": status, "model_id": model_id, "dataset_id": dataset_id, "model_name": name}
    filters["short_id" if id and len(id) == SHORT_ID_LENGTH else "id"] = id
    with backend.database.read() as session:
        named = [is_named_like(session, search)] if search else []
        jobs, next_cursor = list_newest(
            session, JobRow, limit, cursor, *named, tag=tag, since=since, before=before, **filters
        )
        return Page[JobState](items=_states(backend, session, jobs), next_cursor=next_cursor)


@router.get("/{job_id}")
def get_job(backend: TheBackend, job_id: str) -> JobState:
    with backend.database.read() as session:
        return _states(backend, session, [find(session, JobRow, job_id)])[0]


@router.patch("/{job_id}")
def change_job(backend: TheBackend, job_id: str, change: JobChange) -> JobState:
    """Change a job's tags."""
    with backend.database.write() as session:
        job = find(session, JobRow, job_id, lock=True)
        set_tags(session, job, change.tags_after(job.tags))
        return _states(backend, session, [job])[0]


@router.post("/{job_id}/cancel")
def cancel_job(backend: TheBackend, job_id: str) -> JobState:
    """Stop a queued or running job."""
    with backend.database.write() as session:
        job = find(session, JobRow, job_id, lock=True)
        lifecycle.cancel(session, job)
        return _states(backend, session, [job])[0]


@router.post("/{job_id}/retry", status_code=202)
def retry_job(
    backend: TheBackend, job_id: str, response: Response, idempotency_key: IdempotencyKey = None
) -> JobState:
    """Queue a failed or cancelled job's request again, as a new job."""
    return _accepted(backend, submission.retry(backend, job_id, idempotency_key), response)


@router.delete("/{job_id}", status_code=204)
def delete_job(backend: TheBackend, job_id: str) -> None:
    """Delete a finished job with its report, log and tuned model."""
    with backend.database.write() as session:
        job = find(session, JobRow, job_id, lock=True)
        if job.status in ACTIVE_STATUSES:
            raise ConflictError(f"job {job.id} is {job.status}: cancel it first")
        delete_row(session, job)
    backend.blobs.release([job.result_sha256] if job.result_sha256 else [])


def _accepted(backend: Backend, job: JobRow, response: Response) -> JobState:
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    with backend.database.read() as session:
        return _states(backend, session, [job])[0]


def _states(backend: Backend, session: Session, jobs: list[JobRow]) -> list[JobState]:
    is_active = [job.status in ACTIVE_STATUSES for job in jobs]
    fleet = load_fleet(session, backend.settings) if any(is_active) else None
    period = None if all(is_active) else retention_period(session, backend.settings)
    return [
        JobState.model_validate(job, from_attributes=True).model_copy(
            update={
                "message": fleet.message_for(job) if fleet else job.message,
                "expires_at": job_expiry(job, period),
            }
        )
        for job in jobs
    ]
