"""Which files of a model folder are read, from a directory, a zip and the Hub."""

import shutil
import zipfile
from pathlib import Path

import pytest

from narrowcast.errors import InputError, ModelError
from narrowcast.errors.wording import quoted
from narrowcast.graph.load import load_models
from narrowcast.inputs.packing import packed_model
from narrowcast.inputs.sources import gather_sources
from tests.data.helpers import write, zipped
from tests.intake.models import classifier, model_folder, save_with_external_data

WHOLE = classifier().SerializeToString()
SEQ2SEQ = {"is_encoder_decoder": True}


def folder_of(path, graphs, config=None):
    write(path, {f"{name}.onnx": WHOLE for name in graphs.split()})
    return write(path, {"config.json": config or {}})


def described(loaded):
    folder = loaded.folder
    return folder.graphs, list(folder.companions), loaded.sha256, loaded.notes


@pytest.mark.parametrize(
    ("graphs", "taken"),
    [
        ("model model_fp16 model_q4f16 model_quantized model_O2 model_qint8_avx512", "model"),
        ("model_fp16 model_int8 model.bnb4", "model_fp16"),
        ("model_128 model_256 model_256_uint8", "model_128 model_256"),
        ("model decoder_model decoder_model_merged", "model"),
        (
            "encoder_model decoder_model decoder_with_past_model decoder_model_merged model",
            "decoder_model_merged encoder_model",
        ),
        (
            "onnx/encoder_model onnx/decoder_model onnx/decoder_with_past_model onnx/model_q4",
            "decoder_model decoder_with_past_model encoder_model",
        ),
        ("model earlier/model", "model"),
    ],
)
def test_each_graph_is_taken_once_in_full_precision(tmp_path, graphs, taken):
    loaded = load_models(folder_of(tmp_path / "in", graphs), tmp_path)
    assert [Path(name).stem for name in loaded.models] == taken.split()
    folder = loaded.folder
    for name in graphs.split():
        is_taken = f"{name}.onnx" in map(str, [*folder.graphs.values(), *folder.copies.values()])
        assert is_taken != (f'"{name}.onnx"' in loaded.notes[-1])


def test_genai_s_config_names_the_graphs(tmp_path):
    config = {"model": {"type": "llama", "decoder": {"filename": "chat_int4.onnx"}}}
    write(tmp_path / "in", {"genai_config.json": config, "chat_int4.onnx": WHOLE, "chat.onnx": b""})
    assert list(load_models(tmp_path / "in", tmp_path).models) == ["chat_int4.onnx"]


@pytest.mark.parametrize(
    ("graphs", "files", "message"),
    [
        ("encoder_model", {"config.json": SEQ2SEQ}, 'lacks the graph "decoder_model_merged.onnx"'),
        ("decoder_model_merged", {"config.json": SEQ2SEQ}, 'lacks the graph "encoder_model.onnx"'),
        ("encoder_model decoder_with_past_model", {}, 'lacks the graph "decoder_model.onnx"'),
        ("", {"genai_config.json": {"model": {"decoder": {"filename": "a.onnx"}}}}, '"a.onnx"'),
        ("model", {"genai_config.json": {"model": []}}, "genai_config.json names no graph"),
        ("model", {"config.json": '{"a": 1,}'}, "config.json is not valid JSON .*line 1"),
        ("model", {"config.json": "[]"}, "config.json is not a JSON object"),
        ("model_q4 model_int8", {}, "all quantized"),
        ("cpu/model gpu/model", {}, 'only in its folders "cpu", "gpu"'),
        ("", {"notes.txt": b"1"}, "no .onnx file in it.*export any other model to ONNX"),
    ],
)
def test_a_broken_folder_names_the_cause(tmp_path, graphs, files, message):
    with pytest.raises(ModelError, match=message):
        load_models(write(folder_of(tmp_path / "in", graphs), files), tmp_path)


def test_a_text_generator_needs_its_config(tmp_path):
    model = classifier()
    model.graph.input[0].name = model.graph.node[0].input[0] = "past_key_values.0.key"
    with pytest.raises(ModelError, match=r"neither config\.json nor genai_config\.json"):
        load_models(write(tmp_path / "in", {"model.onnx": model.SerializeToString()}), tmp_path)


def test_missing_data_is_named_before_an_upload(tmp_path):
    (model_folder(tmp_path) / "onnx/model.onnx_data").unlink()
    with pytest.raises(ModelError, match=r'"model\.onnx_data", which is missing'):
        packed_model(tmp_path).__enter__()


def test_a_zip_of_a_folder_is_that_folder(tmp_path):
    shutil.rmtree((folder := model_folder(tmp_path / "top/tiny")) / "openvino")
    expected = described(load_models(folder, tmp_path))
    write(tmp_path / "top", {"__MACOSX/tiny/._config.json": b"\0", "tiny/.DS_Store": b"\0"})
    with packed_model(folder) as upload:
        assert b"PyTorch's weights" not in upload.read_bytes()
        for path in (upload, zipped(folder, tmp_path / "a"), zipped(folder.parent, tmp_path / "b")):
            assert described(load_models(path, tmp_path)) == expected


LOADED = {
    **dict.fromkeys(("README.md", "LICENSE.txt", "LICENSE-APACHE-2.0", "LICENSE_MODEL.md"), "."),
    **dict.fromkeys(("spiece.model", "vocab.txt", "merges.txt"), "."),
    **dict.fromkeys(("chat_template.jinja", "model.onnx.json", "sentence_bert_config.json"), "{}"),
    "config.json": {"auto_map": {"AutoConfig": "settings.Tiny"}, "train_file": "patients.csv"},
    "settings.py": "import os\nfrom .layers import Block\n",
    "layers.py": "from .settings import Tiny\n",
    "tokenizer_config.json": {"vocab_file": "pieces.dat"},
    "pieces.dat": ".",
    "modules.json": [{"path": ""}, {"path": "pool"}, {"path": "2_Dense"}],
    **dict.fromkeys(("pool/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"), "{}"),
}
STRAYS = ["credentials.json", "db_config.json", "patients.csv", "pool/a.csv", "runs/config.json"]
STRAYS = sorted([*STRAYS, "runs/patient.pt", "train.py", "license_key.txt", "licenses.csv"])


def test_only_what_loaders_read_is_taken(tmp_path):
    folder = write(folder_of(tmp_path / "in", "model"), LOADED | dict.fromkeys(STRAYS, "{}"))
    loaded = load_models(folder, tmp_path)
    assert set(map(str, loaded.folder.companions)) == set(LOADED)
    assert loaded.notes[-1].endswith(f"left behind: {quoted(STRAYS)}.")


@pytest.mark.parametrize("is_zipped", [False, True])
def test_strays_are_listed_and_not_sent(tmp_path, caplog, is_zipped):
    save_with_external_data(tmp_path / "in/model.onnx", "long name " * 20)
    folder = write(tmp_path / "in", LOADED | dict.fromkeys([*STRAYS, ".env"], "SECRET"))
    given = zipped(folder, tmp_path / "in.zip") if is_zipped else folder
    with packed_model(given) as upload, zipfile.ZipFile(upload) as archive:
        assert set(archive.namelist()) == {*LOADED, "model.onnx", "long name " * 20}
    assert quoted(STRAYS) in caplog.text


def test_a_zip_without_a_config_is_a_set_of_all_its_models(tmp_path):
    folder = write(tmp_path / "in", {"a.onnx": WHOLE, "a_fp16.onnx": WHOLE, "notes.txt": "!"})
    loaded = load_models(zipped(folder, tmp_path / "set.zip"), tmp_path)
    assert (list(loaded.models), loaded.folder) == (["a.onnx", "a_fp16.onnx"], None)
    with packed_model(folder) as upload:
        assert list(load_models(upload, tmp_path).folder.graphs) == ["a.onnx"]


def test_a_folder_s_tokenizer_wins_over_one_that_lies_beside_the_data(tmp_path):
    data = write(tmp_path, {"a.txt": "good\nbad\n", "tokenizer.json": "{}"}) / "a.txt"
    assert gather_sources(model_folder(tmp_path / "tiny"), data, tmp_path).data == data
    (tmp_path / "tiny/tokenizer.json").unlink()
    assert (gather_sources(tmp_path / "tiny", data, tmp_path).data / "tokenizer.json").exists()


class TestHub:
    @pytest.fixture
    def downloads(self, tmp_path, hub):
        model_folder(tmp_path / "repo")
        return hub.sent

    def test_only_what_is_needed_is_downloaded(self, tmp_path, downloads):
        loaded = load_models(gather_sources("hf://ann/tiny", None, tmp_path).model, tmp_path)
        assert described(loaded) == described(load_models(tmp_path / "repo", tmp_path))
        assert loaded.sha256 == load_models(tmp_path / "repo", tmp_path).sha256
        assert not [name for name in downloads if "fp16" in name or "safetensors" in name]

    def test_a_folder_of_graphs_gets_the_configs_above_it(self, tmp_path, downloads):
        loaded = load_models(gather_sources("hf://ann/tiny/onnx", None, tmp_path).model, tmp_path)
        assert list(map(str, loaded.folder.graphs.values())) == ["model.onnx"]
        assert "tokenizer.json" in loaded.companions
        assert described(loaded) == described(load_models(tmp_path / "repo/onnx", tmp_path))

    def test_a_folder_with_a_config_stands_alone(self, tmp_path, downloads):
        save_with_external_data(tmp_path / "repo/small/model.onnx")
        write(tmp_path / "repo/small", {"config.json": {}})
        gather_sources("hf://ann/tiny/small", None, tmp_path)
        assert sorted(downloads) == ["small/config.json", "small/model.onnx", "small/weights.bin"]

    def test_a_missing_folder_is_named(self, tmp_path, downloads):
        with pytest.raises(InputError, match="ann/tiny has no file or folder large"):
            gather_sources("hf://ann/tiny/large", None, tmp_path)
