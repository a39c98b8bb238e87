"""What the command's process loads, and lets out on standard output or to ONNX Runtime's makers."""

import json
import subprocess
import sys

import pytest

from tests.engine import models
from tests.engine.nets import build_case
from tests.service.processes import environment

NOISY_LIBRARIES = """
import ctypes, onnxruntime, scipy.optimize

def noisy(function):
    def call(*given, **named):
        print("from Python")
        ctypes.CDLL(None).puts(b"from C")
        return function(*given, **named)
    return call

scipy.optimize.milp = noisy(scipy.optimize.milp)
"""


def run_python(code, *arguments, cwd=None, variables=None):
    command = [sys.executable, "-c", code, *arguments]
    variables = environment() if variables is None else variables
    variables.pop("PYTHONUNBUFFERED", None)
    return subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, check=True
    )


@pytest.mark.parametrize(
    "arguments",
    ["tune model.onnx --data data --objective size", "convert model.onnx --plan plan.json"],
)
def test_only_the_result_reaches_standard_output(arguments, tmp_path):
    build_case(models.three_layers, tmp_path)
    (tmp_path / "plan.json").write_text('{"target": "cpu", "recipes": {"MatMul0": "int8"}}')
    code = f"""{NOISY_LIBRARIES}
onnxruntime.InferenceSession.run = noisy(onnxruntime.InferenceSession.run)
from narrowcast.cli import main
main()"""
    done = run_python(code, *arguments.split(), "--json", "--home", "home", cwd=tmp_path)
    assert json.loads(done.stdout)["files"] == ["model.tuned.onnx"]
    assert "from Python" in done.stderr
    assert "from C" in done.stderr


def test_the_library_leaves_standard_output_to_its_caller(tmp_path):
    build_case(models.three_layers, tmp_path)
    code = f"""{NOISY_LIBRARIES}
import narrowcast
from narrowcast.targets import cuda
onnxruntime.preload_dlls = noisy(lambda: None)
cuda.CUDA.device_kind.activate(None)
narrowcast.tune("model.onnx", "data", objective="size", on_progress=lambda _: print("mine"))"""
    assert set(run_python(code, cwd=tmp_path).stdout.splitlines()) == {"mine"}


@pytest.mark.parametrize(("given", "expected"), [(None, "1 1 True"), ("0", "0 0 False")])
def test_telemetry_is_off_unless_the_operator_has_decided(given, expected):
    variables = environment({"ORT_DISABLE_TELEMETRY": given})
    code = """
import os, onnxruntime
calls = []
onnxruntime.disable_telemetry_events = lambda: calls.append(True)
import narrowcast.backends
from narrowcast.service.subprocesses import child_environment as for_jobs
print(os.environ["ORT_DISABLE_TELEMETRY"], for_jobs()["ORT_DISABLE_TELEMETRY"], any(calls))"""
    # ONNX Runtime sends nothing under this variable, whatever the other one says.
    variables = {k: v for k, v in variables.items() if v} | {"ORT_RUNNING_UNIT_TESTS": "1"}
    assert run_python(code, variables=variables).stdout.strip() == expected


@pytest.mark.parametrize("command", ["--help", "jobs list --server {}"])
def test_a_light_command_loads_no_large_library(command, server_url):
    code = """
import atexit, sys
atexit.register(lambda: print(*(name for name, module in sys.modules.items() if module)))
from narrowcast.cli import main
main()"""
    loaded = run_python(code, *command.format(server_url).split()).stdout.splitlines()[-1].split()
    heavy = {"numpy", "scipy", "onnx", "onnx_ir", "onnxruntime", "PIL", "huggingface_hub", "rich"}
    heavy |= {"sqlalchemy", "fastapi", "dbos", "duckdb", "pyarrow", "pygments", "yaml"}
    assert "typer" in loaded
    assert heavy.isdisjoint(loaded)
    assert ("httpx" in loaded) == ("pydantic" in loaded) == (command != "--help")
