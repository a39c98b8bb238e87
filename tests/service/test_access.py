import json
import logging

import pytest
from typer.testing import CliRunner

from narrowcast.cli import app
from narrowcast.client import Client
from narrowcast.errors import InputError
from narrowcast.service.logs import JsonFormatter
from narrowcast.service.server import open_server
from tests.service.site import problem

OPEN_ROUTES = {"/healthz", "/v1/session"}


def keys(site, *arguments):
    result = CliRunner().invoke(
        app,
        ["keys", *arguments, "--json", "--home", str(site.settings.home)],
        env={"NARROWCAST_DATABASE_URL": site.settings.database_url},
        catch_exceptions=False,
    )
    return json.loads(result.stdout)


def bearer(key) -> dict[str, str]:
    return {"Authorization": f"Bearer {key['key']}"}


@pytest.fixture
def locked(open_site, database):
    site = open_site(**database)
    site.writer, site.reader = keys(site, "create", "ci"), keys(site, "create", "--read-only")
    return site.serve()


def test_loopback_needs_no_key_but_refuses_other_sites(local_site):
    def get(**headers):
        return local_site.http.get("/v1/jobs", headers=headers)

    for host in ("localhost:8000", "127.0.0.1", "[::1]:8000"):
        assert get(Host=host, Origin=f"http://{host}").status_code == 200
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com:8000"):
        assert "Host" in problem(get(Host=host), 403)
    for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
        assert "Origin" in problem(get(Origin=origin), 403)
    assert "default-src 'self'" in local_site.http.get("/").headers["Content-Security-Policy"]


def test_a_proxy_is_refused_until_there_is_a_key_and_keys_are_then_required_for_good(local_site):
    def get(path="/v1/jobs", **headers):
        return local_site.http.get(path, headers=headers)

    for name in ("Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP", "Via"):
        for path in ("/v1/jobs", "/"):
            assert "keys create" in problem(get(path, **{name: "proxy"}), 403)
    assert get().status_code == 200

    key, proxied = keys(local_site, "create"), {"Host": "tuning.test", "X-Forwarded-Proto": "https"}
    for headers in ({}, proxied):
        problem(get(**headers), 401)
        assert get(**headers, **bearer(key)).status_code == 200
    keys(local_site, "revoke", key["id"])
    problem(get(), 401)
    problem(local_site.serve().http.get("/v1/jobs"), 401)  # as after a restart


@pytest.mark.parametrize("name", ["", "  ", "ci\n"])
def test_a_key_needs_a_name(open_site, name):
    site = open_site()
    with pytest.raises(InputError, match="name"):
        keys(site, "create", name)
    assert keys(site, "list") == []


def test_only_the_default_home_gets_a_new_database_from_a_key(tmp_path):
    def run(*arguments):
        variables = {"HOME": str(tmp_path), "NARROWCAST_HOME": None}
        CliRunner().invoke(app, ["keys", *arguments], env=variables, catch_exceptions=False)

    for command in ("create", "list"):
        for home in (tmp_path / "mistyped", tmp_path):
            with pytest.raises(InputError, match="there is no database"):
                run(command, "--home", str(home))
    assert list(tmp_path.iterdir()) == []
    run("create")
    assert (tmp_path / ".narrowcast" / "narrowcast.db").is_file()


def test_any_other_address_refuses_to_start_without_a_key(open_site):
    settings = open_site().settings
    with pytest.raises(InputError, match="keys create"), open_server(settings, "0.0.0.0", 0):
        pytest.fail("the server started")


def test_every_route_needs_a_key_and_every_change_a_read_write_one(locked):
    paths = locked.get("/openapi.json")["paths"]
    assert set(paths) > OPEN_ROUTES
    for path in set(paths) - OPEN_ROUTES:
        for method in paths[path]:
            for headers in ({}, {"Authorization": "Bearer nc_wrong"}):
                assert "API key" in problem(locked.http.request(method, path, headers=headers), 401)
            as_reader = locked.http.request(method, path, headers=bearer(locked.reader))
            assert (as_reader.status_code == 403) == (method != "get"), (method, path)
    assert locked.post_job(headers=bearer(locked.writer)).status_code == 202
    assert locked.get("/healthz") == {"status": "ok"}


def test_a_browser_signs_in_and_out_and_revoking_ends_both_kinds_of_access(locked):
    def sign_in(secret):
        return locked.http.post("/v1/session", json={"api_key": secret})

    assert locked.get("/v1/session") == {"keys_required": True, "access": None, "key_name": None}
    assert "unknown or revoked" in problem(sign_in("nc_wrong"), 401)
    cookie = sign_in(locked.writer["key"]).headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie
    assert locked.writer["key"] not in cookie
    assert locked.post_job().status_code == 202
    assert "Origin" in problem(locked.post_job(headers={"Origin": "https://example.com"}), 403)
    locked.http.delete("/v1/session")
    problem(locked.post_job(headers={"Cookie": cookie.partition(";")[0]}), 401)

    sign_in(locked.writer["key"])
    with Client(locked.url, api_key=locked.writer["key"]) as client:
        assert len(list(client.jobs())) == 1
        keys(locked, "revoke", locked.writer["id"])
        with pytest.raises(InputError, match="valid API key"):
            list(client.jobs())
    problem(locked.post_job(), 401)
    with pytest.raises(InputError, match='no key "absent"'):
        keys(locked, "revoke", "absent")
    assert [bool(key["revoked_at"]) for key in keys(locked, "list")] == [True, False]


def test_keys_are_stored_only_as_hashes(open_site):
    site = open_site()
    secret = keys(site, "create", "findable")["key"]
    stored = b"".join(file.read_bytes() for file in site.settings.home.glob("narrowcast.db*"))
    assert b"findable" in stored
    assert secret.encode() not in stored


def test_a_name_cannot_forge_a_log_entry():
    name = 'x"}\n{"level": "error\x1b[2J'
    record = logging.makeLogRecord({"msg": "stored %s", "args": (name,), "job_id": "j1"})
    record.name, record.levelname = "narrowcast", "INFO"
    line = JsonFormatter().format(record)
    assert line.isprintable()
    assert json.loads(line).items() >= {"message": f"stored {name}", "job_id": "j1"}.items()
