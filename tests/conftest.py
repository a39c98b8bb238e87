import os

import pytest

from narrowcast.targets import DEVICE_KINDS
from tests.mock_hub import mock_hub
from tests.service.processes import Serve

pytest.register_assert_rewrite("tests.service.site")


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("gpu")) is None:
        return
    kind = DEVICE_KINDS[mark.args[0] if mark.args else "webgpu"]
    if mark.args and not kind.discover():
        pytest.skip(kind.if_absent)
    if not kind.discover():
        reason = f"{kind.if_absent}; `scripts/software-gpu scripts/test` needs no GPU"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    """No test may reach the developer's database, server or home folder."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("NARROWCAST_", "AWS_"))]:
            patch.delenv(name)
        patch.setenv("NARROWCAST_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _one_thread_by_default():
    """Tests run side by side, and a timed session's threads would spin while waiting for a core."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("narrowcast.backends.core_count", lambda: 1)
        yield


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder `repo` is `ann/tiny`, for this process and its children, with an empty cache."""
    from huggingface_hub import constants, hf_api

    with mock_hub(tmp_path / "repo") as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        yield hub


@pytest.fixture(scope="session")
def server_url(tmp_path_factory):
    """One `narrowcast serve` with a CPU worker, shared by every test that only uses it."""
    with Serve(tmp_path_factory.mktemp("served") / "home") as server:
        yield server.url
