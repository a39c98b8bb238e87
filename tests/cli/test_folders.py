"""A model folder goes in, and the same folder comes out, tuned."""

import json
import shutil
import zipfile
from pathlib import Path

import httpx
import numpy as np
import onnxruntime as ort
import pytest

import narrowcast
from tests.data.helpers import write, zipped
from tests.intake.models import FOLDER_RESULT, model_folder, samples, save_with_external_data

SMALLER = "--data data.npz --objective size --metric cosine --accept likely"
UNCHANGED = "--plan unchanged.json"
STRAYS = {"credentials.json": {"key": "SECRET"}, "patients.csv": "SECRET", "logs/config.json": "{}"}


@pytest.fixture(autouse=True)
def _inputs(tmp_path):
    model_folder(tmp_path / "tiny")
    np.savez(tmp_path / "data.npz", **samples())
    write(tmp_path, {"unchanged.json": {"target": "cpu", "recipes": {}}})


def contents(folder):
    files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
    held = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
    return {name: content for name, content in held.items() if name != ".narrowcast-result"}


def test_a_folder_keeps_its_names_and_can_be_written_again(command):
    original = contents("tiny")
    command(f"tune tiny {SMALLER} --precisions fp32", code=3)
    assert contents("tiny.tuned") == {
        name: original[name] for name in FOLDER_RESULT if name in original
    }

    write("tiny.tuned", {"mine.txt": "keep"})
    report = json.loads(command(f"tune tiny {SMALLER} --json --plan plan.json"))["report"]
    tuned = contents("tiny.tuned")
    assert (tuned.pop("mine.txt"), list(tuned)) == (b"keep", FOLDER_RESULT)
    assert [n for n in tuned if tuned[n] != original.get(n, tuned[n])] == FOLDER_RESULT[3:5]
    assert sum(len(tuned[name]) for name in FOLDER_RESULT[3:5]) == report["size"]["tuned_bytes"]
    assert "full-precision" in report["notes"][0]
    assert '"model.safetensors", "onnx/model_fp16.onnx"' in report["notes"][1]
    assert 'left behind: "openvino/model.bin", "openvino/model.xml"' in report["notes"][2]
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
    with pytest.raises(narrowcast.InputError, match=r"tiny holds .* not marked"):
        result.save("tiny")
    result.save("tiny", force=True)
    assert contents("tiny").keys() == {*FOLDER_RESULT, "openvino/model.bin", "openvino/model.xml"}


def test_a_server_returns_the_folder(command, server_url):
    answer = json.loads(command(f"tune tiny {SMALLER} --server {server_url} --json -o out"))
    assert list(contents("out")) == FOLDER_RESULT
    assert "model.safetensors" in answer["report"]["notes"][1]
    command(f"jobs download {answer['job_id']} --server {server_url}")
    assert contents(answer["job_id"]) == contents("out")

    download = f"jobs download {answer['job_id']} --server {server_url}"
    command(f"{download} -o out")
    assert "--force" in command(f"{download} -o tiny", code=2)
    command(f"{download} -o tiny --force")
    assert contents("tiny").items() >= contents("out").items()


def test_strays_stay_out_of_the_result(command):
    write("tiny", {**STRAYS, "README.md": "The card", "LICENSE": "MIT"})
    report = json.loads(command(f"tune tiny {SMALLER} --json"))["report"]
    assert contents("tiny.tuned").keys() == {*FOLDER_RESULT, "README.md", "LICENSE"}
    assert all(f'"{name}"' in report["notes"][2] for name in STRAYS)


def test_a_server_keeps_no_strays_of_a_folder_that_a_browser_sent(command, server_url):
    save_with_external_data(Path("tiny/onnx/model.onnx"), "any name")
    pieces = [("file", (f"tiny/{n}", data)) for n, data in contents(write("tiny", STRAYS)).items()]
    stored = httpx.post(f"{server_url}/v1/models", files=pieces, timeout=120).raise_for_status()
    write("tiny", dict.fromkeys(STRAYS, "Another secret, of another length"))
    pieces = [("file", (f"tiny/{n}", data)) for n, data in contents("tiny").items()]
    again = httpx.post(f"{server_url}/v1/models", files=pieces, timeout=120).raise_for_status()
    assert again.json()["sha256"] == stored.json()["sha256"]


@pytest.mark.parametrize("config", [True, False], ids=["equal configs", "no config"])
def test_another_model_is_replaced_only_by_force(command, config):
    for version in ("v1", "v2"):
        save_with_external_data(Path(version, "model.onnx"), f"{version}.weights")
        write(version, {"README.md": version} | ({"config.json": {}} if config else {}))
    before = contents(write("v1", {"notes.txt": "mine", ".git/HEAD": "main", "vocab.txt": "a"}))
    assert "replace it with --force" in command(f"convert v2 {UNCHANGED} -o v1", code=2)
    assert "replace it with --force" in command(f"tune v2 {SMALLER} -o v1", code=2)
    assert contents("v1") == before

    command(f"tune v2 {SMALLER} -o v1 --force")
    assert contents("v1").keys() == {*contents("v2"), "notes.txt", ".git/HEAD"}
    assert contents("v1")["README.md"].endswith(b"\nv2\n")
    command(f"convert v2 {UNCHANGED} -o v1")


def test_a_model_that_was_copied_over_a_result_is_the_users(command):
    command(f"convert tiny {UNCHANGED} -o out")
    shutil.copyfile("tiny/onnx/model_fp16.onnx", "out/onnx/model.onnx")
    assert '"onnx/model.onnx", changed' in command(f"convert tiny {UNCHANGED} -o out", code=2)
    command(f"convert tiny {UNCHANGED} -o out --force")


def test_a_result_inside_the_models_folder_is_no_input_of_the_next_job(command):
    command(f"convert tiny {UNCHANGED} -o tiny/tuned")
    Path("tiny/tokenizer.json").unlink()
    command(f"convert tiny {UNCHANGED} -o tiny/tuned")
    assert list(contents("tiny/tuned")) == FOLDER_RESULT[:-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o tiny", "would overwrite the input"),
        ("-o linked", "would overwrite the input"),
        ("-o out --report tiny/config.json", "would overwrite the input"),
        ("-o out --report out/config.json", "named for two results"),
        ("-o tiny --force", "would overwrite the input"),
        ("-o out --report tiny/openvino/model.xml", "would overwrite the input"),
        ("-o tiny/onnx/model_fp16.onnx", "would overwrite the input"),
        ("--data pics --report pics/labels.json", "would overwrite the input"),
        ("--data pics -o pics --force", "would overwrite the input"),
        ("--from-plan plan.onnx -o plan.onnx", "would overwrite the input"),
        ("--from-plan unchanged.json --report unchanged.json", "would overwrite the input"),
        ("--report locked.json", "locked.json, since it is read-only"),
        ("--plan locked.json", "locked.json, since it is read-only"),
        ("-o new/out --report new", "named for two results"),
        ("-o settings", 'settings holds "config.json", and is not marked'),
        ("-o other", "is not marked as a result"),
        ("-o blocked --force", "in the way of onnx/model.onnx"),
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
    write(".", {"pics/labels.json": mine, "blocked/onnx": mine, "locked.json": mine})
    Path("locked.json").chmod(0o444)
    shutil.copyfile("unchanged.json", "plan.onnx")
    before = contents(".")
    assert message in command(f"tune tiny {SMALLER} {arguments}", code=2)
    assert contents(".") == before
