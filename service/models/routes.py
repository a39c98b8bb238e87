"""Uploading, listing, naming and deleting models."""

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool

from narrowcast.client.resources import Page, StoredModel, Upload, UploadChange
from narrowcast.service.dependencies import Filter, PageSize, TheBackend
from narrowcast.service.storage.queries import find
from narrowcast.service.storage.tables import ModelRow
from narrowcast.service.uploads.intake import IsDraft, NewName, NewTags, Source, TheIntake
from narrowcast.service.uploads.multipart import REQUEST_BODY
from narrowcast.service.uploads.queries import change_upload, delete_upload, list_uploads
from narrowcast.service.uploads.records import describe_upload

router = APIRouter(prefix="/v1/models", tags=["models"])


@router.post("", status_code=201, openapi_extra={"requestBody": REQUEST_BODY})
async def upload_model(
    backend: TheBackend,
    intake: TheIntake,
    request: Request,
    name: NewName = None,
    draft: IsDraft = False,
    source: Source = None,
    *,
    tag: NewTags,
) -> StoredModel:
    """Store an ONNX file, or a zip of a model folder, a checkpoint, or models with their data."""
    row = await intake.accept(request, ModelRow, name, tag, is_draft=draft, source=source)
    return await run_in_threadpool(describe_upload, backend, StoredModel, row)


@router.get("")
def list_models(
    backend: TheBackend,
    sha256: str | None = None,
    name: Filter = None,
    tag: Filter = None,
    limit: PageSize = 50,
    cursor: str | None = None,
) -> Page[Upload]:
    """Filter by `sha256` to learn whether an upload can be skipped, or by `name` for versions."""
    return list_uploads(backend, ModelRow, limit, cursor, sha256=sha256, name=name, tag=tag)


@router.get("/{model_id}")
def get_model(backend: TheBackend, model_id: str) -> StoredModel:
    """The model with its signature."""
    with backend.database.read() as session:
        row = find(session, ModelRow, model_id)
    return describe_upload(backend, StoredModel, row)


@router.patch("/{model_id}")
def change_model(backend: TheBackend, model_id: str, change: UploadChange) -> StoredModel:
    """Rename a model, in its jobs too, or change its tags."""
    row = change_upload(backend, ModelRow, model_id, change)
    return describe_upload(backend, StoredModel, row)


@router.delete("/{model_id}", status_code=204)
def delete_model(backend: TheBackend, model_id: str) -> None:
    """Delete a model that no queued or running job uses."""
    delete_upload(backend, ModelRow, model_id)
