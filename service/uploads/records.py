"""What the API answers about one model or dataset."""

from typing import TypeVar

from narrowcast.client.resources import StoredDataset, StoredModel
from narrowcast.service.backend import Backend
from narrowcast.service.retention import retention_period, upload_expiry
from narrowcast.service.storage.tables import UploadRow

Record = TypeVar("Record", StoredModel, StoredDataset)


def describe_upload(backend: Backend, kind: type[Record], upload: UploadRow) -> Record:
    with backend.database.read() as session:
        expiry = upload_expiry(session, upload, retention_period(session, backend.settings))
    record = kind.model_validate(upload, from_attributes=True)
    return record.model_copy(update={"expires_at": expiry})
