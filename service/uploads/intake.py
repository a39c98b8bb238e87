"""Takes an upload from the wire to the database. A file that fails on the way leaves nothing."""

import logging
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Any, TypeVar

import anyio
import sqlalchemy as sa
from fastapi import Depends, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ValidationError
from sqlalchemy.orm import Session

from narrowcast.client.resources import Name, Tags
from narrowcast.errors import InputError, LimitError
from narrowcast.service.backend import Backend
from narrowcast.service.storage.blobs import HashedFile
from narrowcast.service.storage.database import now, storage_faults, take_turn
from narrowcast.service.storage.queries import noun, set_tags
from narrowcast.service.storage.tables import DRAFT, UploadRow
from narrowcast.service.uploads.assembly import assemble
from narrowcast.service.uploads.hub import fetched_address
from narrowcast.service.uploads.inspector import Question, ask_inspector
from narrowcast.service.uploads.multipart import Form, disk_name, receive_form
from narrowcast.service.uploads.queries import NAMING, keep, mark_used
from narrowcast.spec.faults import describe_faults

Stored = TypeVar("Stored", bound=UploadRow)
NewName = Annotated[Name | None, Query(description="Uploads under one name are its versions")]
NewTags = Annotated[Tags, Query(default_factory=list, description="May be repeated")]
IsDraft = Annotated[
    bool, Query(description="It gets no version and expires, unless it is used, named or tagged")
]
Source = Annotated[
    str | None,
    Query(
        pattern=r"^hf://[\w.-]+/[\w.-]+@[0-9a-f]{40}(/[^`\x00-\x1f]*)?$",
        max_length=1000,
        description="The address and commit that the client fetched it from, for reports",
    ),
]

logger = logging.getLogger(__name__)


class _Labels(BaseModel):
    name: Name | None
    tag: Tags
    is_draft: bool


def _labels(form: Form, name: str | None, tags: list[str], is_draft: bool) -> _Labels:
    """The name and the tags may come in the query or in the form."""
    if name is not None and form.fields.get("name", name) != name:
        raise InputError("the query and the form give different names: give one")
    name, tags = form.fields.get("name", name), [*tags, *form.tags]
    try:
        return _Labels(name=name, tag=tags, is_draft=is_draft and not name and not tags)
    except ValidationError as error:
        raise InputError(describe_faults(error)) from None


class Intake:
    def __init__(self, backend: Backend, scratch: Path) -> None:
        self._backend, self._scratch = backend, scratch
        # Apart from the routes' threads, so that slow uploads cannot starve polling.
        self._limiter = anyio.CapacityLimiter(4)

    async def accept(
        self,
        request: Request,
        table: type[Stored],
        name: str | None,
        tags: list[str],
        *,
        is_draft: bool,
        source: str | None = None,
    ) -> Stored:
        settings = self._backend.settings
        with storage_faults():
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            try:
                form = await receive_form(
                    request, folder, settings.max_upload_bytes, settings.limits
                )
                labels = _labels(form, name, tags, is_draft)
                return await anyio.to_thread.run_sync(
                    self._store, table, form, labels, folder, source, limiter=self._limiter
                )
            finally:
                await run_in_threadpool(self._clean_up, folder)

    def _clean_up(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        self._backend.blobs.discard_failed_writes()

    def _store(
        self, table: type[Stored], form: Form, labels: _Labels, folder: Path, source: str | None
    ) -> Stored:
        """The same file under the same name is one record, so a client may safely repeat itself."""
        file_name, file = assemble(form, self._backend, table, folder)
        name, source = labels.name or file_name, fetched_address(folder) or source
        is_twin = (table.sha256 == file.sha256) & (table.name == name)
        twin = sa.select(table).where(is_twin).with_for_update()

        def label(session: Session, row: Stored) -> Stored:
            if source is not None:
                row.info = {**row.info, "source": row.info.get("source") or source}
            if not labels.is_draft:
                keep(session, row)
            set_tags(session, row, [*row.tags, *labels.tag])
            return row

        with self._backend.database.write() as session:
            take_turn(session, NAMING)
            mark_used(session, table, is_twin)
            if known := session.scalar(twin):
                return label(session, known)
        path = file.path.rename(file.path.with_name(disk_name(file_name)))
        info = self._inspect(table, file_name, path)

        def link(session: Session) -> Stored:
            take_turn(session, NAMING)
            row = session.scalar(twin) or table(
                name=name,
                version=DRAFT,
                file_name=file_name,
                sha256=file.sha256,
                size_bytes=file.size_bytes,
                info=info,
                created_at=now(session),
            )
            session.add(row)
            session.flush()
            return label(session, row)

        row = self._backend.blobs.put(HashedFile(path, file.sha256, file.size_bytes), link)
        logger.info("stored %s %s: %s", noun(table), row.id, name)
        return row

    def _inspect(self, table: type[UploadRow], name: str, path: Path) -> dict[str, Any]:
        settings = self._backend.settings
        # Beside the upload's folder, where a model's external data cannot name it.
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            question = Question(
                kind=table.__tablename__,
                path=path,
                name=name,
                limits=settings.limits,
                answer_path=Path(folder, "answer.json"),
            )
            memory = settings.max_inspection_memory_bytes
            answer = ask_inspector(question, settings.max_inspection_seconds, memory)
        if answer.info is None:
            raise (LimitError if answer.over_limit else InputError)(answer.refusal)
        return answer.info


async def _intake(request: Request) -> Intake:
    intake: Intake = request.app.state.intake
    return intake


TheIntake = Annotated[Intake, Depends(_intake)]
