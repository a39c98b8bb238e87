"""Everything that the API and the workers share: the database, the blobs and the queue."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from narrowcast.service.jobs.queue import JobQueue
from narrowcast.service.settings import Settings
from narrowcast.service.storage.blobs import BlobStore
from narrowcast.service.storage.database import Database, database_url


@dataclass(frozen=True)
class Backend:
    settings: Settings
    database: Database
    blobs: BlobStore
    queue: JobQueue


@contextmanager
def open_backend(settings: Settings) -> Iterator[Backend]:
    """Connect to a database that has been migrated."""
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(database_url(settings))))
        blobs = stack.enter_context(closing(BlobStore(database, settings.blob_url)))
        queue = stack.enter_context(closing(JobQueue(database)))
        yield Backend(settings, database, blobs, queue)
