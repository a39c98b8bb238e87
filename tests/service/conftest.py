import os
from contextlib import ExitStack

import pytest

from tests.service.postgres import Postgres, find_programs
from tests.service.site import Site


@pytest.fixture(scope="session")
def postgres():
    if find_programs() is None:
        reason = "PostgreSQL's server is not installed (on Debian: apt-get install postgresql)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Postgres(durable=False) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request) -> dict[str, str]:
    """The settings that choose a new, empty database of each kind."""
    if request.param == "sqlite":
        return {}
    return {"database_url": request.getfixturevalue("postgres").create_database()}


@pytest.fixture
def open_site(tmp_path):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Site(tmp_path, **settings))


@pytest.fixture
def site(open_site, database) -> Site:
    """The API without workers, on each kind of database."""
    return open_site(**database).serve()


@pytest.fixture
def local_site(open_site) -> Site:
    """The API without workers, for tests that the kind of database cannot affect."""
    return open_site().serve()
