"""Names, versions, tags, searches and deletion. No job needs to run for these."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from narrowcast import Client, InputError
from narrowcast.cli import app
from narrowcast.measure.cache import OF_DATA
from narrowcast.service.retention import delete_expired
from narrowcast.service.storage.tables import (
    BlobRow,
    CacheRow,
    DatasetRow,
    JobRow,
    ModelRow,
    TagRow,
)
from narrowcast.workers.shared_cache import SharedCache
from tests.service.samples import build_model, write_data, write_model
from tests.service.site import problem
from tests.service.test_uploads import read_in_this_process


def store_model(site, name, seed=1):
    return site.store(write_model(site.folder / name, seed=seed))


def test_uploads_under_one_name_are_versions(site, monkeypatch):
    read_in_this_process(monkeypatch, site.folder)
    file = write_model(site.folder / "export.onnx", seed=2)
    with Client(site.url) as client:
        job = client.submit(**site.inputs)
        first = client.rename("models", job.model_id, "team/sentiment")
        assert (client.job(job.id).model_name, first.version) == ("team/sentiment", 1)
        second = client.upload_model(file, name=first.name, tags="candidate")
        assert (second.version, second.tags) == (2, ["candidate"])

        query, files = {"name": first.name, "tag": ["b", "a"]}, {"file": file.read_bytes()}
        again = site.http.post("/v1/models", params=query, files=files).json()
        assert (again["id"], again["tags"]) == (second.id, ["a", "b", "candidate"])
        assert client.upload_model(file, name=first.name, tags=["c"]).id == second.id
        assert [each.id for each in client.uploads("models", tag="c")] == [second.id]
        with pytest.raises(InputError, match='already version 2 of "team/sentiment"'):
            client.rename("models", site.store(file), first.name)

        check = client.submit(job.model_id, job.dataset_id, tuned_model_id=second.id)
        with pytest.raises(InputError, match="uses this model"):
            client.delete("models", second.id)
        with pytest.raises(InputError, match="needs samples"):
            client.submit(job.model_id, tuned_model_id=second.id)
        client.cancel(check.id)
        client.cancel(client.submit(second.id).id)
        client.delete("models", second.id)
        assert client.rename("models", store_model(site, "new.onnx"), first.name).version == 3


def test_jobs_are_found_by_name_tag_short_id_and_date(site):
    with Client(site.url) as client:

        def found(**filters):
            return [job.id for job in client.jobs(**filters)][::-1]

        a = client.submit(**site.inputs, tags=["nightly", "release-1.0"])
        b = client.submit(store_model(site, "other.onnx"), tags=["nightly"], parent_id=a.id)
        c = client.retry(client.cancel(b.id).id)
        assert (b.parent_id, c.parent_id, c.tags) == (a.id, b.id, ["nightly"])

        assert found(name="other.onnx") == [b.id, c.id] and found(name="other") == []
        assert found(tag="release-1.0") == found(id=a.id[-6:]) == found(id=a.id) == [a.id]
        assert found(tag="nightly", name="other.onnx", status="queued") == [c.id]
        elsewhere = b.created_at.astimezone(timezone(timedelta(hours=5)))
        assert found(since=elsewhere) == [b.id, c.id] and found(before=elsewhere) == [a.id]
        assert found(tag="nightly", since=b.created_at, before=c.created_at) == [b.id]
        assert len(found(since=a.created_at.date(), before="9999-12-31")) == 3
        assert found(since="99991231") == found(before="1900-01-01") == []

        page = site.get("/v1/jobs", tag="nightly", limit=2)
        rest = site.get("/v1/jobs", tag="nightly", cursor=page["next_cursor"])
        assert [job["id"] for job in page["items"] + rest["items"]] == [c.id, b.id, a.id]
        assert client.tag("jobs", a.id, add="kept", remove=["nightly"]) == ["kept", "release-1.0"]
        assert found(tag="nightly") == [b.id, c.id] and found(tag="kept") == [a.id]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda tag: client.tag("jobs", b.id, add=tag), "abcdefgh"))
        assert client.job(b.id).tags == [*"abcdefgh", "nightly"]


def test_a_search_matches_a_part_of_a_name_in_any_case(site):
    names = ["Détecteur (100%)", "DÉTECTEUR", "detect_v2", "Λόγος", "a\\b"]
    ids = [
        site.submit(model_name=name, tags=["even"] * (n % 2 == 0)) for n, name in enumerate(names)
    ]

    def found(search, **filters):
        jobs = site.get("/v1/jobs", search=search, **filters)["items"]
        return sorted(ids.index(job["id"]) for job in jobs)

    assert found("déTECT") == [0, 1] and found("ΛΌΓΟΣ") == [3]
    assert [found(part) for part in ("%", " (1", "_", "\\", ".", "\0")] == [
        [0],
        [0],
        [2],
        [4],
        [],
        [],
    ]
    assert found("tect", tag="even", status="queued") == [0, 2]
    assert found("tect", limit=1, cursor=ids[2]) == [1]


def test_a_draft_expires_unless_it_is_used_named_tagged_or_sent_for_good(site, monkeypatch, caplog):
    def send(seed, **query):
        content = build_model(seed=seed).SerializeToString()
        return site.http.post(
            "/v1/models", params=query, files={"file": ("m.onnx", content)}
        ).json()

    read_in_this_process(monkeypatch, site.folder)
    spare, used, named, tagged, sent, skipped = (send(seed, draft=True) for seed in range(1, 7))
    week = datetime.fromisoformat(spare["expires_at"]) - datetime.fromisoformat(spare["created_at"])
    assert week == timedelta(days=7)
    assert site.post_job(model_id=spare["id"], model_name="x", metric="accuracy").status_code == 422
    assert site.get(f"/v1/models/{spare['id']}") == spare

    job = site.submit(model_id=used["id"])
    site.http.post(f"/v1/jobs/{job}/cancel")
    site.http.delete(f"/v1/jobs/{job}")
    site.http.patch(f"/v1/models/{named['id']}", json={"name": "n"})
    site.http.patch(f"/v1/models/{tagged['id']}", json={"add_tags": ["t"]})
    assert send(5)["id"] == sent["id"] == send(5, draft=True)["id"]
    site.get("/v1/models", sha256=skipped["sha256"])
    site.make_older(ModelRow, days=8)
    recent = send(7, draft=True)
    with caplog.at_level("INFO"):
        delete_expired(site.backend, threading.Event())
    assert f"{spare['id']} (m.onnx, a draft) after 7 days" in caplog.text
    left = {each["id"]: each["version"] for each in site.get("/v1/models")["items"]}
    versions = [
        left.get(each["id"]) for each in (spare, used, named, tagged, sent, skipped, recent)
    ]
    assert versions == [None, 1, 1, 2, 3, 4, 0]


def test_a_filter_that_is_not_understood_never_lists_everything(local_site):
    http, job = local_site.http, local_site.submit()
    for query, message in [
        ("stauts=failed", 'did you mean "status"'),
        ("status=failed&status=queued", "repeated"),
        ("tag=", "tag"),
        ("name=", "name"),
        ("id=abc", "at least 6"),
        ("before=last+week", "such as 2026-01-31"),
    ]:
        assert message in problem(http.get(f"/v1/jobs?{query}"), 422)
    for path, methods in local_site.get("/openapi.json")["paths"].items():
        for method in methods if path != "/healthz" else ():
            answer = http.request(method, f"{path.replace('{job_id}', job)}?force=1")
            assert "no query parameter 'force'" in problem(answer, 422), path
    assert "a tag must be" in problem(local_site.post_job(tags=["two words"]), 422)
    assert 'no job "absent"' in problem(local_site.post_job(parent_id="absent"), 404)
    assert "printable" in problem(http.post("/v1/models?name=a%0Ab", files={"file": b""}), 422)
    assert "no such option" in problem(http.patch(f"/v1/jobs/{job}", json={"tag": "x"}), 422)


def test_retention_spares_what_is_tagged_recent_active_or_in_use(open_site, database, caplog):
    site = open_site(retention_days=7, **database).serve()
    with Client(site.url) as client:
        models = [store_model(site, f"{seed}.onnx", seed) for seed in range(5)]
        site.store(write_data(site.folder / "unused.npz"))
        tagged = client.cancel(client.submit(models[0], tags="keep").id)
        old = client.cancel(client.submit(models[1]).id)
        waiting, late = client.submit(models[2]), client.submit(models[3])
        client.tag("models", models[4], add="keep")
        site.make_older(JobRow, ModelRow, DatasetRow, days=8)
        late = client.cancel(late.id)
        assert late.expires_at == late.finished_at + timedelta(days=7)
        assert tagged.expires_at is waiting.expires_at is None
        ends = [site.get(f"/v1/models/{each}")["expires_at"] for each in models]
        expected = [None, client.job(old.id).expires_at, None, late.expires_at, None]
        assert [end and datetime.fromisoformat(end) for end in ends] == expected

        with caplog.at_level("INFO"):
            delete_expired(site.backend, threading.Event())
        assert f"job {old.id} (1.onnx v1) after 7 days" in caplog.text
        assert f"model {models[1]} (1.onnx v1) after 7 days" in caplog.text
        assert {job.id for job in client.jobs()} == {tagged.id, waiting.id, late.id}
        assert {model.id for model in client.uploads("models")} == {*models} - {models[1]}
        assert (site.count(DatasetRow), site.count(BlobRow)) == (0, 4)

        # An old file is in use again when a script uploads it, skips that, or submits a job.
        sent, skipped, used = (store_model(site, f"{seed}.onnx", seed) for seed in (5, 6, 7))
        site.make_older(ModelRow, days=8)
        site.upload("models", (site.folder / "5.onnx").read_bytes(), "5.onnx")
        client.upload_model(site.folder / "6.onnx")
        client.delete("jobs", client.cancel(client.submit(used).id).id)
        delete_expired(site.backend, threading.Event())
        assert {model.id for model in client.uploads("models")} > {sent, skipped, used}


def test_the_uses_of_held_out_samples_outlast_a_full_cache_and_one_name_of_the_data(
    open_site, database
):
    site = open_site(cache_bytes=150, **database).serve()
    with site.database.read() as session:
        job = session.get_one(JobRow, site.submit())
    for key in (OF_DATA, "older", "newer"):
        (entry := site.folder / key).write_text(key.ljust(100))
        with closing(SharedCache(site.backend, job, site.folder, lambda: None)) as cache:
            cache.store(key, entry)
    twin = site.store((site.folder / "data.npz").rename(site.folder / "twin.npz"))
    site.http.post(f"/v1/jobs/{job.id}/cancel")
    site.http.delete(f"/v1/datasets/{job.dataset_id}")
    with site.database.read() as session:
        assert set(session.scalars(sa.select(CacheRow.key))) == {OF_DATA, "newer"}
    site.http.delete(f"/v1/datasets/{twin}")
    assert (site.count(CacheRow), site.count(BlobRow)) == (0, 1)


def test_the_commands_search_tag_rename_and_delete(local_site):
    def run(line):
        arguments = [*line.split(), "--server", local_site.url]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    job, other, model = local_site.submit(), local_site.submit(), local_site.inputs["model_id"]
    assert "version 1 of sentiment" in run(f"models rename {model} sentiment")
    assert json.loads(run(f"jobs tag {job[-6:]} old spare --json")) == {"tags": ["old", "spare"]}
    assert run(f"jobs tag {job} spare --remove").endswith(": old\n")
    _, line = run("jobs list --name sentiment --tag old --since 2020-01-01").splitlines()
    assert line.startswith(job) and "sentiment v1" in line and line.endswith("old")
    assert run(f"jobs list --id {job[-6:]} --before 2020-01-01 --json") == "[]\n"
    run(f"models tag {model} live")
    assert model in run("models list --name sentiment --tag live")

    with pytest.raises(InputError, match="cancel it first"):
        run(f"jobs delete {job}")
    for each in (job, other):
        run(f"jobs cancel {each[-6:]}")
    assert json.loads(run(f"jobs delete {job[-6:]} {other} --json")) == {"deleted": [job, other]}
    run(f"models delete {model}")
    run(f"datasets delete {local_site.inputs['dataset_id']}")
    assert [local_site.count(table) for table in (JobRow, BlobRow, TagRow)] == [0, 0, 0]
    with pytest.raises(InputError, match="there is no job"):
        run(f"jobs delete {job}")
