import pytest

from tests.data.helpers import reader


@pytest.fixture
def read(tmp_path_factory):
    """Admits a dataset as a server would, then opens it as a job would."""
    return reader(tmp_path_factory.mktemp("work"))
