"""One contract for every place that blobs can lie."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Barrier

import pytest
import sqlalchemy as sa
from moto.s3.exceptions import MethodNotAllowed
from moto.s3.models import S3Backend

from narrowcast.errors import InputError
from narrowcast.service.errors import DamagedBlobError, StorageUnavailableError
from narrowcast.service.storage.blobs import BlobStore, HashedFile
from narrowcast.service.storage.chunks import CHUNK_BYTES, DatabaseChunks, chunk_file
from narrowcast.service.storage.database import now
from narrowcast.service.storage.s3 import S3Chunks
from narrowcast.service.storage.tables import BlobRow, ModelRow
from tests.service.s3 import open_bucket
from tests.service.site import Site

CONTENT = os.urandom(2 * CHUNK_BYTES + 1000)


@pytest.fixture(scope="module")
def bucket():
    with open_bucket() as url:
        yield url


class Shelf:
    """A blob store, with a view of the chunks behind it."""

    def __init__(self, site) -> None:
        self.site, self.blobs, url = site, site.backend.blobs, site.settings.blob_url
        self.chunks = S3Chunks(url) if url else DatabaseChunks(site.database)
        (site.folder / "file").write_bytes(CONTENT)
        self.file = HashedFile.of(site.folder / "file")
        self.seen = set()

    def put(self, name="a", checkpoint=lambda: None) -> None:
        def link(session):
            facts = {"sha256": self.file.sha256, "size_bytes": len(CONTENT), "info": {}}
            session.add(ModelRow(name=name, created_at=now(session), **facts))

        def watch():
            with self.site.database.read() as session:
                self.seen.update(session.scalars(sa.select(BlobRow.id)))
            checkpoint()

        self.blobs.put(self.file, link, watch)

    def forget(self, name="a") -> None:
        with self.site.database.write() as session:
            session.execute(sa.delete(ModelRow).filter_by(name=name))

    def read(self, *span) -> bytes:
        return b"".join(self.blobs.stream(self.file.sha256, *span))

    def stored_bytes(self) -> int:
        return sum(len(self.chunks.read(blob, n) or b"") for blob in self.seen for n in range(3))


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "s3"])
def place(request, tmp_path_factory):
    """Tests share a site, since its set-up takes longer than most of them."""
    settings = {}
    if request.param == "postgresql":
        settings["database_url"] = request.getfixturevalue("postgres").create_database()
    if request.param == "s3":
        settings["blob_url"] = request.getfixturevalue("bucket")
    with Site(tmp_path_factory.mktemp(request.param), **settings) as site:
        yield site


@pytest.fixture
def shelf(place):
    shelf = Shelf(place)
    yield shelf
    shelf.chunks.close()
    shelf.forget()
    place.backend.blobs.sweep(timedelta(0))


def at_second_chunk(action):
    calls = iter([None, action])
    return lambda: (next(calls, None) or (lambda: None))()


def test_a_blob_comes_back_whole_and_in_ranges(shelf):
    shelf.put()
    assert shelf.read() == CONTENT
    for start, stop in [(0, 1), (CHUNK_BYTES - 1, CHUNK_BYTES + 1), (CHUNK_BYTES, len(CONTENT))]:
        assert shelf.read(start, stop) == CONTENT[start:stop]


def test_the_same_bytes_are_stored_once_and_freed_with_their_last_user(shelf):
    both_are_writing = Barrier(2)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: shelf.put(name, at_second_chunk(both_are_writing.wait)), "ab"))
    shelf.put("c")
    assert (shelf.site.count(ModelRow), shelf.stored_bytes()) == (3, len(CONTENT))
    for name in "abc":
        assert shelf.read() == CONTENT
        shelf.forget(name)
        shelf.blobs.release([shelf.file.sha256])
    assert (shelf.site.count(BlobRow), shelf.stored_bytes()) == (0, 0)


def test_a_broken_write_leaves_nothing(shelf):
    with pytest.raises(ZeroDivisionError):
        shelf.put(checkpoint=at_second_chunk(lambda: 1 / 0))
    assert shelf.seen
    assert (shelf.site.count(BlobRow), shelf.stored_bytes()) == (0, 0)


@pytest.mark.parametrize("place", ["postgresql"], indirect=True)
def test_a_write_that_a_database_restart_broke_is_discarded_and_can_be_repeated(shelf, postgres):
    try:
        with pytest.raises(StorageUnavailableError):
            shelf.put(checkpoint=at_second_chunk(postgres.crash))
    finally:
        postgres.start()
    assert (shelf.site.count(ModelRow), shelf.stored_bytes()) == (0, CHUNK_BYTES)
    shelf.put()
    assert (shelf.site.count(BlobRow), shelf.stored_bytes()) == (1, len(CONTENT))
    assert shelf.read() == CONTENT


def test_a_sweep_spares_a_live_write_and_frees_an_unused_blob(shelf):
    shelf.put(checkpoint=shelf.blobs.sweep)
    shelf.blobs.sweep()
    assert shelf.read() == CONTENT
    shelf.forget()
    shelf.blobs.sweep()
    assert (shelf.site.count(BlobRow), shelf.stored_bytes()) == (0, 0)


def test_a_write_that_was_swept_as_abandoned_cannot_complete(shelf):
    with pytest.raises(StorageUnavailableError, match="given up"):
        shelf.put(checkpoint=at_second_chunk(lambda: shelf.blobs.sweep(timedelta(0))))
    assert (shelf.site.count(ModelRow), shelf.stored_bytes()) == (0, 0)


def test_damaged_bytes_are_never_served_whole(shelf):
    shelf.put()
    [blob] = shelf.seen
    shelf.chunks.delete(blob)
    for number, size in enumerate([CHUNK_BYTES, CHUNK_BYTES, 1000]):
        with pytest.raises(DamagedBlobError):
            shelf.read()
        shelf.chunks.write(blob, number, bytes(size))
    received = []
    with pytest.raises(DamagedBlobError):
        received.extend(shelf.blobs.stream(shelf.file.sha256))
    assert sum(map(len, received)) < len(CONTENT)


@pytest.mark.parametrize("place", ["sqlite"], indirect=True)
def test_deleting_shrinks_the_file(shelf):
    def on_disk():
        path = chunk_file(shelf.site.database)
        return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))

    shelf.put()
    assert on_disk() > len(CONTENT)
    shelf.forget()
    shelf.blobs.release([shelf.file.sha256])
    assert on_disk() < len(CONTENT) / 10


@pytest.mark.parametrize("place", ["sqlite"], indirect=True)
def test_blobs_in_the_database_stay_readable_after_a_move_to_s3(shelf, bucket):
    shelf.put()
    shelf.blobs = BlobStore(shelf.site.database, bucket)
    assert shelf.read() == CONTENT
    shelf.blobs.close()


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_a_process_without_the_s3_setting_says_what_it_lacks(shelf):
    shelf.put()
    shelf.blobs = BlobStore(shelf.site.database)
    with pytest.raises(StorageUnavailableError, match="NARROWCAST_BLOB_URL"):
        shelf.read()
    shelf.blobs.close()


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_a_store_without_bulk_deletion_frees_its_files(shelf, monkeypatch):
    def refuse(*_, **__):
        raise MethodNotAllowed

    monkeypatch.setattr(S3Backend, "delete_objects", refuse)
    shelf.put()
    shelf.forget()
    shelf.blobs.release([shelf.file.sha256])
    assert (shelf.site.count(BlobRow), shelf.stored_bytes()) == (0, 0)


def test_a_blob_url_must_name_a_bucket():
    with pytest.raises(InputError, match="s3://bucket/prefix"):
        S3Chunks("/var/blobs")
