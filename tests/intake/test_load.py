import hashlib
import pickle
import stat
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

from narrowcast.errors import LimitError, ModelError
from narrowcast.files.limits import Limits
from narrowcast.graph.inspect import inspect_model
from narrowcast.graph.ir_gaps import restore_map_types
from narrowcast.graph.load import load_models
from tests.data.helpers import write, zipped
from tests.intake.models import CLASSES, WIDTH, classifier, save_with_external_data

WHOLE = classifier().SerializeToString()


def upload(tmp_path, content):
    content = content.SerializeToString() if isinstance(content, onnx.ModelProto) else content
    return write(tmp_path, {"upload": content}) / "upload"


def zip_of(tmp_path, members):
    with zipfile.ZipFile(tmp_path / "upload", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return tmp_path / "upload"


def test_a_model_is_described(tmp_path):
    model = classifier()
    model.graph.input.append(helper.make_tensor_value_info("first", 1, [WIDTH, WIDTH]))
    info = inspect_model(upload(tmp_path, model))
    (member,) = info.members
    assert [(v.name, v.dtype, v.shape) for v in member.inputs] == [
        ("x", "float32", ["batch", WIDTH])
    ]
    assert (member.opset, member.op_counts) == (17, {"MatMul": 2, "Relu": 1})
    assert member.parameters == WIDTH * (WIDTH + CLASSES)
    assert info.sha256 == hashlib.sha256(model.SerializeToString()).hexdigest()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (WHOLE[: len(WHOLE) // 2], "truncated or damaged"),
        (WHOLE[:3], "truncated or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "an HTML page"),
        (b"age,label\n1,2\n", "a text file"),
        (pickle.dumps({"weights": [1.0]}), "a Python pickle.*export any other model to ONNX"),
        (b'\x20\0\0\0\0\0\0\0{"weight": {}}', "a safetensors file"),
        (bytes(range(255, -1, -1)) * 4, "is not an ONNX model"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_that_is_no_model_says_what_it_is(tmp_path, content, message):
    with pytest.raises(ModelError, match=f"^mine.onnx .*{message.removeprefix('is ')}"):
        inspect_model(upload(tmp_path, content), filename="mine.onnx")


def cut_weight(model):
    model.graph.initializer[0].raw_data = b"\0" * 8


def dangle(model):
    model.graph.node[1].input[0] = "nowhere"


def loop(model):
    model.graph.node[0].input[0] = "active"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_weight, '"first" does not hold the values'),
        (dangle, 'reads "nowhere", which nothing defines'),
        (loop, "a cycle"),
        (lambda model: model.graph.ClearField("output"), "no outputs"),
        (lambda model: model.ClearField("opset_import"), "names no opset"),
    ],
)
def test_a_broken_graph_is_refused(tmp_path, damage, message):
    model = classifier()
    damage(model)
    with pytest.raises(ModelError, match=message):
        inspect_model(upload(tmp_path, model))


def test_nesting_is_limited(tmp_path):
    model = classifier()
    body = helper.make_graph([], "body", [], [])
    for _ in range(3):
        node = helper.make_node("If", ["x"], [], then_branch=body)
        body = helper.make_graph([node], "body", [], [])
    model.graph.node.append(node)
    assert inspect_model(upload(tmp_path, model), limits=Limits(graph_depth=3))
    with pytest.raises(LimitError, match="more than 2 deep"):
        inspect_model(upload(tmp_path, model), limits=Limits(graph_depth=2))


def test_map_types_and_sparse_weights_pass_through_the_ir(tmp_path):
    model = classifier()
    pairs = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(1, []))
    model.graph.node.append(helper.make_node("ZipMap", ["logits"], ["maps"], domain="ai.onnx.ml"))
    model.graph.output.append(
        helper.make_value_info("maps", helper.make_sequence_type_proto(pairs))
    )
    values, places = helper.make_tensor("s", 1, [1], [5.0]), helper.make_tensor("", 7, [1], [2])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 2]))
    (loaded,) = load_models(upload(tmp_path, model), tmp_path).models.values()
    assert loaded.graph.initializers["s"].const_value.numpy().tolist() == [[0, 0], [5, 0]]
    written = ir.to_proto(loaded)
    restore_map_types(written)
    assert written.graph.output[1].type == model.graph.output[1].type


class TestExternalData:
    def test_it_is_read_beside_the_model_or_from_a_zip(self, tmp_path):
        path = save_with_external_data(tmp_path / "folder/model.onnx")
        loose = load_models(path, tmp_path)
        packed = load_models(zipped(path.parent, tmp_path / "upload"), tmp_path)
        weight = packed.models["model.onnx"].graph.initializers["first"].const_value.numpy()
        np.testing.assert_array_equal(
            weight, onnx.numpy_helper.to_array(classifier().graph.initializer[0])
        )
        assert loose.sha256 == packed.sha256
        assert packed.size_bytes > weight.nbytes

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            (None, '"weights.bin", which is missing'),
            (bytes(100), "has 100 bytes but"),
            (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ],
    )
    def test_it_must_be_whole(self, tmp_path, content, message):
        path = save_with_external_data(tmp_path / "model.onnx")
        (tmp_path / "weights.bin").unlink()
        if content is not None:
            (tmp_path / "weights.bin").write_bytes(content)
        with pytest.raises(ModelError, match=message):
            inspect_model(path)

    def test_it_cannot_leave_the_models_folder(self, tmp_path):
        path = save_with_external_data(tmp_path / "folder/model.onnx")
        (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
        (path.parent / "weights.bin").symlink_to(tmp_path / "weights.bin")
        with pytest.raises(ModelError, match="a link that leaves"):
            inspect_model(path)
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = "../weights.bin"
        with pytest.raises(ModelError, match="outside its own folder"):
            inspect_model(upload(path.parent, model))


class TestZips:
    def test_several_models_are_a_set(self, tmp_path):
        members = {"m/a.onnx": WHOLE, "m/b.onnx": WHOLE, "__MACOSX/m/._a.onnx": b"\0"}
        info = inspect_model(zip_of(tmp_path, members))
        assert [member.name for member in info.members] == ["a.onnx", "b.onnx"]

    @pytest.mark.parametrize(
        ("members", "message"),
        [
            ({"../model.onnx": WHOLE}, "leaves the archive"),
            ({"..\\model.onnx": WHOLE}, "leaves the archive"),
            ({"a/model.onnx": WHOLE, "b/model.onnx": WHOLE}, "two models named"),
            ({"a": b"1", "a/model.onnx": WHOLE}, "cannot be a file's name"),
            ({"archive/data.pkl": b"."}, "a PyTorch checkpoint"),
            ({"x.npy": b"."}, "NumPy arrays: give it as the data"),
            ({"notes.txt": b"."}, 'no .onnx file in it, only "notes.txt"'),
        ],
    )
    def test_other_contents_are_refused(self, tmp_path, members, message):
        with pytest.raises(ModelError, match=message):
            inspect_model(zip_of(tmp_path, members))

    def test_a_link_is_refused(self, tmp_path):
        link = zipfile.ZipInfo("model.onnx")
        link.external_attr = stat.S_IFLNK << 16
        with pytest.raises(ModelError, match="a link"):
            inspect_model(zip_of(tmp_path, {link: "other.onnx"}))

    @pytest.mark.parametrize("limits", [Limits(members=1), Limits(unpacked_bytes=len(WHOLE))])
    def test_limits_apply_before_anything_is_unpacked(self, tmp_path, limits):
        path = zip_of(tmp_path, {"a.onnx": WHOLE, "b.onnx": WHOLE})
        with pytest.raises(LimitError, match="over the limit"):
            load_models(path, tmp_path / "work", limits=limits)
        assert not list((tmp_path / "work").rglob("*.onnx"))
