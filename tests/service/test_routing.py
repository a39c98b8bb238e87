import json

import pytest

from narrowcast.service.jobs.routing import pool_of
from narrowcast.service.storage.tables import JobRow, ReportRow
from tests.service import releases
from tests.service.site import problem

A100 = {"device": "cuda:0", "hardware": "NVIDIA A100-SXM4-80GB", "targets": ["cuda", "tensorrt"]}
A10 = {"device": "cuda:0", "hardware": "NVIDIA A10", "targets": ["cuda"], "labels": ["Edge"]}
ON_GPU = {"target": "cuda", "precisions": ["fp16"]}


@pytest.fixture
def offers(local_site):
    """Submits a job, and tells which of the workers it is offered to, and why it waits."""

    def submit(workers, **options):
        job = local_site.submit(**options)
        waiting = local_site.backend.queue.waiting_offers
        offered = {worker.id for worker in workers if job in waiting(pool_of(worker)).values()}
        return offered, local_site.job(job)["message"]

    return submit


def test_a_gpu_job_is_emulated_only_when_asked(local_site, offers):
    fleet = [local_site.register_worker("cpu")]
    refusal = problem(local_site.post_job(**ON_GPU), 422)
    assert "--device cuda:0" in refusal and "`emulate`" in refusal
    assert "emulate" not in problem(local_site.post_job(**ON_GPU, confidence=0.9), 422)
    assert local_site.count(JobRow) == 0
    assert offers(fleet, **ON_GPU, emulate=True) == ({"cpu"}, "waiting for a free CPU worker")


def test_an_openvino_job_goes_to_cpu_workers_with_the_extra(local_site, offers):
    install = 'pip install ".[openvino]"'
    _, reason = offers([], target="openvino")
    assert "a CPU worker with OpenVINO, but none is registered" in reason and install in reason
    fleet = [local_site.register_worker("plain")]
    for emulate in (False, True):
        assert install in problem(local_site.post_job(target="openvino", emulate=emulate), 422)
    fleet.append(local_site.register_worker("extra", targets=["cpu", "openvino"]))
    offered, reason = offers(fleet, target="openvino", emulate=True)
    assert (offered, reason) == ({"extra"}, "waiting for a free CPU worker with OpenVINO")
    assert offers(fleet)[0] == {"plain", "extra"}


def test_jobs_go_by_target_and_device(local_site, offers):
    traits = {"cpu": {}, "a100": A100, "a10": A10}
    fleet = [local_site.register_worker(name, **each) for name, each in traits.items()]
    assert offers(fleet)[0] == {"cpu"}
    assert offers(fleet, **ON_GPU)[0] == {"a100", "a10"}
    assert offers(fleet, **ON_GPU, emulate=True)[0] == {"cpu"}
    assert offers(fleet, target="tensorrt")[0] == {"a100"}
    assert offers(fleet, **ON_GPU, device="a10")[0] == {"a10"}
    assert offers(fleet, **ON_GPU, device="A100")[0] == {"a100"}
    assert offers(fleet, **ON_GPU, device="edge")[0] == {"a10"}
    assert "NVIDIA A10" in problem(local_site.post_job(**ON_GPU, device="H100"), 422)


def test_a_job_is_refused_unless_a_worker_has_its_targets_kind_of_device(local_site, offers):
    fleet = [local_site.register_worker("cpu"), local_site.register_worker("a10", **A10)]
    assert "--device webgpu:0" in problem(local_site.post_job(target="webgpu"), 422)
    radeon = {"device": "webgpu:0", "hardware": "AMD Radeon", "targets": ["webgpu"]}
    fleet.append(local_site.register_worker("radeon", **radeon))
    assert offers(fleet, target="webgpu")[0] == {"radeon"}
    assert offers(fleet, **ON_GPU)[0] == {"a10"}


def test_a_job_goes_to_the_target_of_the_job_that_it_starts_from(local_site, offers):
    fleet = [local_site.register_worker("cpu"), local_site.register_worker("a10", **A10)]
    earlier = local_site.submit(**ON_GPU)
    report = json.loads((releases.FOLDER / "578db6a" / "report.json").read_text())
    report["spec"]["target"] = report["plan"]["target"] = "cuda"
    with local_site.database.write() as session:
        session.get_one(JobRow, earlier).status = "succeeded"
        session.add(ReportRow(job_id=earlier, report=report))
    assert offers(fleet, from_job_id=earlier)[0] == {"a10"}


def test_a_gpu_job_waits_for_its_worker_until_that_is_deleted(local_site, offers):
    fleet = [local_site.register_worker("cpu"), local_site.register_worker("gpu", gone=True, **A10)]
    offered, reason = offers(fleet, **ON_GPU)
    assert offered == set()
    assert "NVIDIA A10 on box has been away since" in reason
    assert local_site.get("/v1/workers/gpu")["status"] == "away"

    assert "stop it first" in problem(local_site.http.delete("/v1/workers/cpu"), 409)
    assert local_site.http.delete("/v1/workers/gpu").status_code == 204
    assert [worker["id"] for worker in local_site.get("/v1/workers")["items"]] == ["cpu"]
    [job] = local_site.get("/v1/jobs")["items"]
    assert (job["status"], job["error_code"]) == ("failed", "device")
    assert job["error"] == problem(local_site.post_job(**ON_GPU), 422)


def test_a_job_that_no_worker_can_run_says_why(local_site, offers):
    fault = "libnvinfer.so.10 is missing"
    fleet = [local_site.register_worker("a10", faults={"tensorrt": fault}, **A10)]
    assert fault in problem(local_site.post_job(target="tensorrt"), 422)
    assert local_site.post_job(target="tensorrt", emulate=True).status_code == 202
    check = {"target": "tensorrt", "tuned_model_id": local_site.inputs["model_id"]}
    refusal = problem(local_site.post_job(**check), 422)
    assert fault in refusal and "emulate" not in refusal
    assert local_site.get("/v1/workers/a10")["faults"] == {"tensorrt": fault}

    fleet.append(local_site.register_worker("a100", **A100))
    assert offers(fleet, target="tensorrt")[0] == {"a100"}
    assert fault in problem(local_site.post_job(target="tensorrt", device="edge"), 422)


def test_a_worker_that_is_being_tested_or_once_worked_is_waited_for(local_site, offers):
    fleet = [local_site.register_worker("new", gone=True, **A10 | {"targets": []})]
    assert offers(fleet, **ON_GPU)[0] == set()
    assert "NVIDIA A10 on box" in offers(fleet, **ON_GPU, device="edge")[1]
    local_site.register_worker("new", gone=True, faults={"cuda": "GPU is lost"}, **A10)
    assert offers(fleet, **ON_GPU)[1].endswith("UTC: GPU is lost")
