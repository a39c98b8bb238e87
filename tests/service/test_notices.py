"""One try of a notice, and the settings. test_nights.py has a worker send them."""

import json

import pytest

from narrowcast.errors import InputError
from narrowcast.service.jobs.queue import JobQueue
from narrowcast.service.settings import load_settings
from narrowcast.service.workers import registry
from tests.service.receiver import SECRET, Receiver, deaf_address
from tests.service.site import problem
from tests.service.test_lifecycle import start


def test_what_each_answer_means_for_the_next_try(open_site, monkeypatch):
    with Receiver() as receiver, deaf_address() as deaf:
        site = open_site(
            webhook_urls=f"{receiver.url} {deaf}",
            webhook_secrets=f"{SECRET} {SECRET}",
            webhook_retry_seconds="10 100",
        ).serve()
        queued = []
        monkeypatch.setattr(JobQueue, "send", lambda *given: queued.append(given[-1]))
        assert "no such option" in problem(site.post_job(webhook_urls=receiver.url), 422)
        job = site.submit()
        for _ in range(2):
            site.http.post(f"/v1/jobs/{job}/cancel")
        listening, absent = queued
        assert "private-token" not in str(listening)

        def pause_after(answer, number=1, **headers):
            receiver.answer, receiver.headers = answer, headers
            return site.backend.notices.deliver(listening | {"number": number})

        assert 10 <= pause_after(500) <= 11
        assert 100 <= pause_after(307, number=2, Location=receiver.url) <= 110
        assert 60 <= pause_after(429, **{"Retry-After": "60"}) <= 66
        assert pause_after(500, number=3) is None and "giving up" in site.log(job)[-1]
        assert pause_after(410) is None and "giving up" in site.log(job)[-1]
        assert pause_after(200) is None and "delivered" in site.log(job)[-1]
        assert [each.event["type"] for each in receiver.notices] == ["job.cancelled"] * 6
        assert site.backend.notices.deliver(absent) and "no answer" in site.log(job)[-1]


def test_a_job_that_the_fleet_gives_up_is_announced_once(open_site, monkeypatch):
    options = {"webhook_urls": "http://127.0.0.1/hook", "webhook_secrets": SECRET}
    site = open_site(max_lost_workers=2, **options).serve()
    queued = []
    monkeypatch.setattr(JobQueue, "send", lambda *given: queued.append(given[-1]))
    site.register_worker("gpu", device="cuda:0", targets=[])
    lost, hopeless = site.submit(), site.submit(target="cuda")
    site.register_worker("gpu", device="cuda:0", targets=[], faults={"cuda": "no driver " * 9999})
    for _ in range(2):
        start(site, lost)
        site.register_worker("worker", gone=True)
        with site.database.write() as session:
            registry.fail_hopeless_jobs(session, site.settings)
            registry.reap_dead_workers(session, site.settings)
    events = [json.loads(delivery["body"]) for delivery in queued]
    assert [(each["type"], each["data"]["id"], each["data"]["error_code"]) for each in events] == [
        ("job.failed", hopeless, "device"),
        ("job.failed", lost, "workers_lost"),
    ]
    assert len(queued[0]["body"]) < 10_000


@pytest.mark.parametrize(
    ("urls", "secrets", "setting"),
    [
        ("http://127.0.0.1/private", "", "SECRETS"),
        ("http://127.0.0.1/private", "whsec_private", "SECRETS"),
        ("http://127.0.0.1/private http://127.0.0.1/other", SECRET, "SECRETS"),
        ("127.0.0.1/private", SECRET, "URLS"),
    ],
)
def test_a_bad_setting_is_named_but_not_shown(monkeypatch, tmp_path, urls, secrets, setting):
    monkeypatch.setenv("NARROWCAST_WEBHOOK_URLS", urls)
    monkeypatch.setenv("NARROWCAST_WEBHOOK_SECRETS", secrets)
    with pytest.raises(InputError, match=f"correct NARROWCAST_WEBHOOK_{setting}:") as refusal:
        load_settings(tmp_path)
    assert "private" not in str(refusal.value) and SECRET not in str(refusal.value)
