"""A job that runs out of time, disk or memory ends with one line, and leaves no scratch files."""

import errno
import time

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.backends.onnx_runtime import OnnxRuntime
from narrowcast.errors.exhaustion import explain_exhaustion
from narrowcast.runtime import watchdog
from narrowcast.search.loop import PlanSearch
from narrowcast.targets import TARGETS
from tests import hostile
from tests.service.samples import QUICK_JOB, WIDTH, write_data, write_model

INTERRUPT_THE_FIRST_RUN = """
import onnxruntime, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
timer, once = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)), threading.Lock()

def run(*given, plain=onnxruntime.InferenceSession.run):
    if once.acquire(blocking=False):
        timer.start()
    return plain(*given)

onnxruntime.InferenceSession.run = run
"""
IN_THE_MAIN_THREAD = "from narrowcast.measure import scoring; scoring.parallel_map = map"
SAMPLE = {"x": np.ones((1, WIDTH), np.float32)}


@pytest.fixture
def files(tmp_path):
    write_model(tmp_path / "model.onnx")
    write_data(tmp_path / "data.npz")
    onnx.save(hostile.endless_loop(), tmp_path / "endless.onnx")
    return tmp_path


class FastClock:
    """The watchdog's time, in which the three seconds that it gives any run pass in a half."""

    def __init__(self):
        self.speed, self.skipped = 6, 0

    def monotonic(self):
        return self.speed * time.monotonic() + self.skipped


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(watchdog, "time", fast := FastClock())
    return fast


def fail(folder, arguments, code, before=""):
    """Return the last line of a command that must exit with `code`."""
    (scratch := folder / "scratch").mkdir()
    done = hostile.run_capped(
        f"{before}\nfrom narrowcast.cli import main; main()",
        *f"{arguments} --data data.npz --home home".split(),
        cwd=folder,
        variables={"TMPDIR": str(scratch)},
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    assert [*scratch.glob("narrowcast*"), *folder.glob("*.tuned.*")] == []
    return done.stderr.splitlines()[-1]


def test_the_timeout_stops_an_endless_original(files, clock, command, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(files))
    assert "each Loop ends" in command("tune endless.onnx --data data.npz --timeout 0.1", 1)
    assert list(files.glob("narrowcast*")) == []


@pytest.mark.parametrize(
    ("arguments", "place"),
    [("tune endless.onnx", ""), ("check endless.onnx model.onnx", IN_THE_MAIN_THREAD)],
    ids=["in a pool", "in the main thread"],
)
def test_ctrl_c_stops_an_endless_run(files, arguments, place):
    fail(files, arguments, 130, INTERRUPT_THE_FIRST_RUN + place)


def test_the_timeout_stops_an_endless_model_in_a_check(files, clock):
    models = files / "model.onnx", files / "endless.onnx"
    with pytest.raises(narrowcast.ResourceError, match="was stopped"):
        narrowcast.check(*models, files / "data.npz", timeout=1e-3)


def test_a_run_that_never_ends_leaves_the_plan_found_before_it(files, clock, monkeypatch):
    def search(self, plain=PlanSearch.run):
        plain(self)
        clock.skipped = 1000
        OnnxRuntime(TARGETS["cpu"]).open_timed(files / "endless.onnx").bind(SAMPLE)()

    monkeypatch.setattr(PlanSearch, "run", search)
    report = narrowcast.tune(
        files / "model.onnx", files / "data.npz", timeout=1000, **QUICK_JOB
    ).report
    assert report.accepted
    assert report.latency.speedup is not None
    assert any("a run that did not end" in warning for warning in report.warnings)


def test_a_slow_model_is_not_taken_for_an_endless_one(clock):
    def was_stopped(options):
        time.sleep(0.3)
        return options.terminate

    clock.speed = 100
    with watchdog.watch_runs(1000):
        assert not watchdog.watched(was_stopped)
        clock.skipped = 1000
        assert not watchdog.watched(was_stopped)


def test_a_full_disk_is_one_line(files):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (140_000, 140_000))"
    line = fail(files, "tune model.onnx --objective size", 1, limit)  # it fills in calibration
    assert line.startswith("error: a disk is full")


def test_a_failed_allocation_is_one_line(files, command, monkeypatch):
    monkeypatch.setattr("onnx_ir.serde.deserialize_model", lambda _: np.empty(2**58, np.uint8))
    assert "error: the machine ran out of memory" in command("tune model.onnx", 1)


@pytest.mark.parametrize(
    ("cause", "resource"),
    [
        (OSError(errno.EDQUOT, "Disk quota exceeded"), "storage"),
        (OSError("4096 requested and 1000 written"), "storage"),
        (OSError(errno.ENOENT, "No usable temporary directory found in ['/tmp']"), "storage"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "memory"),
        (MemoryError(), "memory"),
    ],
)
def test_a_reader_cannot_blame_the_data(cause, resource):
    def read():
        try:
            raise cause
        except Exception:
            raise narrowcast.DataError("cat.jpg is damaged") from None

    with pytest.raises(narrowcast.ResourceError) as raised, explain_exhaustion():
        read()
    assert raised.value.resource == resource


def test_the_callers_own_fault_does_not_hide_bad_input(files):
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(narrowcast.ModelError):
            narrowcast.tune(files / "missing.onnx")
