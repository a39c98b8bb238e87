"""What becomes of a checkpoint before PyTorch is needed. `tests/export` has the rest."""

import numpy as np
import pytest
from safetensors.numpy import save

import narrowcast
from narrowcast.export import can_export
from narrowcast.files.archive import walk
from narrowcast.graph.inspect import inspect_model
from narrowcast.inputs.packing import packed_model
from narrowcast.inputs.sources import gather_sources
from tests.data.helpers import write, zipped
from tests.service.site import Site, problem

WEIGHTS = save({"w": np.zeros(4, np.float32)})
CONFIG = {"model_type": "bert", "architectures": ["BertForTokenClassification"]}
CHECKPOINT = {"config.json": CONFIG, "model.safetensors": WEIGHTS}
TRAINING = {"optimizer.pt": "secret", "training_args.bin": "secret", "runs/log.txt": "secret"}


def shards(*names):
    return {"model.safetensors.index.json": {"weight_map": {f"w{n}": n for n in names}}}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": CONFIG, "pytorch_model.bin": "x"}, "a pickle can run any code"),
        ({"model.safetensors": WEIGHTS}, "no config.json"),
        ({"adapter_config.json": {}, "adapter_model.safetensors": WEIGHTS}, "only an adapter"),
        (CHECKPOINT | {"model.safetensors": WEIGHTS[:-1]}, "model.safetensors is damaged"),
        (CHECKPOINT | {"config.json": {"architecture": "resnet18"}}, "no model_type"),
        (CHECKPOINT | {"config.json": CONFIG | {"quantization_config": {"bits": 4}}}, "quantized"),
        ({"config.json": CONFIG, "a.bin": "x"} | shards("a.bin"), 'lacks the safetensors "a.bin"'),
        ({"config.json": CONFIG} | shards("../a.safetensors"), "lacks the safetensors"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_cause(tmp_path, files, message):
    with pytest.raises(narrowcast.ModelError, match=message):
        narrowcast.tune(write(tmp_path / "m", files))


@pytest.mark.skipif(can_export(), reason="the extra is installed")
def test_without_the_extra_the_error_gives_the_command(tmp_path):
    with pytest.raises(narrowcast.ModelError, match=r'pip install "\.\[export\]"'):
        narrowcast.tune(write(tmp_path / "m", CHECKPOINT))


def test_only_the_model_leaves_a_trainers_folder(tmp_path, hub):
    parts = {"config.json": CONFIG, "a.safetensors": WEIGHTS} | shards("a.safetensors")
    folder = write(
        tmp_path / "repo", parts | TRAINING | {"checkpoint-5/model.safetensors": "secret"}
    )
    for source in (folder, zipped(folder, tmp_path / "repo.zip")):
        with packed_model(source) as packed:
            assert b"secret" not in packed.read_bytes()
            assert inspect_model(packed).is_checkpoint
    fetched = gather_sources("hf://ann/tiny", None, tmp_path).model
    assert sorted(hub.sent) == sorted(parts) and len(walk(fetched)) == len(walk(folder))


def test_a_job_waits_for_a_worker_that_can_export(tmp_path):
    archive = zipped(write(tmp_path / "m", CHECKPOINT), tmp_path / "m.zip")
    with Site(tmp_path).serve() as site:
        job = {"model_id": site.upload("models", archive.read_bytes()).json()["id"]}
        assert site.http.post("/v1/jobs/check", json=job).json()["metric"] == "entity_f1"
        site.register_worker("plain")
        assert '".[export]"' in problem(site.http.post("/v1/jobs", json=job), 422)
        site.register_worker("able", can_export=True, gone=True)
        queued = site.http.post("/v1/jobs", json=job).json()
        assert queued["needs_export"] and "for checkpoints" in queued["message"]
        assert "has been away" in queued["message"]
