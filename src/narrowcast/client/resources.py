"""What the HTTP API sends and receives: one definition for the server and the client."""

import re
from datetime import UTC, datetime
from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from narrowcast.data.summary import DatasetInfo
from narrowcast.errors import LimitError
from narrowcast.graph.signature import ModelInfo
from narrowcast.report import Stage, Verdict
from narrowcast.spec import Spec, TargetName
from narrowcast.spec.options import option
from narrowcast.spec.requests import check_size

JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ErrorCode = Literal[
    "bad_input", "device", "memory", "time", "crash", "storage", "workers_lost", "internal"
]
Access = Literal["read-only", "read-write"]
WorkerStatus = Literal["idle", "busy", "away"]
Identifier = Annotated[str, Field(min_length=1, max_length=64)]

ACTIVE_STATUSES: tuple[JobStatus, ...] = ("queued", "running")
MAX_PRIORITY = 100
MAX_TAGS = 32
_MOST_REQUEST_BYTES = 2**20
SHORT_ID_LENGTH = 6
"""Ids start with their time, so a short id is the end of one."""

Item = TypeVar("Item")


def _check_name(name: str) -> str:
    if not name.isprintable() or name != name.strip():
        raise ValueError("a name must be printable, without spaces at its ends")
    return name


def _check_tag(tag: str) -> str:
    if not re.fullmatch(r"[\w.:=/+-]{1,64}", tag):
        raise ValueError("a tag must be 1 to 64 letters, digits or characters of _.:=/+-")
    return tag


def _read_moment(given: object) -> datetime:
    """Pydantic would take 20260131 for seconds since 1970, and so match every job."""
    try:
        moment = datetime.fromisoformat(str(given))
    except ValueError:
        raise ValueError("expected a date or time such as 2026-01-31 or 2026-01-31T22:00") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


Name = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_check_name)]
Tag = Annotated[str, AfterValidator(_check_tag)]
Tags = Annotated[list[Tag], Field(max_length=MAX_TAGS)]
Moment = Annotated[datetime, BeforeValidator(_read_moment)]
Expiry = Annotated[datetime | None, Field(description="When retention will delete it, if ever")]


def checked_name(file_name: str, original: str) -> str:
    """Return a name for a model that is checked, which keeps it out of its original's versions."""
    return f"{file_name:.95} for {original:.100}".strip()


class _Resource(BaseModel):
    model_config = ConfigDict(frozen=True)


class Page(_Resource, Generic[Item]):
    """Part of a collection, newest first."""

    items: list[Item]
    next_cursor: str | None = Field(description="Pass as `cursor` for the next page; null at last")


class Upload(_Resource):
    """A stored file."""

    id: str
    name: str = Field(description="The file's name, unless another was given")
    version: int = Field(1, description="Counts the uploads under this name. A draft has 0")
    tags: list[str] = []
    sha256: str
    size_bytes: int
    created_at: datetime


class StoredModel(Upload):
    info: ModelInfo
    expires_at: Expiry = None


class StoredDataset(Upload):
    info: DatasetInfo
    expires_at: Expiry = None


class JobChange(_Resource):
    """What may change after a job's submission."""

    model_config = ConfigDict(extra="forbid")

    tags: Tags | None = Field(None, description="These replace all earlier tags")
    add_tags: Tags = Field([], description="Unlike `tags`, this keeps what others add meanwhile")
    remove_tags: Tags = []

    def tags_after(self, earlier: list[str]) -> set[str]:
        kept = earlier if self.tags is None else self.tags
        return {*kept, *self.add_tags} - {*self.remove_tags}


class UploadChange(JobChange):
    """What may change after an upload. What is left out stays."""

    name: Name | None = Field(None, description="The upload becomes this name's next version")


class JobRequest(Spec):
    """The options of `tune`, with what to tune and where."""

    model_id: Identifier
    model_name: Name | None = option(
        None, "Model's name", "The file becomes a version of this name. No stored model is renamed."
    )
    dataset_id: Identifier | None = Field(None, description="Without it, inputs are generated")
    tuned_model_id: Identifier | None = Field(
        None, description="Check this model against `model_id`, without a search"
    )
    from_job_id: Identifier | None = option(
        None, "Start from", "That job's plan is kept if it holds, and else searched from."
    )
    parent_id: Identifier | None = Field(None, description="The job that this one reruns")
    tags: Tags = option([], "Job's tags", "Retention spares a tagged job.")
    priority: int = option(0, "Priority", "Higher runs first.", ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    device: str | None = option(
        None,
        "Device",
        "A worker's label, or whole words of its hardware's name, such as A100.",
        otherwise="any",
        min_length=1,
        max_length=200,
    )

    @model_validator(mode="before")
    @classmethod
    def _is_small_enough(cls, given: object) -> object:
        check_size(given)
        return given

    @model_validator(mode="after")
    def _can_be_listed(self) -> Self:
        try:
            size = len(self.model_dump_json().encode())
        except ValueError:  # JSON can spell a lone surrogate, which UTF-8 cannot
            raise ValueError("a string is not valid Unicode") from None
        if size > _MOST_REQUEST_BYTES:
            raise LimitError(
                f"the options take {size:,} bytes, over the limit of {_MOST_REQUEST_BYTES:,}: "
                "give fewer, and name a large plan by from_job_id"
            )
        return self

    @property
    def spec(self) -> Spec:
        return Spec(**{name: getattr(self, name) for name in Spec.model_fields})


class JobResult(_Resource):
    """The headline of a report."""

    passed: bool = Field(description="The limits are met, on strong enough evidence: exit code 0")
    accepted: bool
    missed_limits: list[str] = Field([], description="The limits that the model does not meet")
    verdict: Verdict | None
    summary: str
    speedup: float | None = Field(description="Null under emulation and on a software adapter")
    size_ratio: float
    metric: str | None = Field(None, description="The first requirement, if data measured it")
    loss: float | None = Field(None, description="In `metric`, on the held-out samples")
    tolerance: float | None = Field(None, description="Of `metric`")
    emulated: bool
    format: Literal["onnx", "zip"] = Field(description="Of the download")
    is_folder: bool = Field(False, description="The zip is a model folder, with its configs")
    sha256: str = Field(description="Of the download")
    size_bytes: int = Field(description="Of the download")


class JobState(_Resource):
    """A job as it stands."""

    id: str
    status: JobStatus
    progress: float = Field(ge=0, le=1, description="Of the current attempt")
    stage: Stage | None
    message: str = Field(description="What a running job is doing, or why a queued one waits")
    error: str | None
    error_code: ErrorCode | None
    result: JobResult | None
    model_id: str | None = Field(description="Null once the model has been deleted")
    model_name: str
    model_version: int | None = None
    dataset_id: str | None = Field(description="Null without a dataset, or once it is deleted")
    dataset_name: str | None
    tuned_model_id: str | None = Field(None, description="Of a check, until it is deleted")
    tuned_model_name: str | None = Field(None, description="Null unless the job is a check")
    from_job_id: str | None = None
    parent_id: str | None = Field(None, description="The job that it reruns, retries or is from")
    tags: list[str] = []
    spec: Spec
    needs_export: bool = Field(False, description="The model is a checkpoint")
    priority: int
    device: str | None
    attempts: int = Field(description="Times that a worker has started this job")
    worker_id: str | None
    created_at: datetime
    started_at: datetime | None = Field(description="Of the current attempt")
    finished_at: datetime | None
    expires_at: Expiry = None


class LogLine(_Resource):
    number: int = Field(description="Pass the last one seen as `after` to read on")
    time: datetime
    level: str
    message: str


class WorkerState(_Resource):
    id: str
    status: WorkerStatus
    host: str
    device: str = Field(description="`cpu`, `cuda:N` or `webgpu:N`")
    hardware: str = Field(description="The name of the CPU or GPU")
    memory_bytes: int
    labels: list[str]
    targets: list[TargetName] = Field(description="What it runs for real")
    can_export: bool = Field(False, description="It has the extra for jobs on checkpoints")
    faults: dict[str, str] = Field({}, description="By target, why its test model did not run")
    job_id: str | None
    version: str
    started_at: datetime
    last_seen_at: datetime


class Problem(_Resource):
    """An error, as RFC 9457 has it."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause and the remedy")
