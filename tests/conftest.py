import os

import pytest

from narrowcast.targets.cuda import list_gpus
from tests.service.processes import Serve

pytest.register_assert_rewrite("tests.service.site")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not list_gpus():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    """No test may reach the developer's database, server or home folder."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("NARROWCAST_", "AWS_"))]:
            patch.delenv(name)
        patch.setenv("NARROWCAST_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def server_url(tmp_path_factory):
    """One `narrowcast serve` with a CPU worker, shared by every test that only uses it."""
    with Serve(tmp_path_factory.mktemp("served") / "home") as server:
        yield server.url
