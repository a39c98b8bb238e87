"""The service as a team uses it from cron, with a real worker and a real receiver of notices."""

import json
from datetime import UTC, datetime

import pytest

from narrowcast import Client, InputError, Spec
from narrowcast.service.storage.tables import DatasetRow, JobRow, ModelRow, NoticeRow
from tests.service.processes import run_command, wait_for
from tests.service.receiver import Receiver
from tests.service.samples import QUICK_JOB, write_data, write_model
from tests.service.test_notices import change

pytestmark = pytest.mark.slow


def test_three_nights(open_site, postgres, tmp_path):
    with Receiver() as receiver:
        site = open_site(database_url=postgres.create_database()).serve()
        with Client(site.url) as client:
            play(site, client, receiver, tmp_path)


def play(site, client, receiver, folder):
    hooks = receiver.settings | {"webhook_retry_seconds": " ".join(["1"] * 200)}
    data = write_data(folder / "reviews.npz")
    dataset = client.upload_dataset(data)

    def night(number, **options):
        retrained = write_model(folder / "model.onnx", seed=number)
        model = client.upload_model(retrained, name="sentiment")
        return client.submit(model.id, dataset.id, Spec(**QUICK_JOB), **options)

    def delivered(job):
        return [notice for notice in receiver.about(job.id) if notice.answer == 204]

    first = night(1, tags=["released"])
    with pytest.raises(InputError, match="has no result"):
        client.submit(first.model_id, dataset.id, from_job_id=first.id)
    worker = site.start_worker(**hooks)
    first = client.wait(first.id, timeout=120)
    wait_for(lambda: "notice delivered" in site.log(first.id)[-1])

    # On the second night the receiver is down, and the worker dies before it is back.
    receiver.answer = 503
    second = client.wait(night(2, from_job_id=first.id).id, timeout=120)
    wait_for(lambda: "answered 503" in site.log(second.id)[-1])
    assert "private-token" not in " ".join(site.log(second.id)) + worker.log
    worker.kill_all()
    change(site, NoticeRow, due_at=datetime.now(UTC))  # a try that was cut off waits a minute
    receiver.answer = 204

    third = night(3, from_job_id=second.id)
    history = [(job.id, job.model_version, job.parent_id) for job in client.jobs(name="sentiment")]
    assert history == [(third.id, 3, second.id), (second.id, 2, first.id), (first.id, 1, None)]
    wrong = client.submit(first.model_id, dataset.id, tuned_model_id=third.model_id)

    # A month later, a worker starts that keeps jobs for 30 days.
    site.make_older(JobRow, ModelRow, DatasetRow, days=31)
    site.start_worker(retention_days=30, **hooks)
    third = client.wait(third.id, timeout=120)
    report = client.report(third.id)
    assert report.from_plan.held and report.plan == client.report(first.id).plan
    assert report.holdout.jobs >= 3
    assert (third.result.metric, third.result.loss) == ("cosine", report.metrics[0].loss)

    for job in (first, second, third):
        [notice, *_] = wait_for(lambda job=job: delivered(job))
        assert notice.event["type"] == "job.succeeded" and notice.event["data"]["result"]["passed"]
        assert notice.event["data"]["result"] == job.result.model_dump(mode="json")
        assert {each.id for each in receiver.about(job.id)} == {f"msg_{job.id}"}
    assert len(receiver.about(first.id)) == 1 and all(each.is_signed for each in receiver.notices)

    wait_for(
        lambda: [model.version for model in client.uploads("models", name="sentiment")] == [3, 1]
    )
    assert [job.id for job in client.jobs(name="sentiment")] == [wrong.id, third.id, first.id]
    client.download(first.id, folder / "released.onnx")

    wrong = client.wait(wrong.id, timeout=120)
    assert (wrong.result.passed, wrong.result.verdict) == (False, "rejected")
    assert wrong.result.sha256 == site.get(f"/v1/models/{third.model_id}")["sha256"]
    with pytest.raises(InputError, match="is a check"):
        client.submit(third.model_id, dataset.id, from_job_id=wrong.id)

    client.download(third.id, folder / "tuned.onnx")
    files = folder / "model.onnx", folder / "tuned.onnx", "--data", data
    flags = f"--metric cosine --server {site.url} --name sentiment --tag audit --json".split()
    answer = json.loads(run_command("check", *files, *flags).stdout)
    assert answer["passed"] and answer["files"] == [] and answer["report"]["checked_sha256"]
    [audit] = client.jobs(tag="audit")
    assert (audit.id, audit.model_id) == (answer["job_id"], third.model_id)
    assert audit.tuned_model_name == "tuned.onnx for sentiment"
