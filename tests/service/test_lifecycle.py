"""The fence that makes a job end exactly once."""

import logging

import pytest

from narrowcast.report import Progress
from narrowcast.service.jobs import lifecycle
from narrowcast.service.jobs.lifecycle import Claim, LostJobError
from narrowcast.service.storage.tables import JobRow
from narrowcast.workers.recorder import MAX_LOG_LINES, Recorder


def start(site, job_id: str) -> Claim:
    worker = site.register_worker("worker")
    with site.database.write() as session:
        job = session.get_one(JobRow, job_id)
        lifecycle.start(session, job, worker)
    return Claim(job.id, job.attempts)


def test_only_the_current_attempt_can_write(site):
    job = site.submit()
    first = start(site, job)
    with site.database.write() as session:
        lifecycle.hand_back(session, first.job(session), "its worker froze")
    stale, current = Recorder(site.database, first), Recorder(site.database, start(site, job))
    current.record(Progress(stage="probe", fraction=0.5, message="current\0"))
    current.flush()
    stale.record(Progress(stage="confirm", fraction=0.9, message="stale"))
    with pytest.raises(LostJobError):
        stale.flush()
    assert (site.job(job)["progress"], site.job(job)["message"]) == (0.5, "current\ufffd")

    site.http.post(f"/v1/jobs/{job}/cancel")
    with pytest.raises(LostJobError):
        current.flush()


def test_a_job_whose_only_worker_is_dead_says_so(local_site):
    job = local_site.submit()
    start(local_site, job)
    assert local_site.job(job)["message"] == "starting"
    local_site.register_worker("worker", gone=True)
    assert "stopped answering" in local_site.job(job)["message"]


def test_a_talkative_job_cannot_fill_the_database(local_site):
    job = local_site.submit()
    recorder = Recorder(local_site.database, start(local_site, job))
    for _ in range(MAX_LOG_LINES + 100):
        recorder.log(logging.DEBUG, "again")
    recorder.flush()
    log = local_site.log(job)
    assert log.count("again") == MAX_LOG_LINES - 1
    assert "log is full" in log[-1]
