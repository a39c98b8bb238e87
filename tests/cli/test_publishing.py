"""What a result says about itself, and how it is laid out."""

import hashlib
import io
import json
import shutil
import zipfile
from pathlib import Path

import httpx
import onnx
import pytest
import yaml

from narrowcast.files.archive import walk
from tests import generative_models
from tests.data.helpers import write
from tests.intake.models import save_with_external_data
from tests.mock_hub import COMMIT
from tests.service.samples import write_data, write_model
from tests.service.site import problem

JOB = "--data data.npz --metric cosine --objective size --max-trials 2 --report r.json"
CARD = "---\nlicense: mit\nmodel-index: [{name: m}]\nbase_model: other/base\n---\n# Tiny\nBy Ann.\n"


@pytest.fixture
def repo(tmp_path):
    folder = write(
        tmp_path / "repo", {"config.json": {}, "README.md": CARD, "onnx/x.onnx_adapter": "1"}
    )
    shutil.copy(write_model(folder / "onnx/model.onnx"), folder / "onnx/model_quantized.onnx")
    write_data(tmp_path / "data.npz")
    return folder


def digests(folder):
    return {str(n): hashlib.sha256((folder / n).read_bytes()).hexdigest() for n in walk(folder)}


def report():
    return json.loads(Path("r.json").read_text())


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_result_says_what_it_is(command, repo, hub, request, is_remote):
    server = f"--server {request.getfixturevalue('server_url')}" if is_remote else ""
    command(f"tune hf://ann/tiny {JOB} -o out {server}")
    files, source = digests(Path("out")), f"hf://ann/tiny@{COMMIT}"
    assert report()["files"] == files and report()["source"] == source
    assert files["onnx/model_quantized.onnx"] == files["onnx/model.onnx"]
    assert "onnx/x.onnx_adapter" in files

    _, header, body = Path("out/README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header) == {
        "license": "mit",
        "tags": ["onnx", "narrowcast"],
        "base_model": "ann/tiny",
        "base_model_relation": "quantized",
    }
    facts = ("tuned by Narrowcast", source, "**confirmed**", report()["data_sha256"], "onnxruntime")
    assert all(fact in body for fact in facts) and body.endswith("# Tiny\nBy Ann.\n")
    metadata = {each.key: each.value for each in onnx.load("out/onnx/model.onnx").metadata_props}
    assert metadata["narrowcast.verdict"] == "confirmed"
    command("check repo out --data data.npz --metric cosine")


def test_a_verdict_does_not_outlive_its_model(command, repo):
    command(f"tune repo {JOB} -o out --plan plan.json")
    earlier = onnx.load("repo/onnx/model.onnx")
    onnx.helper.set_model_props(earlier, {"narrowcast.verdict": "confirmed"})
    onnx.save(earlier, "repo/onnx/model.onnx")
    command("convert repo --plan plan.json --data data.npz -o again")
    entries = onnx.load("again/onnx/model.onnx").metadata_props
    assert [each.value for each in entries if each.key == "narrowcast.verdict"] == ["unverified"]
    assert "**unverified**" in Path("again/README.md").read_text()


def test_the_digests_are_those_of_the_files_as_saved(command, tmp_path):
    write(tmp_path / "m", {"config.json": {}})
    save_with_external_data(tmp_path / "m/model.onnx")
    command("tune m --objective size --accept unverified --report r.json -o out/small.onnx")
    assert report()["files"] == digests(Path("out")) and len(report()["files"]) == 2


@pytest.mark.slow
def test_a_layout_is_the_same_from_the_command_and_the_server(command, repo, server_url):
    job_id = json.loads(command(f"tune repo {JOB} --json --server {server_url}"))["job_id"]
    for layout, graph in (("triton", "model/1/model.onnx"), ("mlflow", "model.onnx")):
        command(f"tune repo {JOB} --layout {layout} -o {layout}")
        files = digests(Path(layout))
        assert report()["files"] == files and [n for n in files if n.endswith(".onnx")] == [graph]
        answer = httpx.get(f"{server_url}/v1/jobs/{job_id}/model?layout={layout}", timeout=60)
        with zipfile.ZipFile(io.BytesIO(answer.content)) as archive:
            assert sorted(archive.namelist()) == sorted(files)
            assert archive.read(graph) == Path("repo.tuned/onnx/model.onnx").read_bytes()
    assert "KIND_CPU" in Path("triton/model/config.pbtxt").read_text()

    answer = command(
        f"tune repo/onnx/model.onnx {JOB} --json --server {server_url} --layout triton"
    )
    assert report()["files"] == digests(Path("model.tuned"))
    other = httpx.get(f"{server_url}/v1/jobs/{json.loads(answer)['job_id']}/model?layout=mlflow")
    assert 'laid out for "triton"' in problem(other, 409)


def test_a_layout_that_cannot_hold_the_result_is_refused_at_once(command, repo, tmp_path):
    assert "names a file" in command(f"tune repo {JOB} --layout triton -o out.onnx", 2)
    assert 'target "openvino"' in command(f"tune repo {JOB} --layout mlflow --target openvino", 2)
    generative_models.seq2seq_folder(tmp_path / "t5")
    assert "takes one graph" in command("tune t5 --layout mlflow", 2)
