"""How a caller's model and data, and the files around them, become a job's two paths."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from narrowcast.data.inspect import inspect_dataset
from narrowcast.data.open import fingerprint
from narrowcast.errors import DataError, InputError, ModelError
from narrowcast.graph.inspect import inspect_model
from narrowcast.inputs.packing import packed_dataset
from narrowcast.inputs.sources import Attached, gather_sources
from tests.data.helpers import tokenizer_json, write, zipped
from tests.intake.models import classifier, samples, save_with_external_data
from tests.mock_hub import COMMIT

TEXT = "text,label\ngood,yes\nbad,no\n"
CONFIG = {"id2label": {"0": "yes", "1": "no"}, "internal": "not for others"}
PICTURES = {name: Image.new("RGB", (2, 2)) for name in ("a.png", "b.png")}


@pytest.fixture
def gather(tmp_path):
    def run(model, data, **attached):
        return gather_sources(
            model, data, Path(tempfile.mkdtemp(dir=tmp_path)), Attached(**attached)
        )

    return run


def test_a_proto_and_arrays_give_the_same_files_each_time(gather):
    first, second = gather(classifier(), samples()), gather(classifier(), samples())
    assert fingerprint(first.data) == fingerprint(second.data)
    assert inspect_model(first.model).members[0].inputs[0].name == "x"
    assert inspect_dataset(first.data).has_labels


def test_feeds_may_come_from_a_generator(gather):
    feeds = ({"x": np.zeros((1, length)), "name": np.array(["a"], object)} for length in (1, 2, 3))
    info = inspect_dataset(gather(classifier(), feeds).data)
    assert (info.format, info.samples) == ("feeds", 3)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [[1, 2], [3]]}, '"x" is not one array'),
        ({"x": [None, 1]}, "holds Python objects"),
        ([np.zeros(2)] * 2, "holds a ndarray"),
        ([{"x": [1]}], "give at least 2"),
        ("no-such-file.npz", "does not exist"),
    ],
)
def test_other_data_is_refused(gather, data, message):
    with pytest.raises(DataError, match=message):
        gather(classifier(), data)


def test_another_kind_of_model_is_refused(gather):
    with pytest.raises(ModelError, match=r"the model is a dict: .*export it to ONNX"):
        gather({}, None)


def test_the_tokenizer_and_classes_are_found_beside_the_model(tmp_path, gather):
    write(
        tmp_path,
        {"a.csv": TEXT, "repo/tokenizer.json": tokenizer_json(), "repo/config.json": CONFIG},
    )
    data = gather(tmp_path / "repo/onnx/model.onnx", tmp_path / "a.csv").data
    with packed_dataset(data) as upload:
        info = inspect_dataset(upload)
    assert sorted(info.attachments) == ["config.json", "tokenizer.json"]
    assert info.defaults.classes == ("yes", "no")
    assert list(json.loads((data / "config.json").read_text())) == ["id2label"]


def test_a_named_tokenizer_wins_over_the_datas_own_and_that_over_the_models(tmp_path, gather):
    places = {"tokenizer.json": 5, "data/tokenizer.json": 6, "other.json": 7}
    write(
        tmp_path, {name: tokenizer_json(truncation={"max_length": n}) for name, n in places.items()}
    )
    write(tmp_path, {"data/a.csv": TEXT})

    def limit(**attached):
        data = gather(tmp_path / "model.onnx", tmp_path / "data", **attached).data
        return inspect_dataset(data).defaults.max_length

    assert (limit(), limit(tokenizer=tmp_path / "other.json")) == (6, 7)


def test_a_zip_of_images_takes_labels_and_settings_from_outside(tmp_path, gather):
    archive = zipped(write(tmp_path / "images", PICTURES), tmp_path / "images.zip")
    write(tmp_path, {"truth.txt": "a.png 1\nb.png 0\n", "settings.json": {"size": 8}})
    attached = {"labels": tmp_path / "truth.txt", "preprocessor": tmp_path / "settings.json"}
    with packed_dataset(gather("model.onnx", archive, **attached).data) as upload:
        info = inspect_dataset(upload)
    assert (info.samples, info.has_labels, info.image_settings) == (2, True, {"size": 8})


def test_arrays_take_labels_from_a_npy_file_and_nothing_from_around_them(tmp_path, gather):
    write(tmp_path, {"tokenizer.json": tokenizer_json(), "y.csv": "1\n0\n"})
    np.save(tmp_path / "x.npy", np.zeros((2, 3)))
    np.save(tmp_path / "y.npy", np.arange(2))
    model, data = tmp_path / "model.onnx", tmp_path / "x.npy"
    assert gather(model, data).data == data
    assert inspect_dataset(gather(model, data, labels=tmp_path / "y.npy").data).has_labels
    with pytest.raises(DataError, match=r"y.csv cannot label x.npy"):
        gather(model, data, labels=tmp_path / "y.csv")


class TestHub:
    @pytest.fixture(autouse=True)
    def _repository(self, tmp_path, hub):
        save_with_external_data(tmp_path / "repo/onnx/model.onnx")
        write(tmp_path / "repo", {"tokenizer.json": tokenizer_json(), "config.json": {}})
        hub.revisions.add("v2")

    def test_a_model_comes_with_its_weights_and_its_tokenizer(self, tmp_path, gather):
        data = write(tmp_path, {"a.csv": TEXT}) / "a.csv"
        sources = gather("hf://ann/tiny@v2/onnx/model.onnx", data)
        assert inspect_model(sources.model).size_bytes > sources.model.stat().st_size
        assert inspect_dataset(sources.data).attachments == ["tokenizer.json"]

    @pytest.mark.parametrize(
        ("address", "message"),
        [
            ("hf://ann", "write hf://OWNER/REPO"),
            ("hf://ann/tiny/../model.onnx", "write hf://OWNER/REPO"),
            ("hf://ann/tiny@v2/other.onnx", "cannot download other.onnx from ann/tiny"),
        ],
    )
    def test_a_wrong_address_is_bad_input(self, gather, address, message):
        with pytest.raises(InputError, match=message):
            gather(address, None)

    @pytest.mark.parametrize(
        ("written", "revision"),
        [
            ("refs/pr/3", "refs/pr/3"),
            ("refs/convert/onnx", "refs/convert/onnx"),
            ("refs%2Fpr%2F3", "refs/pr/3"),
            ("ann%2Fv1.0+fix", "ann/v1.0+fix"),
        ],
    )
    def test_a_revision_may_hold_slashes(self, hub, gather, written, revision):
        hub.revisions = {revision}
        sources = gather(f"hf://ann/tiny@{written}/onnx/model.onnx", None)
        assert sources.address == f"hf://ann/tiny@{COMMIT}/onnx/model.onnx"

    @pytest.mark.parametrize(
        ("headers", "message"),
        [
            ({"X-Error-Code": "GatedRepo"}, "gated: ask for access at https://huggingface.co/ann/"),
            ({"X-Error-Code": "RevisionNotFound"}, 'no revision "v3"'),
            ({"X-Error-Message": "Try again tomorrow"}, "Try again tomorrow"),
        ],
    )
    def test_a_refusal_keeps_its_cause_and_remedy(self, gather, hub, headers, message):
        hub.refusals["v3"] = 403, headers
        for address in ("hf://ann/tiny@v3", "hf://ann/tiny@v3/model.onnx"):
            with pytest.raises(InputError, match=message):
                gather(address, None)

    @pytest.mark.parametrize("address", ["hf://ann/tiny", "hf://ann/tiny/onnx/model.onnx"])
    def test_a_companion_that_does_not_arrive_is_an_error(self, tmp_path, gather, hub, address):
        hub.refusals["tokenizer.json"] = 400, {}
        with pytest.raises(InputError, match=r"cannot download tokenizer\.json"):
            gather(address, write(tmp_path / "data", {"a.csv": TEXT}) / "a.csv")

    @pytest.mark.parametrize("address", ["hf://ann/tiny", "hf://ann/tiny@v2/onnx/model.onnx"])
    def test_a_cached_model_works_offline(self, tmp_path, gather, monkeypatch, address):
        data = write(tmp_path / "data", {"a.csv": TEXT}) / "a.csv"
        online = gather(address, data)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        offline = gather(address, data)
        assert offline.address == online.address
        assert inspect_model(offline.model).sha256 == inspect_model(online.model).sha256
        assert fingerprint(offline.data) == fingerprint(online.data)

    def test_a_bare_name_gets_a_hint(self, gather):
        with pytest.raises(ModelError, match=r"write hf://ann/tiny$"):
            gather("ann/tiny", None)
