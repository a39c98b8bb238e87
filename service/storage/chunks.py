"""Where the bytes of blobs lie."""

from pathlib import Path
from typing import Protocol

import sqlalchemy as sa

from narrowcast.service.storage.database import Database
from narrowcast.service.storage.tables import ChunkRow

CHUNK_BYTES = 4 * 2**20
"""Part of the stored format: offsets are computed from it."""


class ChunkStore(Protocol):
    def write(self, blob_id: str, number: int, data: bytes) -> None: ...

    def read(self, blob_id: str, number: int) -> bytes | None: ...

    def delete(self, blob_id: str) -> None:
        """Remove whatever chunks the blob has."""

    def close(self) -> None: ...


def chunk_file(database: Database) -> Path:
    """On SQLite, chunks in the main file would stall every other write."""
    main = Path(str(database.url.database))
    return main.with_stem(f"{main.stem}-blobs")


class DatabaseChunks:
    def __init__(self, database: Database) -> None:
        url = database.url
        self._database = Database(
            url.set(database=str(chunk_file(database))) if database.is_sqlite else url
        )

    def write(self, blob_id: str, number: int, data: bytes) -> None:
        with self._database.write() as session:
            session.execute(
                sa.insert(ChunkRow), {"blob_id": blob_id, "number": number, "data": data}
            )

    def read(self, blob_id: str, number: int) -> bytes | None:
        with self._database.read() as session:
            return session.scalar(
                sa.select(ChunkRow.data).filter_by(blob_id=blob_id, number=number)
            )

    def delete(self, blob_id: str) -> None:
        with self._database.read() as session:
            numbers = session.scalars(sa.select(ChunkRow.number).filter_by(blob_id=blob_id)).all()
        # One short transaction each, so that uploads go on meanwhile.
        for number in sorted(numbers, reverse=True):
            with self._database.write() as session:
                session.execute(sa.delete(ChunkRow).filter_by(blob_id=blob_id, number=number))
        if self._database.is_sqlite:  # the file shrinks only at a checkpoint
            with self._database.read() as session:
                session.execute(sa.text("PRAGMA wal_checkpoint(TRUNCATE)"))

    def close(self) -> None:
        self._database.close()
