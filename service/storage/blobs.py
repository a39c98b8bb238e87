"""Files of any size, stored once and addressed by SHA-256.

A blob gets its hash in the same transaction as its first reference, and references are foreign
keys to that hash. So nothing sees half a blob, and nothing in use can be removed.
"""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import Session

from narrowcast.errors import InputError, ServerError
from narrowcast.service.errors import DamagedBlobError, StorageUnavailableError
from narrowcast.service.storage.chunks import CHUNK_BYTES, ChunkStore, DatabaseChunks
from narrowcast.service.storage.database import Database, now, storage_faults
from narrowcast.service.storage.tables import (
    BlobLocation,
    BlobRow,
    CacheRow,
    DatasetRow,
    JobRow,
    ModelRow,
)

ABANDONED_AFTER = timedelta(minutes=10)
_REFERENCES = (ModelRow.sha256, DatasetRow.sha256, JobRow.result_sha256, CacheRow.sha256)
_UNUSED = [~sa.exists().where(column == BlobRow.sha256) for column in _REFERENCES]

Linked = TypeVar("Linked")
Checkpoint = Callable[[], None]
"""Called before each chunk. It ends the transfer by raising."""

logger = logging.getLogger(__name__)


def _carry_on() -> None:
    """The default checkpoint."""


@dataclass(frozen=True)
class HashedFile:
    path: Path
    sha256: str
    size_bytes: int

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(path, hashlib.file_digest(file, "sha256").hexdigest(), path.stat().st_size)


class BlobStore:
    def __init__(self, database: Database, s3_url: str | None = None) -> None:
        self._database = database
        self._stores: dict[BlobLocation, ChunkStore] = {"database": DatabaseChunks(database)}
        self._location: BlobLocation = "database"
        self._unsettled: list[BlobRow] = []
        self._settling = threading.Lock()
        if s3_url is not None:
            self._stores["s3"], self._location = _open_s3(s3_url), "s3"

    def put(
        self,
        file: HashedFile,
        link: Callable[[Session], Linked],
        checkpoint: Checkpoint = _carry_on,
    ) -> Linked:
        """Store `file` unless it is there already. `link` adds the row that refers to it."""
        with self._database.write() as session:
            if _lock_blob(session, file.sha256):
                return link(session)
            blob = BlobRow(
                size_bytes=file.size_bytes, location=self._location, touched_at=now(session)
            )
            session.add(blob)
        try:
            self._write_chunks(blob, file.path, checkpoint)
            with self._database.write() as session:
                try:
                    with session.begin_nested():
                        _touch(session, blob.id, sha256=file.sha256)
                except sa.exc.IntegrityError:  # the same bytes arrived twice at once
                    _lock_blob(session, file.sha256)
                return link(session)
        finally:
            self._unsettled.append(blob)
            self.discard_failed_writes()

    def discard_failed_writes(self) -> None:
        """On a full disk even deleting fails, so call this again once scratch files are gone."""
        with self._settling, suppress(ServerError):  # failing that, a sweep gets them
            while self._unsettled:
                self._discard_unless_complete(self._unsettled[0])
                del self._unsettled[0]

    def stream(self, sha256: str, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """The blob's bytes. A whole blob that fails its hash raises before its last chunk."""
        with self._database.read() as session:
            blob = session.scalar(sa.select(BlobRow).filter_by(sha256=sha256))
        damaged = DamagedBlobError(
            f"the stored file {sha256} is damaged or gone: restore a backup, or delete what "
            "refers to it and make that again"
        )
        if blob is None:
            raise damaged
        stop = blob.size_bytes if stop is None else stop
        digest = hashlib.sha256() if (start, stop) == (0, blob.size_bytes) else None
        for offset in range(start - start % CHUNK_BYTES, stop, CHUNK_BYTES):
            data = self._store_of(blob).read(blob.id, offset // CHUNK_BYTES)
            if data is None or len(data) != min(CHUNK_BYTES, blob.size_bytes - offset):
                raise damaged
            if digest is not None:
                digest.update(data)
                if offset + CHUNK_BYTES >= stop and digest.hexdigest() != sha256:
                    raise damaged
            yield data[max(start - offset, 0) : stop - offset]

    def fetch(self, sha256: str, destination: Path, checkpoint: Checkpoint = _carry_on) -> None:
        with storage_faults(), destination.open("wb") as file:
            for data in self.stream(sha256):
                checkpoint()
                file.write(data)

    def release(self, hashes: Iterable[str]) -> None:
        """Free those of these blobs that nothing refers to. A later sweep makes up for a fault."""
        try:
            for sha256 in hashes:
                self._remove_where(BlobRow.sha256 == sha256, *_UNUSED)
        except ServerError as error:
            logger.warning("could not free a file yet: %s", error)

    def sweep(self, abandoned_after: timedelta = ABANDONED_AFTER) -> None:
        """Free what crashes left: half-written, half-removed and unreferenced blobs."""
        with self._database.read() as session:
            cutoff = now(session) - abandoned_after
            unused = session.scalars(sa.select(BlobRow.sha256).where(*_UNUSED)).all()
        self._remove_where(
            BlobRow.sha256.is_(None), BlobRow.touched_at.is_(None) | (BlobRow.touched_at < cutoff)
        )
        self.release(filter(None, unused))

    def close(self) -> None:
        for store in self._stores.values():
            store.close()

    def _write_chunks(self, blob: BlobRow, path: Path, checkpoint: Checkpoint) -> None:
        with path.open("rb") as file:
            for number, data in enumerate(iter(partial(file.read, CHUNK_BYTES), b"")):
                checkpoint()
                self._store_of(blob).write(blob.id, number, data)
                if number % 8 == 7:
                    with self._database.write() as session:
                        _touch(session, blob.id)

    def _discard_unless_complete(self, blob: BlobRow) -> None:
        # Ask the database: a commit can succeed although its answer was lost.
        with self._database.read() as session:
            complete = session.scalar(sa.select(BlobRow.sha256).filter_by(id=blob.id))
        if not complete and not self._remove_where(BlobRow.id == blob.id, BlobRow.sha256.is_(None)):
            with self._database.read() as session:
                swept = session.get(BlobRow, blob.id) is None
            if swept:  # while this process was frozen, and it has written more since
                self._store_of(blob).delete(blob.id)

    def _remove_where(self, *conditions: sa.ColumnElement[bool]) -> bool:
        doom = sa.update(BlobRow).where(*conditions).values(sha256=None, touched_at=None)
        try:
            with self._database.write() as session:
                doomed = session.scalars(doom.returning(BlobRow)).all()
        except sa.exc.IntegrityError:  # it has just gained a reference
            return False
        for blob in doomed:
            self._store_of(blob).delete(blob.id)
            with self._database.write() as session:
                session.execute(sa.delete(BlobRow).filter_by(id=blob.id))
        return bool(doomed)

    def _store_of(self, blob: BlobRow) -> ChunkStore:
        if blob.location not in self._stores:
            raise StorageUnavailableError(
                "this file is in an S3 store: set NARROWCAST_BLOB_URL for every process"
            )
        return self._stores[blob.location]


def _lock_blob(session: Session, sha256: str) -> bool:
    query = sa.select(BlobRow.id).filter_by(sha256=sha256).with_for_update()
    return session.scalar(query) is not None


def _touch(session: Session, blob_id: str, *, sha256: str | None = None) -> None:
    touched = session.scalar(
        sa.update(BlobRow)
        .where(BlobRow.id == blob_id, BlobRow.touched_at.is_not(None))
        .values(touched_at=now(session), sha256=sha256)
        .returning(BlobRow.id)
    )
    if touched is None:
        raise StorageUnavailableError("storing the file stalled and was given up: try again")


def _open_s3(url: str) -> ChunkStore:
    try:
        from narrowcast.service.storage.s3 import S3Chunks
    except ModuleNotFoundError:
        raise InputError("NARROWCAST_BLOB_URL needs Narrowcast's `s3` extra: install it") from None
    return S3Chunks(url)
