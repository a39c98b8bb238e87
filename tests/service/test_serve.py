"""`narrowcast serve` as one process tree."""

import resource
import socket
import sys

import httpx
import numpy as np
import pytest
from typer.testing import CliRunner

from narrowcast.cli import app
from narrowcast.client import Client
from narrowcast.errors import InputError
from narrowcast.service.server import open_server
from narrowcast.spec import Spec
from tests.service.processes import Serve, free_port, has_ended, wait_for
from tests.service.samples import QUICK_JOB, write_data, write_model
from tests.service.site import problem

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="inspects a process through /proc")


@pytest.mark.slow
def test_a_killed_server_keeps_its_results_and_resumes_its_job(tmp_path):
    # So long a grace that only the restart itself can free the job.
    options = {"port": free_port(), "variables": {"NARROWCAST_WORKER_GRACE_SECONDS": "9999"}}
    with Serve(tmp_path / "home", **options) as server, Client(server.url) as client:
        model = client.upload_model(write_model(tmp_path / "model.onnx"))
        dataset = client.upload_dataset(write_data(tmp_path / "data.npz"))
        done, cut_off = (client.submit(model.id, dataset.id, Spec(**QUICK_JOB)) for _ in range(2))
        before = client.wait(done.id, timeout=120), client.report(done.id)
        [saved] = client.download(done.id, tmp_path / "before.onnx")
        wait_for(lambda: client.job(cut_off.id).status == "running")
        server.kill_all()

        with Serve(tmp_path / "home", **options) as restarted:
            assert (client.job(done.id), client.report(done.id)) == before
            [again] = client.download(done.id, tmp_path / "after.onnx")
            assert again.read_bytes() == saved.read_bytes()
            assert client.wait(cut_off.id, timeout=120).attempts == 2

            family = restarted.popen.children(recursive=True)
            restarted.popen.kill()
            assert family
            wait_for(lambda: all(map(has_ended, family)))


def test_a_worker_that_dies_is_replaced_and_sigterm_stops_everything(tmp_path):
    with Serve(tmp_path / "home") as server:
        [first] = wait_for(server.popen.children)
        first.kill()
        server.wait_for_line("ready on cpu")
        [second] = server.popen.children()
        assert server.stop() == 0
        assert has_ended(second)


@linux_only
def test_a_full_disk_stores_nothing_and_the_api_never_loads_a_runtime(tmp_path):
    np.savez(tmp_path / "large.npz", x=np.zeros(2**20))
    files = {"file": ("large.npz", (tmp_path / "large.npz").read_bytes())}
    with Serve(tmp_path / "home", workers=0) as server, httpx.Client(base_url=server.url) as http:
        unlimited = server.popen.rlimit(resource.RLIMIT_FSIZE)
        server.popen.rlimit(resource.RLIMIT_FSIZE, (2**22, unlimited[1]))
        assert "disk is full" in problem(http.post("/v1/datasets", files=files, timeout=60), 507)
        assert http.get("/v1/datasets").json()["items"] == []
        assert list(tmp_path.glob("home/run/*/scratch/*")) == []

        server.popen.rlimit(resource.RLIMIT_FSIZE, unlimited)
        assert http.post("/v1/datasets", files=files, timeout=60).status_code == 201
        assert any("MatMul" in ops for ops in http.get("/v1/op-classes").json().values())
        assert not [each for each in server.popen.memory_maps() if "onnxruntime" in each.path]


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["migrate"], {"NARROWCAST_DATABASE_URL": "mysql://x"}, "postgresql://user"),
        (["migrate"], {"NARROWCAST_MAX_UPLOAD_BYTES": "lots"}, "NARROWCAST_MAX_UPLOAD_BYTES"),
        (["migrate", "--home", __file__], {}, "cannot use"),
        (["jobs", "list", "--server", "localhost:8000"], {}, "http://"),
    ],
)
def test_bad_settings_name_their_cause(arguments, variables, cause):
    with pytest.raises(InputError, match=cause):
        CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)


def test_a_port_in_use_is_named(open_site):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--port"):
        open_server(open_site().settings, *taken.getsockname()).__enter__()
