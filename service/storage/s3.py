"""Chunks as objects in an S3-compatible store, configured by the usual `AWS_*` variables."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from obstore.exceptions import BaseError
from obstore.store import S3Store

from narrowcast.errors import InputError
from narrowcast.service.errors import StorageUnavailableError


class S3Chunks:
    def __init__(self, url: str) -> None:
        try:
            # Not every store has DeleteObjects, and all delete one object at a time.
            self._store = S3Store.from_url(
                url, disable_bulk_delete=True, retry_config={"max_retries": 3}
            )
        except (BaseError, ValueError) as error:
            raise InputError(
                f"NARROWCAST_BLOB_URL must look like s3://bucket/prefix: {_first_line(error)}"
            ) from None

    def write(self, blob_id: str, number: int, data: bytes) -> None:
        with _store_faults():
            self._store.put(f"{blob_id}/{number}", data, use_multipart=False)

    def read(self, blob_id: str, number: int) -> bytes | None:
        with _store_faults(), suppress(FileNotFoundError):
            return bytes(self._store.get(f"{blob_id}/{number}").bytes())
        return None

    def delete(self, blob_id: str) -> None:
        with _store_faults():
            for objects in self._store.list(blob_id):
                self._store.delete([entry["path"] for entry in objects])

    def close(self) -> None:
        """The store holds nothing that needs closing."""


@contextmanager
def _store_faults() -> Iterator[None]:
    try:
        yield
    except (BaseError, FileNotFoundError) as error:
        raise StorageUnavailableError(f"the blob store failed: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
