"""Jobs that give a verdict without a search."""

import json

import pytest

from narrowcast import Client, InputError, Spec
from tests.service.processes import run_command
from tests.service.samples import QUICK_JOB, write_data, write_model


def test_a_night_starts_from_the_last_and_its_model_is_checked(site, tmp_path):
    spec, data = Spec(**QUICK_JOB), write_data(tmp_path / "data.npz")
    with Client(site.url) as client:
        models = [client.upload_model(write_model(tmp_path / f"{n}.onnx", seed=n)) for n in (0, 1)]
        dataset = client.upload_dataset(data)
        first = client.submit(models[0].id, dataset.id, spec)
        with pytest.raises(InputError, match="has no result"):
            client.submit(models[1].id, dataset.id, spec, from_job_id=first.id)
        waiting = client.submit(models[0].id, dataset.id, tuned_model_id=models[1].id)
        assert site.http.delete(f"/v1/models/{models[1].id}").status_code == 409

        site.start_worker()
        wrong = client.wait(waiting.id, timeout=120)
        assert (wrong.result.accepted, wrong.result.verdict) == (False, "rejected")
        assert (wrong.tuned_model_name, wrong.result.sha256) == ("1.onnx", models[1].sha256)
        with pytest.raises(InputError, match="is a check"):
            client.submit(models[1].id, dataset.id, spec, from_job_id=wrong.id)
        with pytest.raises(InputError, match="needs samples"):
            client.submit(models[0].id, tuned_model_id=models[1].id)

        client.wait(first.id, timeout=120)
        assert site.http.delete(f"/v1/models/{models[0].id}").status_code == 204
        second = client.submit(models[1].id, dataset.id, spec, from_job_id=first.id)
        assert client.wait(second.id, timeout=120).from_job_id == first.id
        report = client.report(second.id)
        assert report.from_plan.held and report.plan == client.report(first.id).plan
        assert report.holdout.jobs == 3
        client.download(second.id, tmp_path / "tuned.onnx")

    files = tmp_path / "1.onnx", tmp_path / "tuned.onnx", "--data", data
    done = run_command("check", *files, *f"--metric cosine --server {site.url} --json".split())
    answer = json.loads(done.stdout)
    assert answer["passed"] and answer["files"] == [] and answer["report"]["checked_sha256"]
