"""Stored measurements save work, and never change a result."""

import subprocess
import sys

import pytest

from narrowcast.measure.probe_model import ProbeModel
from narrowcast.measure.trials import TrialRunner
from tests.engine import checks, models
from tests.engine.nets import build_case

pytestmark = pytest.mark.slow

KILLED_AT_THE_FIFTH_PROBE = """
import itertools, os, sys
import narrowcast
from narrowcast.measure import noise_probes, store

store._SAVE_SECONDS = 0
calls, drifts = itertools.count(1), noise_probes.ProbeModel.drifts
noise_probes.parallel_map = map
noise_probes.ProbeModel.drifts = lambda *given: os._exit(9) if next(calls) == 5 else drifts(*given)
narrowcast.tune(*sys.argv[1:3], home=sys.argv[3], metric="relative_l2", objective="size")
"""


@pytest.fixture
def case(tmp_path):
    return build_case(models.three_layers, tmp_path)


def result(case, **options):
    report, tuned = checks.tune(*case, objective="size", **options)
    return [(trial.predicted_loss, trial.loss) for trial in report.trials], tuned.read_bytes()


def count_calls(monkeypatch, owner, name):
    calls, plain = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or plain(*given))
    return calls


def test_a_job_that_is_killed_during_its_probes_goes_on_from_there(case, tmp_path, monkeypatch):
    probes, home = count_calls(monkeypatch, ProbeModel, "drifts"), tmp_path / "home"
    undisturbed, needed = result(case), len(probes)
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_FIFTH_PROBE, *case, home])
    assert killed.returncode == 9
    probes.clear()
    assert result(case, home=home) == undisturbed
    assert len(probes) == needed - 4


def test_a_repeated_job_measures_no_trial_again(case, tmp_path, monkeypatch):
    first = result(case, home=tmp_path / "home")
    trials = count_calls(monkeypatch, TrialRunner, "_measure")
    assert result(case, home=tmp_path / "home") == first
    assert trials == []


@pytest.mark.parametrize(
    "earlier",
    [
        {"precisions": "int4"},
        {"precisions": "fp16"},
        {"rules": [{"op_type": "MatMul", "precisions": ["fp32", "int4"]}]},
        {"full_range_int8": True},
        {"runtime_version": "1.17"},
        {"metric": "cosine"},
        {"confidence": 0.5, "tolerance": 0.5},
        {"metric": lambda output, fp32: 1 - float(abs(output - fp32).mean())},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_earlier_job_with_other_options_changes_nothing(case, earlier, tmp_path):
    result(case, home=tmp_path / "home", **earlier)
    assert result(case, home=tmp_path / "home") == result(case)


def test_a_damaged_cache_is_measured_again(case, tmp_path):
    first = result(case, home=tmp_path / "home")
    for entry in (tmp_path / "home" / "cache").iterdir():
        entry.write_bytes(b'{"cut": \xff')
    assert result(case, home=tmp_path / "home") == first
