"""Uploading, listing, naming and deleting datasets."""

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool

from narrowcast.client.resources import Page, StoredDataset, Upload, UploadChange
from narrowcast.service.dependencies import Filter, PageSize, TheBackend
from narrowcast.service.storage.queries import find
from narrowcast.service.storage.tables import DatasetRow
from narrowcast.service.uploads.intake import IsDraft, NewName, NewTags, TheIntake
from narrowcast.service.uploads.multipart import REQUEST_BODY
from narrowcast.service.uploads.queries import change_upload, delete_upload, list_uploads
from narrowcast.service.uploads.records import describe_upload

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


@router.post("", status_code=201, openapi_extra={"requestBody": REQUEST_BODY})
async def upload_dataset(
    backend: TheBackend,
    intake: TheIntake,
    request: Request,
    name: NewName = None,
    draft: IsDraft = False,
    *,
    tag: NewTags,
) -> StoredDataset:
    """Store sample data: one file, or a zip of a folder."""
    row = await intake.accept(request, DatasetRow, name, tag, is_draft=draft)
    return await run_in_threadpool(describe_upload, backend, StoredDataset, row)


@router.get("")
def list_datasets(
    backend: TheBackend,
    sha256: str | None = None,
    name: Filter = None,
    tag: Filter = None,
    limit: PageSize = 50,
    cursor: str | None = None,
) -> Page[Upload]:
    """Filter by `sha256` to learn whether an upload can be skipped, or by `name` for versions."""
    return list_uploads(backend, DatasetRow, limit, cursor, sha256=sha256, name=name, tag=tag)


@router.get("/{dataset_id}")
def get_dataset(backend: TheBackend, dataset_id: str) -> StoredDataset:
    """The dataset with a summary of its samples."""
    with backend.database.read() as session:
        row = find(session, DatasetRow, dataset_id)
    return describe_upload(backend, StoredDataset, row)


@router.patch("/{dataset_id}")
def change_dataset(backend: TheBackend, dataset_id: str, change: UploadChange) -> StoredDataset:
    """Rename a dataset, in its jobs too, or change its tags."""
    row = change_upload(backend, DatasetRow, dataset_id, change)
    return describe_upload(backend, StoredDataset, row)


@router.delete("/{dataset_id}", status_code=204)
def delete_dataset(backend: TheBackend, dataset_id: str) -> None:
    """Delete a dataset that no queued or running job uses."""
    delete_upload(backend, DatasetRow, dataset_id)
