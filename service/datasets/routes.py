"""Uploading, listing and deleting datasets."""

from fastapi import APIRouter, Request

from narrowcast.client.resources import Page, StoredDataset, Upload
from narrowcast.service.dependencies import PageSize, TheBackend
from narrowcast.service.storage.queries import find
from narrowcast.service.storage.tables import DatasetRow
from narrowcast.service.uploads.intake import TheIntake
from narrowcast.service.uploads.multipart import REQUEST_BODY
from narrowcast.service.uploads.queries import delete_upload, list_uploads

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


@router.post("", status_code=201, openapi_extra={"requestBody": REQUEST_BODY})
async def upload_dataset(intake: TheIntake, request: Request) -> StoredDataset:
    """Store sample data: one file, or a zip of a folder."""
    return StoredDataset.model_validate(
        await intake.accept(request, DatasetRow), from_attributes=True
    )


@router.get("")
def list_datasets(
    backend: TheBackend, sha256: str | None = None, limit: PageSize = 50, cursor: str | None = None
) -> Page[Upload]:
    """Filter by `sha256` to learn whether an upload can be skipped."""
    return list_uploads(backend, DatasetRow, sha256, limit, cursor)


@router.get("/{dataset_id}")
def get_dataset(backend: TheBackend, dataset_id: str) -> StoredDataset:
    """The dataset with a summary of its samples."""
    with backend.database.read() as session:
        return StoredDataset.model_validate(
            find(session, DatasetRow, dataset_id), from_attributes=True
        )


@router.delete("/{dataset_id}", status_code=204)
def delete_dataset(backend: TheBackend, dataset_id: str) -> None:
    """Delete a dataset that no queued or running job uses."""
    delete_upload(backend, DatasetRow, dataset_id)
