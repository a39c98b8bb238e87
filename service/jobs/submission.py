"""Checks a request for a job, and queues it exactly once."""

import hashlib

import sqlalchemy as sa
from sqlalchemy.orm import Session

from narrowcast.client.resources import SHORT_ID_LENGTH, JobRequest, checked_name
from narrowcast.data.summary import DatasetInfo
from narrowcast.errors import ModelError, SpecError
from narrowcast.errors.wording import shape_text
from narrowcast.graph.pairing import pair_members
from narrowcast.graph.signature import ModelInfo
from narrowcast.inputs.admission import Admission, check_job
from narrowcast.service.backend import Backend
from narrowcast.service.errors import ConflictError, QueueFullError
from narrowcast.service.jobs.lifecycle import note
from narrowcast.service.jobs.results import report_of, succeeded
from narrowcast.service.storage.columns import new_id
from narrowcast.service.storage.database import now, take_turn
from narrowcast.service.storage.queries import find, set_tags
from narrowcast.service.storage.tables import DatasetRow, JobRow, ModelRow
from narrowcast.service.uploads.queries import NAMING, file_under, keep, mark_used
from narrowcast.service.workers.registry import load_fleet
from narrowcast.spec import Spec
from narrowcast.spec.requests import parse_spec


def check(backend: Backend, request: JobRequest) -> Admission:
    with backend.database.read() as session:
        return _admit(backend, session, request)[1]


def submit(
    backend: Backend, request: JobRequest, key: str | None, retried_id: str | None = None
) -> JobRow:
    """Requests with the same idempotency `key` share one job."""
    # Without defaults, so that a release which adds an option still knows a repeated request.
    content = f"{retried_id} {request.model_dump_json(exclude_defaults=True)}"
    fingerprint = hashlib.sha256(content.encode()).hexdigest()
    with backend.database.write() as session:
        take_turn(session, NAMING)
        if key and (earlier := session.scalar(sa.select(JobRow).filter_by(idempotency_key=key))):
            if earlier.request_sha256 != fingerprint:
                raise SpecError(
                    f"this Idempotency-Key made job {earlier.id} from a different request: "
                    "use a new key for a new job"
                )
            return earlier
        mark_used(session, ModelRow, ModelRow.id.in_([request.model_id, request.tuned_model_id]))
        mark_used(session, DatasetRow, DatasetRow.id == request.dataset_id)
        job, _ = _admit(backend, session, _file_uploads(session, request))
        _check_room(session, backend.settings.max_queued_jobs)
        job.idempotency_key, job.request_sha256 = key, fingerprint
        job.parent_id = request.parent_id or retried_id or job.from_job_id
        session.add(job)
        session.flush()
        set_tags(session, job, request.tags)
        for pool in load_fleet(session, backend.settings).pools_for(job):
            backend.queue.offer(session, job, pool)
        note(session, job, f"queued: {job.model_name} for {job.target}")
        return job


def retry(backend: Backend, job_id: str, idempotency_key: str | None) -> JobRow:
    """A retry is a new job: the old one stays final, with its error and its log."""
    with backend.database.read() as session:
        job = find(session, JobRow, job_id)
    if job.status not in ("failed", "cancelled"):
        raise ConflictError(
            f"job {job.id} has status {job.status}: only a failed or cancelled job can be retried"
        )
    uploads = (job.dataset_name, job.dataset_id), (job.tuned_model_name, job.tuned_model_id)
    if job.model_id is None or any(name is not None and id is None for name, id in uploads):
        raise ConflictError(
            f"the model or dataset of job {job.id} was deleted: upload it and submit a new job"
        )
    request = JobRequest(
        **job.spec,
        model_id=job.model_id,
        dataset_id=job.dataset_id,
        tuned_model_id=job.tuned_model_id,
        priority=job.priority,
        device=job.device,
        tags=job.tags,
    )
    return submit(backend, request, idempotency_key, retried_id=job.id)


def _file_uploads(session: Session, request: JobRequest) -> JobRequest:
    """Give the job's uploads their names and versions. A refusal rolls this back with the job."""
    model = find(session, ModelRow, request.model_id)
    original = file_under(session, model, request.model_name or model.name)
    ids = {"model_id": original.id}
    if request.dataset_id:
        keep(session, find(session, DatasetRow, request.dataset_id))
    if request.tuned_model_id:
        tuned = find(session, ModelRow, request.tuned_model_id)
        name = checked_name(tuned.name, original.name) if tuned.is_draft else tuned.name
        ids["tuned_model_id"] = file_under(session, tuned, name).id
    return request.model_copy(update=ids)


def _admit(backend: Backend, session: Session, request: JobRequest) -> tuple[JobRow, Admission]:
    model = find(session, ModelRow, request.model_id)
    dataset = find(session, DatasetRow, request.dataset_id) if request.dataset_id else None
    tuned = find(session, ModelRow, request.tuned_model_id) if request.tuned_model_id else None
    spec = request.spec.for_check(has_data=bool(dataset)) if tuned else _with_plan(session, request)
    admission = check_job(
        info := ModelInfo.model_validate(model.info),
        DatasetInfo.model_validate(dataset.info) if dataset else None,
        spec,
        ModelInfo.model_validate(tuned.info) if tuned else None,
    )
    if tuned:
        _check_output_shapes(*(ModelInfo.model_validate(each.info) for each in (model, tuned)))
    if request.parent_id is not None:
        find(session, JobRow, request.parent_id)
    job_id = new_id(at=(created_at := now(session)))
    job = JobRow(
        id=job_id,
        short_id=job_id[-SHORT_ID_LENGTH:],
        model_id=model.id,
        model_name=model.name,
        model_version=model.version,
        dataset_id=dataset.id if dataset else None,
        dataset_name=dataset.name if dataset else None,
        tuned_model_id=tuned.id if tuned else None,
        tuned_model_name=tuned.name if tuned else None,
        from_job_id=None if tuned else request.from_job_id,
        spec=spec.model_dump(mode="json"),
        target=spec.target,
        needs_export=info.is_checkpoint,
        priority=request.priority,
        device=request.device,
        created_at=created_at,
    )
    load_fleet(session, backend.settings).check_device(job)
    return job, admission


def _check_output_shapes(original: ModelInfo, tuned: ModelInfo) -> None:
    """Only ranks and fixed sizes count, since tools name a free axis as they like, or fix it."""
    pairs = pair_members(original, tuned)
    shapes = {(each.name, out.name): out.shape for each in tuned.members for out in each.outputs}
    for member in original.members:
        for output in member.outputs:
            wanted, found = output.shape, shapes[pairs[member.name], output.name]
            if wanted is None or found is None:
                continue
            if len(wanted) != len(found) or any(
                isinstance(a, int) and isinstance(b, int) and a != b
                for a, b in zip(wanted, found, strict=True)
            ):
                raise ModelError(
                    f'the output "{output.name}" is {shape_text(wanted)} in the original but '
                    f"{shape_text(found)} in the tuned model: give two versions of one model"
                )


def _with_plan(session: Session, request: JobRequest) -> Spec:
    """The job gets a copy of the earlier one's plan, so that one may be deleted meanwhile."""
    if request.from_job_id is None:
        return request.spec
    if request.from_plan is not None:
        raise SpecError("from_job_id and from_plan contradict each other: give one")
    earlier = succeeded(session, request.from_job_id)
    if earlier.is_check:
        raise SpecError(f"job {earlier.id} is a check, so it has no plan: name a job that tuned")
    given = request.model_dump(include={*Spec.model_fields}, exclude_unset=True)
    return parse_spec(given | {"from_plan": report_of(session, earlier).plan})


def _check_room(session: Session, limit: int) -> None:
    queued = session.execute(sa.select(sa.func.count()).where(JobRow.status == "queued"))
    if queued.scalar_one() >= limit:
        raise QueueFullError(
            f"the queue is at its limit of {limit} jobs: wait, cancel some, "
            "or raise NARROWCAST_MAX_QUEUED_JOBS",
            headers={"Retry-After": "30"},
        )
