"""From a checkpoint to a result that its real loaders open. `scripts/test-export` runs these."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import transformers
from google.protobuf import text_format
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tritonclient.grpc import model_config_pb2

import narrowcast
from tests.data.helpers import write
from tests.export import checkpoints
from tests.mock_hub import COMMIT
from tests.service.site import Site
from tests.tasks.folders import sentences

NEARLY_EXACT = {"objective": "size", "precisions": "fp16", "max_trials": 1}
IDS = {"input_ids": [[2, 7, 8, 9, 3]], "attention_mask": [[1] * 5]}


@pytest.fixture
def texts(tmp_path):
    return write(tmp_path, {"texts.txt": "\n".join(sentences(60))}) / "texts.txt"


def in_optimum(kind, folder, feed):
    script = Path(__file__).with_name("in_optimum.py")
    command = [os.environ["OPTIMUM_PYTHON"], script, kind, folder, json.dumps(feed)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def tensors(feed):
    return {name: torch.tensor(values) for name, values in feed.items()}


def test_a_tagger_goes_from_its_name_to_every_layout(tmp_path, hub, texts):
    original = transformers.BertForTokenClassification.from_pretrained(
        checkpoints.tagger(tmp_path / "repo")
    )
    feed = IDS | {"token_type_ids": [[0] * 5]}
    expected = pytest.approx(original(**tensors(feed)).logits.detach().numpy(), abs=0.01)
    for layout in ("hub", "mlflow", "triton"):
        job = {"layout": layout, "home": tmp_path / "home", **NEARLY_EXACT}
        result = narrowcast.tune("hf://ann/tiny", texts, **job)
        result.save(tmp_path / layout)
        assert result.report.accepted and result.report.metrics[0].name == "entity_f1"
        assert result.report.source == f"hf://ann/tiny@{COMMIT}"
        assert any("at 3 shapes, the export is within" in note for note in result.report.notes)
    assert len(list(tmp_path.glob("home/cache/export-*"))) == 1

    assert {"tokenizer.json", "onnx"} <= {file.name for file in (tmp_path / "hub").iterdir()}
    assert (tmp_path / "hub/onnx/model_quantized.onnx").exists()
    assert not list(tmp_path.glob("hub/*.safetensors"))
    assert sys.prefix.encode() not in (tmp_path / "hub/onnx/model.onnx").read_bytes()
    assert any("/attention/self/query/" in op.name for op in result.report.ops)
    assert (
        np.array(in_optimum("ORTModelForTokenClassification", tmp_path / "hub", feed)) == expected
    )

    served = mlflow.pyfunc.load_model(str(tmp_path / "mlflow"))
    assert served.predict({name: np.array(ids) for name, ids in feed.items()})["logits"] == expected

    text = (tmp_path / "triton/model/config.pbtxt").read_text()
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    session = ort.InferenceSession(
        tmp_path / "triton/model/1/model.onnx", providers=["CPUExecutionProvider"]
    )
    assert [each.name for each in config.input] == [each.name for each in session.get_inputs()]
    assert (config.output[0].dims, config.output[0].data_type) == (
        [-1, -1, 5],
        model_config_pb2.TYPE_FP32,
    )


def test_the_judged_embedding_is_that_of_sentence_transformers(tmp_path, texts):
    base = checkpoints.save(tmp_path / "base", transformers.BertModel, **checkpoints.TEXT)
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    steps = [modules.Pooling(64, modes), modules.Dense(384, 32), modules.LayerNorm(32)]
    first = modules.Transformer(str(base), max_seq_length=8)
    original = SentenceTransformer(modules=[first, *steps, modules.Normalize()], device="cpu")
    original.save(str(folder := tmp_path / "model"), create_model_card=False)
    seen = []

    def distance(output, fp32):
        seen.append(fp32.ravel())
        return float(np.abs(output - fp32).max() + 1)

    job = {"metric": distance, "higher_is_better": False, "batch_size": 4, **NEARLY_EXACT}
    assert narrowcast.tune(folder, texts, output="sentence_embedding", **job).report.accepted
    gaps = np.abs(original.encode(sentences(60))[:, None] - np.unique(seen, axis=0)).max(-1)
    assert gaps.min(1).max() < 1e-4


def test_a_language_model_writes_in_optimum(tmp_path, texts):
    folder = checkpoints.llama(tmp_path / "model")
    result = narrowcast.tune(folder, texts, new_tokens=4, **NEARLY_EXACT)
    result.save(tmp_path / "out")
    assert result.report.accepted and result.report.rewrites["fused attention"] == 1
    original = transformers.LlamaForCausalLM.from_pretrained(folder)
    expected = original.generate(**tensors(IDS), max_new_tokens=6).tolist()
    assert in_optimum("ORTModelForCausalLM", tmp_path / "out", IDS) == expected


def test_a_large_checkpoint_is_exported_as_it_is_stored(tmp_path, texts, monkeypatch):
    folder = checkpoints.llama(tmp_path / "model", intermediate_size=1024)
    transformers.LlamaForCausalLM.from_pretrained(folder).bfloat16().save_pretrained(folder)
    # The exporter's process must take this small model for a large one.
    bars = "from narrowcast.graph import weights; weights.LARGE_BYTES = 2**10"
    monkeypatch.setenv("PYTHONPATH", str(write(tmp_path / "site", {"sitecustomize.py": bars})))
    plan = {"format_version": 1, "target": "cpu", "recipes": {}, "rewrites": []}
    result = narrowcast.tune(folder, texts, new_tokens=4, exact_plan=plan)
    result.save(tmp_path / "out")
    assert any("the export is within" in note for note in result.report.notes)
    stored = onnx.load(tmp_path / "out/onnx/model.onnx").graph.initializer
    types = [each.data_type for each in stored if sorted(each.dims) == [64, 1024]]
    assert types == [onnx.TensorProto.BFLOAT16] * 3


def test_a_speech_model_stores_its_decoder_once(tmp_path):
    folder = checkpoints.whisper(tmp_path / "model")
    result = narrowcast.tune(
        folder, checkpoints.clips(tmp_path / "clips"), tolerance=0.2, **NEARLY_EXACT
    )
    result.save(tmp_path / "out")
    assert result.report.accepted and result.report.metrics[0].name == "wer"
    stored = onnx.load(tmp_path / "out/onnx/decoder_model_merged.onnx").graph.initializer
    assert sum(sorted(each.dims) == [64, 128] for each in stored) == 4
    feed = {"input_features": np.random.default_rng(0).normal(size=(1, 16, 100)).tolist()}
    original = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    expected = original.generate(**tensors(feed), max_new_tokens=6).tolist()
    assert in_optimum("ORTModelForSpeechSeq2Seq", tmp_path / "out", feed) == expected


def test_a_worker_exports_an_uploaded_detector(tmp_path):
    folder, images = (
        checkpoints.detector(tmp_path / "model"),
        checkpoints.images(tmp_path / "images"),
    )
    with Site(tmp_path).serve() as site, narrowcast.Client(site.url) as client:
        site.start_worker()
        ids = client.upload_model(folder).id, client.upload_dataset(images).id
        spec = narrowcast.Spec(metric="relative_l2", **NEARLY_EXACT)
        report = client.report(client.wait(client.submit(*ids, spec).id, timeout=300).id)
    assert report.accepted and report.stage_seconds["export"] > 0
    assert any("at 3 shapes" in note for note in report.notes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mine", "architectures": ["Mine"]}, "own code, which is never run"),
        ({"architectures": ["BertForQuestionAnswering"]}, "lacks weights .*qa_outputs"),
    ],
)
def test_a_checkpoint_that_transformers_cannot_be_is_refused(tmp_path, texts, changes, message):
    folder, sign = checkpoints.tagger(tmp_path / "model"), tmp_path / "ran"
    config = json.loads((folder / "config.json").read_text()) | changes
    config["auto_map"] = {"AutoConfig": "mine.Config", "AutoModel": "mine.Mine"}
    write(folder, {"config.json": config, "mine.py": f"open({str(sign)!r}, 'w')"})
    with pytest.raises(narrowcast.ModelError, match=message):
        narrowcast.tune(folder, texts)
    assert not sign.exists()


def test_an_export_that_differs_from_pytorch_is_refused(tmp_path, texts):
    folder, job = (
        checkpoints.tagger(tmp_path / "model"),
        {"home": tmp_path / "home", **NEARLY_EXACT},
    )
    narrowcast.tune(folder, texts, **job)
    (cached,) = tmp_path.glob("home/cache/export-*")
    with zipfile.ZipFile(cached) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    model = onnx.load_model_from_string(files["onnx/model.onnx"])
    next(node for node in model.graph.node if node.op_type == "Erf").op_type = "Tanh"
    with zipfile.ZipFile(cached, "w") as archive:
        for name, content in (files | {"onnx/model.onnx": model.SerializeToString()}).items():
            archive.writestr(name, content)
    with pytest.raises(narrowcast.ModelError, match=r'the export is wrong.*"logits" is off'):
        narrowcast.tune(folder, texts, **job)
