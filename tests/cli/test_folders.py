"""A model folder goes in, and the same folder comes out, tuned."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import narrowcast
from tests.data.helpers import write, zipped
from tests.intake.models import FOLDER_RESULT, model_folder, samples

SMALLER = "--data data.npz --objective size --metric cosine"


@pytest.fixture(autouse=True)
def _inputs(tmp_path):
    model_folder(tmp_path / "tiny")
    np.savez(tmp_path / "data.npz", **samples())


def contents(folder):
    files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_a_folder_keeps_its_names_and_can_be_written_again(command):
    original = contents("tiny")
    command(f"tune tiny {SMALLER} --precisions fp32", code=3)
    assert contents("tiny.tuned") == {name: original[name] for name in FOLDER_RESULT}

    write("tiny.tuned", {"mine.txt": "keep"})
    report = json.loads(command(f"tune tiny {SMALLER} --json --plan plan.json"))["report"]
    tuned = contents("tiny.tuned")
    assert (tuned.pop("mine.txt"), list(tuned)) == (b"keep", FOLDER_RESULT)
    assert [name for name in tuned if tuned[name] != original[name]] == FOLDER_RESULT[2:4]
    assert sum(len(tuned[name]) for name in FOLDER_RESULT[2:4]) == report["size"]["tuned_bytes"]
    assert "full-precision" in report["notes"][0]
    assert '"model.safetensors", "onnx/model_fp16.onnx"' in report["notes"][1]
    session, data = ort.InferenceSession("tiny.tuned/onnx/model.onnx"), samples()
    assert (session.run(None, {"x": data["x"]})[0].argmax(1) == data["label"]).mean() > 0.9

    command("convert tiny --plan plan.json --data data.npz -o again")
    assert list(contents("again")) == FOLDER_RESULT
    assert len(contents("again")["onnx/model.onnx_data"]) == len(tuned["onnx/model.onnx_data"])


def test_a_zipped_folder_is_saved_as_a_folder_a_zip_or_its_graph(command):
    archive = zipped(Path("tiny"), Path("tiny.zip"))
    result = narrowcast.tune(archive, samples(), objective="size", metric="cosine")
    assert result.save("out")[0] == Path("out/onnx/model.onnx")
    assert list(contents("out")) == FOLDER_RESULT
    with zipfile.ZipFile(*result.save("out.zip")) as packed:
        assert {name: packed.read(name) for name in packed.namelist()} == contents("out")
    assert result.save("one.onnx") == [Path("one.onnx"), Path("one.onnx.data")]
    ort.InferenceSession("one.onnx")
    with pytest.raises(narrowcast.InputError, match=r"tiny holds onnx/model_fp16\.onnx"):
        result.save("tiny")


def test_a_server_returns_the_folder(command, server_url):
    answer = json.loads(command(f"tune tiny {SMALLER} --server {server_url} --json -o out"))
    assert list(contents("out")) == FOLDER_RESULT
    assert "model.safetensors" in answer["report"]["notes"][1]
    command(f"jobs download {answer['job_id']} --server {server_url}")
    assert contents(answer["job_id"]) == contents("out")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o tiny", "would overwrite the input"),
        ("-o linked", "would overwrite the input"),
        ("-o out --report tiny/config.json", "would overwrite the input"),
        ("-o out --report out/config.json", "named for two results"),
        ("-o settings", "settings holds config.json, which is not from an earlier result"),
        ("-o other", "other holds config.json, which is not from an earlier result"),
        ("-o stale", "stale holds onnx/model.onnx.data"),
        ("-o data.npz", "would overwrite the input"),
        ("-o settings/config.json", "config.json is a file"),
        ("--state a", "write each pair as OUT=IN"),
        ("--new-tokens 0", "new_tokens: Input should be greater"),
    ],
)
def test_no_file_of_the_user_s_is_lost(command, arguments, message):
    Path("linked").symlink_to("tiny")
    shutil.copytree("tiny", "other", ignore=shutil.ignore_patterns("*fp16*"))
    mine = {"mine": True}
    write(".", {"settings/config.json": mine, "other/config.json": mine})
    write(".", {"stale/onnx/model.onnx.data": b"1"})
    before = contents(".")
    assert message in command(f"tune tiny {SMALLER} {arguments}", code=2)
    assert contents(".") == before
