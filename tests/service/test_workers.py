"""Real workers and real jobs, with the faults that they must survive."""

import os
import signal
import sys

import pytest
import sqlalchemy as sa

from narrowcast.service.storage.tables import CacheRow, JobTotalRow
from tests.service.processes import has_ended, run_command, wait_for
from tests.service.samples import cosine_between
from tests.service.site import problem

pytestmark = pytest.mark.slow

IMPATIENT = {"worker_grace_seconds": 2}


def hold_job(worker):
    """Freeze the worker's job as it starts, so that no test has to race it."""
    process = worker.job_process()
    process.suspend()
    return process


def times_finished(site) -> int:
    with site.database.read() as session:
        return session.scalar(sa.select(sa.func.sum(JobTotalRow.jobs)))


def assert_succeeded(site, job_id: str, *, attempts: int) -> None:
    job = site.ended(job_id)
    assert (job["status"], job["attempts"]) == ("succeeded", attempts), site.log(job_id)
    tuned = site.http.get(f"/v1/jobs/{job_id}/model").content
    assert 0.99 < cosine_between(site.folder / "model.onnx", tuned) < 1


def test_jobs_run_by_priority_and_a_worker_outlives_cancels_and_crashes(site):
    low, high, middle = (site.submit(priority=priority) for priority in (-1, 5, 0))
    secrets = dict.fromkeys(["HF_TOKEN", "GITHUB_TOKEN", "NVIDIA_API_KEY", "PGPASSWORD"], "secret")
    wanted = {"OMP_NUM_THREADS": "1", "MY_METRIC_LEVEL": "2"}
    options = {"variables": secrets | wanted, "job_variables": "MY_METRIC_*"}
    worker = site.start_worker("--label", "edge", **options)

    process = hold_job(worker)
    [listed] = site.get("/v1/workers")["items"]
    assert (listed["status"], listed["job_id"], listed["labels"]) == ("busy", high, ["edge"])
    assert not [name for name in process.environ() if name.startswith("NARROWCAST_")]
    assert "secret" not in process.environ().values()
    assert process.environ().items() >= wanted.items()
    site.http.post(f"/v1/jobs/{high}/cancel")
    wait_for(lambda: has_ended(process))

    worker.job_process().send_signal(signal.SIGSEGV)
    crashed = site.ended(middle)
    assert (crashed["status"], crashed["error_code"]) == ("failed", "crash")
    assert "Segmentation fault" in crashed["error"]

    assert_succeeded(site, low, attempts=1)
    assert site.job(high)["status"] == "cancelled"
    assert "already succeeded" in problem(site.http.post(f"/v1/jobs/{low}/cancel"), 409)
    assert times_finished(site) == 3
    assert f'"job_id": "{low}"' in worker.log


@pytest.mark.parametrize(
    ("cap", "code"), [({"max_job_seconds": 0.1}, "time"), ({"max_job_memory_bytes": 1}, "memory")]
)
def test_a_job_over_its_cap_fails_with_that_cause_and_the_worker_goes_on(local_site, cap, code):
    jobs = [local_site.submit(), local_site.submit()]
    local_site.start_worker(**cap)
    for job in map(local_site.ended, jobs):
        assert (job["status"], job["error_code"]) == ("failed", code)
        assert f"{code} cap" in job["error"]


def test_a_cpu_worker_fails_a_gpu_job_that_has_no_worker_left(local_site):
    gpu = local_site.register_worker("gpu", device="cuda:0", targets=["cuda"])
    job = local_site.submit(target="cuda")
    with local_site.database.write() as session:
        session.delete(session.merge(gpu))
    local_site.start_worker()
    assert (local_site.ended(job)["error_code"], local_site.job(job)["attempts"]) == ("device", 0)


def test_sigterm_hands_the_job_back(local_site):
    job, worker = local_site.submit(), local_site.start_worker()
    process = hold_job(worker)
    assert worker.stop() == 0
    assert has_ended(process)
    assert local_site.job(job)["status"] == "queued"
    assert local_site.get("/v1/workers")["items"][0]["status"] == "away"


def test_a_job_that_is_killed_again_and_again_is_given_up(local_site):
    job, worker = local_site.submit(), local_site.start_worker(max_lost_workers=2, **IMPATIENT)
    for _ in range(2):
        process = worker.job_process()
        process.kill()
        wait_for(lambda process=process: has_ended(process))
    assert local_site.ended(job)["error_code"] == "workers_lost"


def test_another_worker_takes_over_from_a_killed_one_and_resumes(open_site, postgres):
    site = open_site(database_url=postgres.create_database(), **IMPATIENT).serve()
    earlier, job = site.submit(priority=1), site.submit()
    first = site.start_worker(home="first")
    assert_succeeded(site, earlier, attempts=1)  # leaves the statistics that `job` needs
    wait_for(lambda: site.job(job)["status"] == "running")
    process = hold_job(first)
    first.popen.kill()
    process.resume()
    wait_for(lambda: has_ended(process))

    site.start_worker(home="second")
    assert_succeeded(site, job, attempts=2)
    assert site.get(f"/v1/jobs/{job}/report")["reused_cache"]
    assert times_finished(site) == 2

    assert site.count(CacheRow) > 1
    site.http.delete(f"/v1/models/{site.inputs['model_id']}")
    assert site.count(CacheRow) == 1  # how often the held-out samples were used
    site.http.delete(f"/v1/datasets/{site.inputs['dataset_id']}")
    assert site.count(CacheRow) == 0


def test_a_frozen_worker_that_wakes_cannot_overwrite_the_result(open_site, postgres):
    site = open_site(database_url=postgres.create_database(), **IMPATIENT).serve()
    job, frozen = site.submit(), site.start_worker(home="frozen")
    process = hold_job(frozen)
    frozen.popen.suspend()
    site.start_worker(home="awake")
    assert_succeeded(site, job, attempts=2)
    before = site.job(job), site.log(job)

    process.resume()
    frozen.popen.resume()
    wait_for(lambda: has_ended(process))
    assert frozen.stop() == 0
    assert (site.job(job), site.log(job)) == before
    assert times_finished(site) == 1


def test_a_database_restart_neither_loses_nor_repeats_a_job(open_site, postgres):
    site = open_site(database_url=postgres.create_database()).serve()
    running, worker = site.submit(), site.start_worker()
    process = hold_job(worker)
    queued = site.submit()
    postgres.crash()
    try:
        assert "database is unavailable" in problem(site.http.get("/healthz"), 503)
        problem(site.post_job(), 503)
        process.resume()
        worker.wait_for_line("database is unavailable")
        newcomer = site.start_worker(home="newcomer")
        newcomer.wait_for_line("cannot start yet")
    finally:
        postgres.start()
    newcomer.wait_until_ready()
    for job in (running, queued):
        assert_succeeded(site, job, attempts=1)
    assert len(site.get("/v1/jobs")["items"]) == times_finished(site) == 2


def test_a_worker_for_a_missing_gpu_says_so_and_does_not_register(local_site):
    result = run_command("worker", "--device", "cuda:63", "--home", local_site.settings.home)
    assert result.returncode == 1
    assert "there is no cuda:63" in result.stderr
    assert local_site.get("/v1/workers")["items"] == []


BROKEN_NVML = """
NVML_ERROR_DRIVER_NOT_LOADED, NVML_ERROR_LIBRARY_NOT_FOUND = 9, 12
class NVMLError(Exception):
    value = 18
def nvmlInit():
    raise NVMLError("Driver/library version mismatch")
"""
IMAGINARY_NVML = """
from types import SimpleNamespace
NVMLError = OSError
nvmlInit = nvmlDeviceGetCount = nvmlDeviceGetHandleByIndex = lambda *_: 1
nvmlDeviceGetMaxMigDeviceCount = lambda handle: 0
nvmlDeviceGetCudaComputeCapability = lambda handle: (8, 0)
nvmlDeviceGetUUID = lambda handle: "GPU-imaginary"
nvmlDeviceGetName = lambda handle: "NVIDIA Imaginary"
nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(total=2**30)
"""


@pytest.mark.parametrize(
    ("driver", "reason"),
    [(BROKEN_NVML, "version mismatch"), (IMAGINARY_NVML, "`cuda` extra")],
    ids=["discovery", "libraries"],
)
def test_a_gpu_that_runs_nothing_tells_its_jobs_why(local_site, tmp_path, driver, reason):
    (tmp_path / "pynvml.py").write_text(driver)
    modules = os.pathsep.join([str(tmp_path), *sys.path])
    variables = {"PYTHONPATH": modules, "CUDA_VISIBLE_DEVICES": "GPU-imaginary"}
    untested = local_site.register_worker("untested", gone=True, device="cuda:0", targets=[])
    early = local_site.submit(target="cuda")
    with local_site.database.write() as session:
        session.delete(session.merge(untested))
    home = local_site.settings.home
    result = run_command("worker", "--device", "cuda:0", "--home", home, variables=variables)
    assert result.returncode == 1
    assert reason in result.stderr.partition("is not usable")[2]

    assert local_site.job(early)["error_code"] == "device"
    assert reason in local_site.job(early)["error"]
    assert reason in problem(local_site.post_job(target="cuda"), 422)
    [listed] = local_site.get("/v1/workers")["items"]
    assert (listed["status"], listed["targets"]) == ("away", [])
    local_site.http.delete(f"/v1/workers/{listed['id']}")
    assert "none with a cuda device" in problem(local_site.post_job(target="cuda"), 422)


@pytest.mark.gpu("cuda")
def test_a_gpu_worker_measures_a_gpu_job(local_site):
    visible = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    local_site.start_worker("--device", "cuda:0", variables=visible).wait_until_ready()
    job = local_site.submit(target="cuda", precisions=["fp16"], objective="coverage")
    result = local_site.ended(job)["result"]
    assert (result["accepted"], result["emulated"]) == (True, False)
    assert result["speedup"] is not None


@pytest.mark.gpu
def test_a_webgpu_worker_is_registered_routed_to_and_taken_over(open_site):
    site = open_site(**IMPATIENT).serve()
    first = site.start_worker("--device", "webgpu:0")
    first.wait_until_ready()
    [listed] = site.get("/v1/workers")["items"]
    assert (listed["device"], listed["targets"]) == ("webgpu:0", ["webgpu"])
    job = site.submit(target="webgpu", precisions=["fp16"], objective="coverage")
    hold_job(first)
    first.kill_all()

    site.start_worker("--device", "webgpu", home="second")
    assert (site.ended(job)["status"], site.job(job)["attempts"]) == ("succeeded", 2)
    report = site.get(f"/v1/jobs/{job}/report")
    assert (report["emulated"], report["verdict"]) == (False, "confirmed")
    assert report["environment"]["gpu"] == listed["hardware"]
