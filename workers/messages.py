"""What a worker and its job's process tell each other, as one JSON object a line."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from narrowcast.client.resources import ErrorCode
from narrowcast.report import Progress, Report, Trial
from narrowcast.spec import Spec


class Order(BaseModel):
    """The first line to the process."""

    model: Path
    source: str | None
    tuned: Path | None
    data: Path | None
    spec: Spec
    work_dir: Path
    device_index: int


class Progressed(BaseModel):
    kind: Literal["progressed"] = "progressed"
    progress: Progress


class Tried(BaseModel):
    kind: Literal["tried"] = "tried"
    trial: Trial


class Logged(BaseModel):
    kind: Literal["logged"] = "logged"
    level: int
    message: str


class CacheRequest(BaseModel):
    """The worker answers with a line that is `true` or `false`."""

    kind: Literal["fetch", "store"]
    key: str
    path: Path


class Finished(BaseModel):
    kind: Literal["finished"] = "finished"
    report: Report
    root: Path | None = None
    """This folder holds the result. A check writes none."""
    is_folder: bool = False


class Failed(BaseModel):
    kind: Literal["failed"] = "failed"
    code: ErrorCode
    error: str


Event = Progressed | Tried | Logged | CacheRequest | Finished | Failed
EVENTS: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
