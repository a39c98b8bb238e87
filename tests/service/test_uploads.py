import hashlib
import io
import pickle
import socket
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from narrowcast.service.storage.tables import BlobRow, DatasetRow, ModelRow
from narrowcast.service.uploads import inspector, intake
from tests.service.processes import wait_for
from tests.service.samples import WIDTH, build_model, write_data
from tests.service.site import problem

MODEL = build_model().SerializeToString()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:ab12\nsize 90387606\n"
FORM = "multipart/form-data; boundary=b"
FILE_PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="m.onnx"\r\n\r\n'


def zipped(members: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def with_external_weight(location: str) -> bytes:
    model = build_model()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


def with_nested_ifs() -> bytes:
    return onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        nested (bool c, float[1] x) => (float[1] y) {
            y = If(c) <
                then_branch = outer () => (float[1] a) {
                    a = If(c) <
                        then_branch = inner () => (float[1] p) { p = Relu(x) },
                        else_branch = other () => (float[1] q) { q = Neg(x) }>
                },
                else_branch = plain () => (float[1] b) { b = Abs(x) }>
        }
    """).SerializeToString()


def pickled_arrays() -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, x=np.array([{"a": 1}], dtype=object))
    return buffer.getvalue()


def read_in_this_process(monkeypatch, folder) -> None:
    """Save the second that the inspector's process takes, where a test is not about that."""
    monkeypatch.setattr(intake, "ask_inspector", lambda question, *_: inspector.answer(question))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))


def scratch_files(site) -> list:
    return list(site.settings.home.glob("run/api-*/scratch/*"))


def assert_nothing_is_stored(site) -> None:
    assert [site.count(table) for table in (BlobRow, ModelRow, DatasetRow)] == [0, 0, 0]
    assert scratch_files(site) == []


def assert_refused(site, cases: list[tuple[str, bytes, int, str]]) -> None:
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda case: site.upload(*case[:2], "mine.bin"), cases))
    for answer, (_, _, status, cause) in zip(answers, cases, strict=True):
        assert cause in problem(answer, status)
        assert str(site.folder) not in answer.text
    assert_nothing_is_stored(site)


def test_a_model_is_stored_once_listed_and_deleted(site, monkeypatch):
    read_in_this_process(monkeypatch, site.folder)
    response = site.upload("models", MODEL, "dense.onnx")
    model = response.json()
    assert response.status_code == 201
    assert model["sha256"] == hashlib.sha256(MODEL).hexdigest()
    assert model["info"]["members"][0]["name"] == "dense.onnx"
    assert model["info"]["members"][0]["inputs"][0]["shape"] == ["batch", WIDTH]
    assert site.get(f"/v1/models/{model['id']}") == model
    assert site.upload("models", MODEL, "dense.onnx").json() == model
    assert [m["id"] for m in site.get("/v1/models", sha256=model["sha256"])["items"]] == [
        model["id"]
    ]
    assert site.get("/v1/models", sha256="0" * 64)["items"] == []

    assert site.http.delete(f"/v1/models/{model['id']}").status_code == 204
    assert model["id"] in problem(site.http.get(f"/v1/models/{model['id']}"), 404)
    assert_nothing_is_stored(site)


def test_a_dataset_is_described_and_its_name_never_reaches_a_path(local_site, tmp_path):
    content = write_data(tmp_path / "data.npz").read_bytes()
    dataset = local_site.upload("datasets", content, "../../<b>é\u202e $(x).npz").json()
    assert (dataset["name"], dataset["info"]["samples"]) == ("<b>é $(x).npz", 160)
    assert local_site.get(f"/v1/datasets/{dataset['id']}") == dataset
    assert local_site.http.delete(f"/v1/datasets/{dataset['id']}").status_code == 204
    assert_nothing_is_stored(local_site)


def test_bad_files_are_refused_with_their_cause(local_site, monkeypatch):
    assert_refused(
        local_site, [("models", with_external_weight("weights.bin"), 422, "weights.bin")]
    )
    read_in_this_process(monkeypatch, local_site.folder)
    assert_refused(
        local_site,
        [
            ("models", b"", 422, "mine.bin is empty"),
            ("models", MODEL[: len(MODEL) // 2], 422, "truncated"),
            ("models", b"<!doctype html><title>Sign in</title>", 422, "not an ONNX model"),
            ("models", LFS_POINTER, 422, "Git LFS pointer"),
            ("models", zipped({"m.onnx": with_external_weight("../w.bin")}), 422, "../w.bin"),
            ("models", zipped({"../m.onnx": MODEL}), 422, "leaves the archive"),
            ("datasets", pickled_arrays(), 422, "pickle"),
            ("datasets", pickle.dumps([1.0, 2.0]), 422, "pickle"),
        ],
    )


def test_each_limit_refuses_what_is_over_it(open_site, monkeypatch):
    limits = {"max_upload_bytes": 50_000, "max_unpacked_bytes": 10**6, "max_members": 3}
    site = open_site(max_graph_depth=1, **limits).serve()
    assert_refused(site, [("models", with_nested_ifs(), 413, "nests")])
    read_in_this_process(monkeypatch, site.folder)
    assert_refused(
        site,
        [
            ("models", bytes(50_001), 413, "NARROWCAST_MAX_UPLOAD_BYTES"),
            ("models", zipped({"m.onnx": bytes(10**6 + 1)}), 413, "unpacks to"),
            ("datasets", zipped({f"{n}.npz": b"" for n in range(4)}), 413, "4 files"),
        ],
    )
    unannounced = iter([FILE_PART, bytes(100_000), b"\r\n--b--\r\n"])
    response = site.http.post("/v1/models", content=unannounced, headers={"Content-Type": FORM})
    assert "limit" in problem(response, 413)


def test_a_reader_that_takes_too_long_is_stopped(open_site):
    site = open_site(max_inspection_seconds=0.001).serve()
    assert_refused(site, [("models", MODEL, 413, "NARROWCAST_MAX_INSPECTION_SECONDS")])


def test_a_malformed_request_says_how_to_upload(local_site):
    def post(**options):
        return local_site.http.post("/v1/models", **options)

    assert "curl -F" in problem(post(content=MODEL), 422)
    assert "curl -F" in problem(post(files={"model": MODEL}), 422)
    assert "two files named" in problem(post(files=[("file", MODEL), ("file", MODEL)]), 422)
    nonsense = post(content=b"--b\r\nno header here\r\n", headers={"Content-Type": FORM})
    assert "malformed" in problem(nonsense, 400)
    cut_short = post(content=FILE_PART + MODEL, headers={"Content-Type": FORM})
    assert "closing boundary" in problem(cut_short, 400)
    assert_nothing_is_stored(local_site)


def test_a_name_and_tags_may_be_fields_of_the_form(local_site, monkeypatch):
    def post(query="", files=(), **fields):
        parts = [("file", ("m.onnx", MODEL)), *files]
        return local_site.http.post(f"/v1/models?{query}", data=fields, files=parts)

    read_in_this_process(monkeypatch, local_site.folder)
    for refused, cause in [
        (post(tags="keep"), 'did you mean "tag"'),
        (post(files=[("labels", ("labels.csv", b"label"))]), "no field 'labels'"),
        (post(name=""), "name"),
        (post(name=["a", "b"]), "repeated"),
        (post("name=a", name="b"), "different names"),
        (post(tag="two words"), "a tag must be"),
        (post(tag=[str(number) for number in range(99)]), "at most 32"),
    ]:
        assert cause in problem(refused, 422)
    assert_nothing_is_stored(local_site)

    model = post("tag=a", name="sentiment", tag=["c", "b"]).json()
    assert (model["name"], model["tags"]) == ("sentiment", ["a", "b", "c"])
    many = [str(number) for number in range(30)]
    assert "33 tags" in problem(post(name="sentiment", tag=many), 422)


@pytest.mark.parametrize("length", [10**7, 10**12], ids=["hung up", "announced too large"])
def test_an_unfinished_upload_leaves_nothing(local_site, length):
    head = (
        "POST /v1/models HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Content-Type: {FORM}\r\nContent-Length: {length}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", local_site.http.base_url.port)) as connection:
        connection.sendall(head.encode() + FILE_PART + MODEL[:1000])
        if length > local_site.settings.max_upload_bytes:
            assert connection.recv(12) == b"HTTP/1.1 413"
        else:
            wait_for(lambda: scratch_files(local_site))
    wait_for(lambda: not scratch_files(local_site))
    assert_nothing_is_stored(local_site)
