"""Keeps the search's statistics and probes in storage, where any machine can resume from them."""

import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.orm import Session

from narrowcast.errors import ServerError
from narrowcast.measure.cache import OF_DATA
from narrowcast.service.backend import Backend
from narrowcast.service.storage.blobs import Checkpoint, HashedFile
from narrowcast.service.storage.database import now
from narrowcast.service.storage.tables import CacheRow, JobRow

logger = logging.getLogger(__name__)


class SharedCache:
    """Entries are stored in the background. A fault costs an entry, never the job."""

    def __init__(self, backend: Backend, job: JobRow, folder: Path, checkpoint: Checkpoint) -> None:
        self._backend, self._job, self._folder, self._checkpoint = backend, job, folder, checkpoint
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="cache")
        self._staged: dict[str, Path] = {}

    def fetch(self, key: str, destination: Path) -> bool:
        destination.unlink(missing_ok=True)
        if key in self._staged:
            destination.hardlink_to(self._staged[key])
            return True
        try:
            with self._backend.database.write() as session:
                used = sa.update(CacheRow).filter_by(key=key).values(used_at=now(session))
                sha256 = session.scalar(used.returning(CacheRow.sha256))
            if sha256 is not None:
                self._backend.blobs.fetch(sha256, destination, self._checkpoint)
        except ServerError as error:
            self._warn("read", error)
            destination.unlink(missing_ok=True)
            return False
        return sha256 is not None

    def store(self, key: str, source: Path) -> None:
        if source.stat().st_size > self._backend.settings.cache_bytes:
            return
        staged = Path(tempfile.mkdtemp(dir=self._folder), "entry")
        try:
            staged.hardlink_to(source)  # the search may delete its own copy
        except OSError as error:
            self._warn("keep", error)
            return
        self._staged[key] = staged
        self._uploader.submit(self._upload, key, staged)

    def close(self) -> None:
        """Wait for the entries that are on their way."""
        self._uploader.shutdown()

    def _upload(self, key: str, path: Path) -> None:
        if self._staged[key] != path:  # a newer version is waiting behind this one
            return
        try:
            file = HashedFile.of(path)
            dropped = self._backend.blobs.put(
                file, lambda session: self._enter(session, key, file), self._checkpoint
            )
            self._backend.blobs.release(dropped)
        except (ServerError, sa.exc.IntegrityError) as error:  # or the model has been deleted
            self._warn("keep", error)

    def _enter(self, session: Session, key: str, file: HashedFile) -> list[str]:
        """Add the entry, and drop the least recently used. Returns the dropped entries' hashes."""
        replaced = sa.delete(CacheRow).filter_by(key=key).returning(CacheRow.sha256)
        dropped = list(session.scalars(replaced))
        is_of_data = key.startswith(OF_DATA) and self._job.dataset_id is not None
        session.add(
            CacheRow(
                key=key,
                sha256=file.sha256,
                size_bytes=file.size_bytes,
                model_id=None if is_of_data else self._job.model_id,
                dataset_id=self._job.dataset_id,
                used_at=now(session),
            )
        )
        session.flush()
        newer_bytes = sa.func.sum(CacheRow.size_bytes).over(order_by=CacheRow.used_at.desc())
        # An entry about data alone is a small count, which no job could measure again.
        measured = CacheRow.model_id.is_not(None)
        ranked = sa.select(CacheRow.key, newer_bytes.label("total")).where(measured).subquery()
        beyond = sa.select(ranked.c.key).where(
            ranked.c.total > sa.literal(int(self._backend.settings.cache_bytes), sa.BigInteger)
        )
        evicted = sa.delete(CacheRow).where(CacheRow.key.in_(beyond)).returning(CacheRow.sha256)
        return [*dropped, *session.scalars(evicted)]

    def _warn(self, verb: str, error: Exception) -> None:
        logger.warning(
            "could not %s a cache entry: %s", verb, error, extra={"job_id": self._job.id}
        )
