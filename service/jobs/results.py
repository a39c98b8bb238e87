"""What a job has produced: its trials and log so far, then its report and model."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from sqlalchemy.orm import Session
from starlette.background import BackgroundTask

from narrowcast.client.resources import JobResult, LogLine
from narrowcast.graph.signature import ModelInfo
from narrowcast.layouts import check_layout
from narrowcast.report import Report, Trial
from narrowcast.service.backend import Backend
from narrowcast.service.dependencies import TheBackend
from narrowcast.service.downloads import attachment, send_blob
from narrowcast.service.errors import ConflictError
from narrowcast.service.jobs.layouts import replace_by_layout
from narrowcast.service.jobs.ops_csv import ops_as_csv
from narrowcast.service.jobs.subject import Subject
from narrowcast.service.storage.database import storage_faults
from narrowcast.service.storage.queries import find
from narrowcast.service.storage.tables import JobRow, LogRow, ModelRow, ReportRow, TrialRow
from narrowcast.spec import Layout, Plan, Spec

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["jobs"])

_MEDIA_TYPES = {"onnx": "application/octet-stream", "zip": "application/zip"}
_FILE: dict[str, Any] = {"content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}


@router.get("/report")
def get_report(
    backend: TheBackend, job_id: str, response: Response, quote_samples: bool = False
) -> Report:
    """Samples are given by index, unless the job or this request has `quote_samples`."""
    with backend.database.read() as session:
        job = succeeded(session, job_id)
        response.headers.update(attachment(_file_name(job, "report.json")))
        return report_of(session, job, quote_samples=quote_samples)


@router.get("/plan")
def get_plan(backend: TheBackend, job_id: str, response: Response) -> Plan:
    """The recipe of each op, for `narrowcast convert`."""
    with backend.database.read() as session:
        job = succeeded(session, job_id)
        response.headers.update(attachment(_file_name(job, "plan.json")))
        return report_of(session, job).plan


@router.get("/ops.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def get_ops(backend: TheBackend, job_id: str) -> Response:
    """The report's ops, for a spreadsheet."""
    with backend.database.read() as session:
        job = succeeded(session, job_id)
        table = ops_as_csv(report_of(session, job).ops)
    return Response(table, media_type="text/csv", headers=attachment(_file_name(job, "ops.csv")))


@router.head("/model", include_in_schema=False)
@router.get("/model", response_class=Response, responses={200: _FILE, 206: _FILE})
def get_tuned_model(
    backend: TheBackend, job_id: str, request: Request, layout: Layout | None = None
) -> Response:
    """The tuned model, or a zip of its folder or files. `ETag` is its SHA-256; `Range` works.

    Another `layout` than the job's own gives a zip that is made for the request, without those.
    """
    with backend.database.read() as session:
        job = succeeded(session, job_id)
    result, spec = JobResult.model_validate(job.result), Spec.model_validate(job.spec)
    if layout not in (None, spec.layout):
        if spec.layout != "hub":
            raise ConflictError(f'job {job.id} was laid out for "{spec.layout}": ask for that')
        return _send_layout(
            backend, request, job, result, spec.model_copy(update={"layout": layout})
        )
    return send_blob(
        backend.blobs,
        request,
        sha256=result.sha256,
        size=result.size_bytes,
        name=_file_name(job, f"tuned.{result.format}"),
        media_type=_MEDIA_TYPES[result.format],
    )


@router.get("/trials")
def list_trials(backend: TheBackend, job_id: str) -> list[Trial]:
    """The plans measured so far."""
    with backend.database.read() as session:
        find(session, JobRow, job_id)
        query = sa.select(TrialRow.trial).filter_by(job_id=job_id).order_by(TrialRow.number)
        return [Trial.model_validate(trial) for trial in session.scalars(query)]


@router.get("/log")
def get_log(
    backend: TheBackend, job_id: str, after: Annotated[int, Query(ge=0, lt=2**53)] = 0
) -> list[LogLine]:
    """The log of every attempt, oldest line first."""
    with backend.database.read() as session:
        find(session, JobRow, job_id)
        query = sa.select(LogRow).where(LogRow.job_id == job_id, LogRow.number > after)
        lines = session.scalars(query.order_by(LogRow.number))
        return [LogLine.model_validate(line, from_attributes=True) for line in lines]


def _send_layout(
    backend: Backend, request: Request, job: JobRow, result: JobResult, spec: Spec
) -> Response:
    with backend.database.read() as session:
        model = session.get(ModelRow, job.model_id) if job.model_id else None
    if model is None:
        raise ConflictError(f"the model of job {job.id} was deleted, and a layout is checked by it")
    check_layout(spec, ModelInfo.model_validate(model.info))
    headers = attachment(_file_name(job, f"{spec.layout}.zip"))
    if request.method == "HEAD":
        return Response(None, 200, headers, _MEDIA_TYPES["zip"])
    with ExitStack() as stack, storage_faults():
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=request.app.state.scratch))
        backend.blobs.fetch(result.sha256, file := Path(folder, "result"))
        replace_by_layout(file, spec)
        clean_up = BackgroundTask(stack.pop_all().close)
    return FileResponse(file, 200, headers, _MEDIA_TYPES["zip"], clean_up)


def succeeded(session: Session, job_id: str) -> JobRow:
    job = find(session, JobRow, job_id)
    if job.status != "succeeded":
        remedy = "retry it" if job.finished_at else "wait until it has succeeded"
        raise ConflictError(f"job {job.id} has status {job.status}, so it has no result: {remedy}")
    return job


def report_of(session: Session, job: JobRow, *, quote_samples: bool = False) -> Report:
    """A stored report quotes its samples, for the dashboard. What may be passed on does not."""
    stored = session.get(ReportRow, job.id)
    if stored is None:
        raise ConflictError(f"job {job.id} has just been deleted")
    report = Report.model_validate(stored.report)
    return report if quote_samples or report.spec.quote_samples else report.without_quotes()


def _file_name(job: JobRow, ending: str) -> str:
    return f"{Subject.of(job).stem}.{ending}"
