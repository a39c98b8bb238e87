import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from narrowcast.client import Client
from narrowcast.spec import Spec
from tests.dashboard.browsing import HOSTILE, PATIENCE_MS, Console
from tests.service.samples import QUICK_JOB, write_data, write_model
from tests.service.site import Site


# Playwright keeps an event loop running in this thread, which must end before other tests start.
@pytest.fixture(scope="package")
def browser():
    # The shell has no windows to draw, and takes half the time.
    if (program := shutil.which("chromium-headless-shell") or shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def console():
    return Console()


@pytest.fixture
def page(browser, console, server_url):
    """Fails the test on any console error that `console` was not told to expect."""
    with browser.new_context(base_url=server_url, viewport={"width": 1280, "height": 900}) as tabs:
        tabs.set_default_timeout(PATIENCE_MS)
        tabs.on("page", console.watch)
        yield tabs.new_page()
    assert console.errors == []


@pytest.fixture(scope="session")
def client(server_url):
    with Client(server_url) as client:
        yield client


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """A server in this process, without a worker. Only it may fetch models from a Hub."""
    with Site(tmp_path_factory.mktemp("site"), allow_hub=True) as site:
        yield site.serve()


@pytest.fixture(scope="session")
def job(client, tmp_path_factory):
    """A finished job whose model, data and first node all have markup in their names.

    Other tests may have pushed it off a list's first page, so look for it with a filter.
    """
    folder = tmp_path_factory.mktemp("finished")
    model = write_model(folder / "<img src=x onerror=alert(1)>.onnx", first_name=HOSTILE)
    # Unlike any other test's data, or the client would reuse that upload, with its name.
    data = write_data(folder / "<b>data.npz", samples=163)
    ids = client.upload_model(model).id, client.upload_dataset(data).id
    return client.wait(client.submit(*ids, Spec(**QUICK_JOB)).id, timeout=120)


@pytest.fixture(scope="session")
def report(client, job):
    return client.report(job.id)
