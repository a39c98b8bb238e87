"""The client against a real server, over a network that fails."""

import socket
import threading
import zipfile
from contextlib import ExitStack, suppress

import numpy as np
import onnx
import pytest

from narrowcast.client import Client
from narrowcast.errors import InputError, ServerError, SpecError
from narrowcast.inputs.packing import packed_dataset, packed_model
from narrowcast.inputs.saving import place_files
from narrowcast.service.storage.blobs import HashedFile
from narrowcast.service.storage.tables import JobRow
from tests.service.receiver import deaf_address
from tests.service.samples import WIDTH, build_model, cosine_between, write_model
from tests.service.test_uploads import read_in_this_process

RESULT = np.random.default_rng(0).bytes(2**20)


class Relay:
    """Passes TCP on to the site, but cuts the first connection once `cut_after` bytes are back."""

    def __init__(self, site, cut_after: int) -> None:
        self.requests, self._closing = bytearray(), False
        self._port, self._budget = site.http.base_url.port, cut_after
        self._listener, self._sockets = socket.create_server(("127.0.0.1", 0)), ExitStack()
        self._threads = [threading.Thread(target=self._accept)]
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        self._threads[0].start()
        return self

    def __exit__(self, *_) -> None:
        self._closing = True
        socket.create_connection(self._listener.getsockname()).close()
        for thread in self._threads:
            thread.join()
        self._sockets.close()
        self._listener.close()

    def _accept(self) -> None:
        while True:
            near = self._sockets.enter_context(self._listener.accept()[0])
            if self._closing:
                return
            far = self._sockets.enter_context(socket.create_connection(("127.0.0.1", self._port)))
            for ends in ((near, far, self.requests, None), (far, near, bytearray(), self._budget)):
                self._threads.append(threading.Thread(target=self._copy, args=ends))
                self._threads[-1].start()
            self._budget = None

    @staticmethod
    def _copy(source, sink, seen: bytearray, budget: int | None) -> None:
        with suppress(OSError):
            while data := source.recv(2**16):
                seen += data
                if budget is not None and len(seen) > budget:
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def job_with_result(site, *, claimed_sha256=None) -> str:
    """Any bytes will do to test their transfer."""
    job_id, path = site.submit(), site.folder / "result"
    path.write_bytes(RESULT)
    file = HashedFile(path, claimed_sha256 or HashedFile.of(path).sha256, len(RESULT))
    headline = {"accepted": False, "verdict": None, "summary": "", "speedup": 1, "size_ratio": 1}

    def link(session):
        job = session.get_one(JobRow, job_id)
        job.status, job.result_sha256 = "succeeded", file.sha256
        job.result = headline | {"emulated": False, "format": "onnx", "size_bytes": len(RESULT)}
        job.result |= {"sha256": file.sha256, "passed": False}

    site.backend.blobs.put(file, link)
    return job_id


def save_with_external_data(path):
    path.parent.mkdir(exist_ok=True)
    onnx.save(build_model(), path, save_as_external_data=True, location="weights.bin")
    return path


def test_a_submission_whose_answer_is_lost_makes_one_job(local_site):
    with Relay(local_site, cut_after=0) as relay, Client(relay.url) as client:
        job = client.submit(**local_site.inputs)
    assert relay.requests.count(b"POST /v1/jobs") == 2
    assert [each["id"] for each in local_site.get("/v1/jobs")["items"]] == [job.id]


def test_a_deletion_whose_answer_is_lost_has_succeeded(local_site):
    model_id = local_site.inputs["model_id"]
    with Relay(local_site, cut_after=0) as relay, Client(relay.url) as client:
        client.delete("models", model_id)
    assert relay.requests.count(b"DELETE /v1/models") == 2


def test_a_broken_download_is_resumed(local_site, tmp_path):
    job = job_with_result(local_site)
    with Relay(local_site, cut_after=len(RESULT) // 2) as relay, Client(relay.url) as client:
        [file] = client.download(job, tmp_path / "tuned.onnx")
    assert b"range: bytes=" in relay.requests.lower()
    assert file.read_bytes() == RESULT


def test_a_download_that_fails_its_hash_is_not_saved(local_site, tmp_path):
    job = job_with_result(local_site, claimed_sha256="0" * 64)
    with Client(local_site.url) as client, pytest.raises(ServerError, match="damaged"):
        client.download(job, tmp_path / "out" / "tuned.onnx")
    assert list((tmp_path / "out").iterdir()) == []


def test_external_data_travels_as_a_zip_and_only_once(local_site, tmp_path, monkeypatch):
    read_in_this_process(monkeypatch, tmp_path)
    path, sent = save_with_external_data(tmp_path / "dense.onnx"), []
    with Client(local_site.url) as client:
        model = client.upload_model(path, on_progress=lambda done, _: sent.append(done))
        assert (model.name, sent[-1]) == ("dense.zip", model.size_bytes)
        assert client.upload_model(path, on_progress=lambda *_: pytest.fail("sent again")) == model


def test_errors_keep_their_kind_and_cause(local_site, tmp_path):
    with Client(local_site.url) as client:
        with pytest.raises(InputError, match='no model "absent"'):
            client.submit("absent")
        with pytest.raises(SpecError, match="priority"):
            client.submit(**local_site.inputs, priority=1000)
        with pytest.raises(InputError, match="not a job's id"):
            client.job("../models")
        with pytest.raises(InputError, match=r"missing\.onnx"):
            client.upload_model(tmp_path / "missing.onnx")
        job = client.submit(**local_site.inputs)
        with pytest.raises(TimeoutError, match="still queued"):
            client.wait(job.id, timeout=0)
        client.cancel(job.id)
        with pytest.raises(ServerError, match="cancelled"):
            client.wait(job.id)
        assert client.retry(job.id).parent_id == job.id


def test_a_server_that_is_not_there_is_named():
    with (
        deaf_address() as url,
        Client(url, retry_seconds=0) as client,
        pytest.raises(ServerError, match=url),
    ):
        client.job("any")


def test_the_list_of_jobs_goes_past_one_page(local_site):
    submitted = [local_site.submit() for _ in range(51)]
    with Client(local_site.url) as client:
        assert [job.id for job in client.jobs()] == submitted[::-1]


def test_a_folder_of_samples_is_packed_without_its_clutter(tmp_path):
    for name in ("a.npz", ".hidden.npz"):
        np.savez(tmp_path / name, x=np.ones((1, WIDTH)))
    with packed_dataset(tmp_path) as packed, zipfile.ZipFile(packed) as archive:
        assert archive.namelist() == ["a.npz"]


def test_a_result_with_external_data_still_loads_under_its_new_name(tmp_path):
    model = save_with_external_data(tmp_path / "work" / "model.onnx")
    files = place_files([model, model.with_name("weights.bin")], tmp_path / "tuned.onnx")
    assert [file.name for file in files] == ["tuned.onnx", "tuned.onnx.data"]
    assert cosine_between(write_model(tmp_path / "plain.onnx"), files[0]) == pytest.approx(1)
    with packed_model(files[0]) as packed, zipfile.ZipFile(packed) as archive:
        assert archive.namelist() == ["tuned.onnx", "tuned.onnx.data"]
