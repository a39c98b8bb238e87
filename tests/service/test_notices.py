"""Notices of jobs' ends, to a real receiver. test_nights.py has them outlast a worker."""

import base64
import re
import time
from datetime import UTC, datetime, timedelta
from email.utils import formatdate

import pytest
import sqlalchemy as sa

from narrowcast.errors import InputError
from narrowcast.service.jobs.notices import forget_old_receivers, sending_notices
from narrowcast.service.settings import Settings, load_settings
from narrowcast.service.storage.tables import NoticeRow, ReceiverRow
from narrowcast.service.workers import registry
from tests.service import releases
from tests.service.processes import wait_for
from tests.service.receiver import SECRET, Receiver, deaf_address
from tests.service.site import problem
from tests.service.test_lifecycle import start

OTHER_SECRET = f"whsec_{base64.b64encode(bytes(32)).decode()}"


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def end_a_job(site) -> str:
    site.http.post(f"/v1/jobs/{(job := site.submit())}/cancel")
    return job


def logged(site, job: str, text: str) -> str:
    return wait_for(lambda: [line for line in site.log(job) if text in line])[0]


def change(site, table, **values) -> None:
    with site.database.write() as session:
        session.execute(sa.update(table).values(values))


def test_what_each_answer_means_for_the_next_try(open_site, receiver):
    site = open_site(webhook_retry_seconds="10 100 10 10 10", **receiver.settings).serve()
    assert "no such option" in problem(site.post_job(webhook_urls=receiver.url), 422)
    answers = [
        (500, {}, 10),
        (307, {"Location": receiver.url}, 100),
        (429, {"Retry-After": "60"}, 60),
        (503, {"Retry-After": formatdate(time.time() + 7200, usegmt=True)}, 7200),
        (503, {"Retry-After": "soon"}, 10),
    ]
    job = None
    for number, (receiver.answer, receiver.headers, pause) in enumerate(answers, 1):
        change(site, NoticeRow, due_at=datetime.now(UTC))
        line = logged(site, job := job or end_a_job(site), f"try {number} ")
        said = int(re.search(r"again in (\d+) s", line)[1])
        with site.database.read() as session:
            notice = session.scalars(sa.select(NoticeRow)).one()
        assert 0.98 * pause <= said <= 1.1 * pause + 1
        assert (notice.due_at - datetime.now(UTC)).total_seconds() == pytest.approx(said, abs=5)
    change(site, NoticeRow, due_at=datetime.now(UTC))
    assert "giving up" in logged(site, job, "try 6 ") and site.count(NoticeRow) == 0
    assert [each.event["type"] for each in receiver.notices] == ["job.cancelled"] * 6
    assert "private-token" not in str([vars(notice), site.log(job)])


def test_a_receiver_that_answers_410_gets_nothing_more_at_that_address(open_site, receiver):
    site, receiver.answer = open_site(**receiver.settings).serve(), 410
    logged(site, end_a_job(site), "gets no more notices")
    site.serve()  # as after a restart
    logged(site, end_a_job(site), "has answered 410")
    assert len(receiver.notices) == 1

    receiver.answer = 204
    moved = open_site(webhook_urls=f"{receiver.url}?2", webhook_secrets=SECRET).serve()
    logged(site, end_a_job(site), "notice delivered")
    assert len(receiver.notices) == 2 and moved.count(ReceiverRow) == 2


@pytest.mark.parametrize("secrets", [f"{SECRET},{OTHER_SECRET}", f"{OTHER_SECRET},{SECRET}"])
def test_either_of_a_receivers_secrets_verifies_a_notice(open_site, receiver, secrets):
    with deaf_address() as deaf:
        urls, secrets = f"{deaf} {receiver.url}", f"{OTHER_SECRET} {secrets}"
        site = open_site(webhook_urls=urls, webhook_secrets=secrets).serve()
        logged(site, job := end_a_job(site), "no answer")
        [notice] = wait_for(lambda: receiver.about(job))
    assert notice.is_signed


def test_a_job_is_announced_although_no_worker_has_the_settings(open_site, receiver):
    site = open_site(**receiver.settings).serve()
    job = site.submit(rules=[{"name": "absent", "precisions": ["fp32"]}])
    site.start_worker(webhook_urls="", webhook_secrets="")
    [notice] = wait_for(lambda: receiver.about(job))
    assert (notice.event["type"], notice.is_signed) == ("job.failed", True)


def test_a_notice_waits_a_week_for_a_process_that_has_its_address(site, receiver):
    knowing = Settings(home=site.settings.home, **receiver.settings)
    with sending_notices(knowing, site.database):
        pass
    jobs = [end_a_job(site) for _ in range(5)]
    site.http.delete(f"/v1/jobs/{jobs[0]}")
    with sending_notices(knowing, site.database), sending_notices(knowing, site.database):
        wait_for(lambda: site.count(NoticeRow) == 0)
    assert sorted(each.event["data"]["id"] for each in receiver.notices) == jobs

    job = end_a_job(site)
    for days, left in [(6, 1), (8, 0)]:
        change(site, ReceiverRow, last_seen_at=datetime.now(UTC) - timedelta(days=days))
        with site.database.write() as session:
            forget_old_receivers(session)
        assert site.count(NoticeRow) == site.count(ReceiverRow) == left
    assert "notice was dropped" in site.log(job)[-1]


def test_the_unsent_notices_of_117f1d6_are_sent(open_site, database, receiver, tmp_path):
    releases.restore(releases.FOLDER / "117f1d6", tmp_path / "home", database.get("database_url"))
    site = open_site(**database)
    with site.database.read() as session:
        old_address = session.scalars(sa.select(ReceiverRow.id)).one()
    with sending_notices(Settings(home=tmp_path, **receiver.settings), site.database):
        with site.database.read() as session:
            [new_address] = set(session.scalars(sa.select(ReceiverRow.id))) - {old_address}
        change(site, NoticeRow, receiver_id=new_address)
        wait_for(lambda: site.count(NoticeRow) == 0)
    jobs = [each.event["data"] for each in receiver.notices]
    passed = {
        job["tags"][0]: job["result"]["passed"] for job in jobs if job["result"] and job["tags"]
    }
    assert len(jobs) == 7 and (passed["check"], passed["unverified"]) == (True, False)


def test_a_job_that_the_fleet_gives_up_is_announced_once(open_site, receiver):
    site = open_site(max_lost_workers=2, **receiver.settings).serve()
    site.register_worker("gpu", device="cuda:0", targets=[])
    lost, hopeless = site.submit(), site.submit(target="cuda")
    site.register_worker("gpu", device="cuda:0", targets=[], faults={"cuda": "no driver " * 9999})
    for _ in range(2):
        start(site, lost)
        site.register_worker("worker", gone=True)
        with site.database.write() as session:
            registry.fail_hopeless_jobs(session, site.settings)
            registry.reap_dead_workers(session, site.settings)
    wait_for(lambda: site.count(NoticeRow) == 0)
    events = [notice.event for notice in receiver.notices]
    assert [(each["type"], each["data"]["id"], each["data"]["error_code"]) for each in events] == [
        ("job.failed", hopeless, "device"),
        ("job.failed", lost, "workers_lost"),
    ]
    assert len(str(events[0])) < 10_000


@pytest.mark.parametrize(
    ("urls", "secrets", "setting"),
    [
        ("http://127.0.0.1/private", "", "SECRETS"),
        ("http://127.0.0.1/private", "whsec_private", "SECRETS"),
        ("http://127.0.0.1/private http://127.0.0.1/other", SECRET, "SECRETS"),
        ("http://127.0.0.1/private", f"{SECRET},whsec_private", "SECRETS"),
        ("127.0.0.1/private", SECRET, "URLS"),
    ],
)
def test_a_bad_setting_is_named_but_not_shown(monkeypatch, tmp_path, urls, secrets, setting):
    monkeypatch.setenv("NARROWCAST_WEBHOOK_URLS", urls)
    monkeypatch.setenv("NARROWCAST_WEBHOOK_SECRETS", secrets)
    with pytest.raises(InputError, match=f"correct NARROWCAST_WEBHOOK_{setting}:") as refusal:
        load_settings(tmp_path)
    assert "private" not in str(refusal.value) and SECRET not in str(refusal.value)
