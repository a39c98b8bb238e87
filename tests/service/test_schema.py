from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from narrowcast.client import Client
from narrowcast.errors import ServerError
from narrowcast.service.settings import Settings
from narrowcast.service.storage.schema import migrate, migration_connection
from tests.service import releases
from tests.service.samples import build_model, cosine_between, write_model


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


@pytest.mark.parametrize("release", sorted(releases.FOLDER.iterdir()), ids=lambda path: path.name)
def test_each_releases_database_still_works(open_site, database, release, tmp_path):
    key = releases.restore(release, tmp_path / "home", database.get("database_url"))
    site = open_site(require_keys=True, **database).serve()
    assert_matches_the_code(site)
    with Client(site.url, api_key=key) as client:
        jobs = {job.status: job for job in client.jobs()}
        assert set(jobs) == {"queued", "cancelled", "failed", "succeeded"}
        done = jobs["succeeded"]
        assert client.trials(done.id) == client.report(done.id).trials
        [tuned] = client.download(done.id, tmp_path / "tuned.onnx")
        original = build_model(width=releases.WIDTH).SerializeToString()
        assert 0.99 < cosine_between(original, tuned, width=releases.WIDTH) < 1
        [model] = client.uploads("models", name=done.model_name)
        assert (model.version, model.tags, done.model_version) == (1, [], 1)
        assert done.result.loss == client.report(done.id).metrics[0].loss > 0
        assert list(client.jobs(name=model.name, id=done.id[-6:])) == [done]
        assert client.tag("jobs", done.id, add="kept") == ["kept"]
        retrained = write_model(tmp_path / model.name, width=releases.WIDTH, seed=1)
        assert client.upload_model(retrained).version == 2
        assert client.retry(jobs["cancelled"].id).status == "queued"

        site.start_worker()
        assert client.wait(jobs["queued"].id, timeout=120).result.accepted
