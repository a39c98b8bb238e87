"""No small request or file ties the service up, or makes its answers large."""

import onnx
import pytest
import sqlalchemy as sa

from narrowcast import Client
from narrowcast.errors import LimitError
from narrowcast.files.limits import DEFAULT_LIMITS
from narrowcast.service.storage.tables import JobRow
from narrowcast.service.uploads import inspector
from tests import hostile
from tests.service.site import problem
from tests.service.test_uploads import assert_refused, zipped

PIN = {"name": "first", "precisions": ["fp32"]}


def test_rules_and_their_faults_are_limited_but_stored_jobs_still_open(local_site):
    assert "90,000 rules" in problem(local_site.post_job(rules=[PIN] * 90_000), 413)
    faults = problem(local_site.post_job(rules=[{"name": "a", "precisions": 0}] * 2000), 422)
    assert faults.endswith("; and 1,992 more")
    assert len(faults) < 1000
    plan = {"target": "cpu", "recipes": {f"{number:9000}": "int8" for number in range(400)}}
    assert "over the limit of 1,048,576" in problem(local_site.post_job(from_plan=plan), 413)

    job = local_site.submit(rules=[PIN] * 2000)
    spec = local_site.job(job)["spec"] | {"rules": [PIN] * 3000}
    with local_site.database.write() as session:
        session.execute(sa.update(JobRow).values(spec=spec))
    with Client(local_site.url) as client:
        assert len(client.cancel(job).spec.rules) == len(next(client.jobs()).spec.rules) == 3000
        with pytest.raises(LimitError, match="3,000 rules"):
            client.retry(job)


@pytest.fixture
def endless(local_site) -> str:
    onnx.save(hostile.endless_loop(), path := local_site.folder / "endless.onnx")
    return local_site.store(path)


def test_an_endless_job_fails_at_its_timeout(local_site, endless):
    job = local_site.submit(model_id=endless, timeout=1)
    local_site.start_worker(max_job_memory_bytes=10**9)
    ended = local_site.ended(job)
    assert (ended["status"], ended["error_code"]) == ("failed", "time")
    assert "check that each Loop ends" in ended["error"]


def test_the_time_cap_does_not_advise_a_timeout_that_the_job_had(local_site, endless):
    had, lacked = (local_site.submit(model_id=endless, timeout=each) for each in (0.01, None))
    local_site.start_worker(max_job_seconds=0.1)
    assert "timeout" not in local_site.ended(had)["error"]
    assert "timeout" in local_site.ended(lacked)["error"]


def test_a_reader_that_takes_too_much_memory_is_stopped(open_site):
    site = open_site(max_inspection_memory_bytes="200MB").serve()
    small = zipped({"m.onnx": hostile.many_nodes(3 * 10**6)})
    assert_refused(site, [("models", small, 413, "NARROWCAST_MAX_INSPECTION_MEMORY_BYTES")])


@pytest.mark.parametrize(
    ("limit", "error", "cause"),
    [("DATA, (3 * 10**8,) * 2", LimitError, "out of memory"), ("FSIZE, (9, 9)", OSError, "space")],
)
def test_a_reader_without_resources_does_not_blame_the_file(
    tmp_path, monkeypatch, limit, error, cause
):
    code = f"import resource; resource.setrlimit(resource.RLIMIT_{limit})\n"
    code += f"from {inspector.__name__} import main; main()"
    python = inspector.module_command("")[0]
    monkeypatch.setattr(inspector, "module_command", lambda _: [python, "-B", "-c", code])
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    (path := tmp_path / "m.zip").write_bytes(zipped({"m.onnx": hostile.many_nodes(5 * 10**6)}))
    question = inspector.Question(
        kind="models", path=path, name="m", limits=DEFAULT_LIMITS, answer_path=tmp_path / "answer"
    )
    with pytest.raises(error, match=cause):
        inspector.ask_inspector(question, 120, 10**9)


def test_the_reader_of_an_upload_gets_no_token_for_the_hub(local_site, monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", "secret")
    python = inspector.module_command("")[0]
    code = "import os; print('its token is', os.environ.get('HF_TOKEN')); raise SystemExit(1)"
    monkeypatch.setattr(inspector, "module_command", lambda _: [python, "-c", code])
    problem(local_site.upload("models", b"any"), 422)
    assert "its token is None" in caplog.text
