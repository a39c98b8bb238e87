"""Whenever the command is stopped, its folder holds the old result or the new."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from narrowcast.graph.selection import Name
from narrowcast.inputs.destinations import check_destination
from tests.cli.test_folders import UNCHANGED, contents
from tests.cli.test_process import run_python
from tests.data.helpers import write
from tests.intake.models import model_folder, save_with_external_data

STOP_AT_EACH_STEP = """
import itertools, os, shutil, signal, sys
from narrowcast.cli import main

number, place = int(sys.argv[1]), sys.argv[2]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.link", "os.mkdir", "os.chmod", "ctypes.dlsym")

def stop_at(step):
    steps, removals = itertools.count(1), itertools.count(1)
    def hook(event, given):
        if event in ("os.remove", "os.rmdir") and state["saving"] and next(removals) > 4:
            return  # the many steps of clearing up are alike
        if event in CHANGES or (event == "open" and "w" in str(given[1])):
            if state["saving"] and next(steps) == step:
                signal.raise_signal(number)
        elif event == "tempfile.mkdtemp" and ".narrowcast-" in given[0]:
            state["saving"] = True
    state = {"saving": False}
    sys.addaudithook(hook)

def run(out):
    sys.argv[1:] = ["convert", f"{here}/tiny", "--plan", f"{here}/unchanged.json", "-o", out]
    sys.argv += ["--home", f"{here}/home"]
    try:
        main()
    except SystemExit as end:
        return end.code or 0

# Each fork is one run of the command, without the time that its imports take.
here = os.getcwd()
assert run("first") == 0
for step in itertools.count(1):
    shutil.copytree("old", f"runs/{step}")
    if (child := os.fork()) == 0:
        os.chdir(f"runs/{step}" if place == "inside" else "runs")
        stop_at(step)
        try:
            os._exit(run("." if place == "inside" else str(step)))
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code == 0:
        break
    assert code in (130, -number), code
"""
MINE = {"notes/mine.txt": "keep"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each run is a fork")
@pytest.mark.parametrize(
    ("stop", "place"), [("SIGKILL", "beside"), ("SIGINT", "beside"), ("SIGINT", "inside")]
)
@pytest.mark.slow
def test_the_command_is_stopped_at_each_step_of_writing_a_folder(command, tmp_path, stop, place):
    write(".", {"unchanged.json": {"target": "cpu", "recipes": {}}})
    save_with_external_data(Path("earlier/model.onnx"))
    command(f"convert {write('earlier', {'vocab.txt': 'a'})} {UNCHANGED} -o old")
    command(f"convert {model_folder(Path('tiny'))} {UNCHANGED} -o new")
    old, new = (contents(write(folder, MINE)) for folder in ("old", "new"))

    (scratch := tmp_path / "scratch").mkdir()
    code = f"import tempfile; tempfile.tempdir = {json.dumps(str(scratch))}\n{STOP_AT_EACH_STEP}"
    run_python(code, str(int(getattr(signal, stop))), place, cwd=tmp_path)

    runs = sorted(Path("runs").glob("[0-9]*"), key=lambda run: int(run.name))
    for staging in Path("runs").glob("*/.narrowcast-*/"):
        shutil.rmtree(staging)
    found = [contents(run) for run in runs]
    first_new = found.index(new)
    assert found == [old] * first_new + [new] * (len(runs) - first_new)
    assert 10 < first_new < len(runs) - 2
    for run in runs[first_new - 1 : first_new + 1]:
        command(f"convert tiny {UNCHANGED} -o {run}")
        assert contents(run) == new


def test_the_check_of_a_large_folder_is_quick(tmp_path):
    names = [Name(f"{number}.txt") for number in range(2000)]
    for folder in ("in", "out"):
        write(tmp_path / folder, dict.fromkeys(names, "a"))
    inputs, started = [tmp_path / "in" / name for name in names], time.process_time()
    check_destination(tmp_path / "out", inputs, names, force=True)
    assert time.process_time() - started < 5  # comparing each pair takes half a minute
