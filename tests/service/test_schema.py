from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from narrowcast.errors import ServerError
from narrowcast.service.settings import Settings
from narrowcast.service.storage.schema import migrate, migration_connection


def assert_matches_the_code(site) -> None:
    with migration_connection(site.database) as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "narrowcast:migrations")
        command.check(config)


def test_processes_that_start_together_make_the_schema_that_the_code_expects(
    open_site, database, tmp_path
):
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(migrate, [Settings(home=tmp_path / "home", **database)] * 3))) == 1
    assert_matches_the_code(open_site(**database))


def test_a_database_from_a_newer_release_is_left_alone(open_site):
    site = open_site()
    with site.database.write() as session:
        session.execute(sa.text("UPDATE alembic_version SET version_num = 'future'"))
    with pytest.raises(ServerError, match="newer Narrowcast"):
        migrate(site.settings)
