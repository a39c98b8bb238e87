import numpy as np
import pytest
from onnx import numpy_helper

from narrowcast.data.inspect import inspect_dataset
from narrowcast.data.open import fingerprint, open_dataset
from narrowcast.errors import DataError, LimitError
from narrowcast.files.limits import Limits
from narrowcast.inputs.admission import check_job
from narrowcast.spec import Spec
from tests.data.helpers import (
    admit,
    as_lists,
    member,
    model_set,
    signature,
    tokens,
    value,
    whole_batch,
    write,
    zipped,
)

MODEL = signature(value("x", ["batch", 2]))
X = np.arange(10, dtype=np.float32).reshape(5, 2)
IMAGES = signature(value("x", ["batch", 3, 8, 8]))


def npz(tmp_path, save=np.savez, **arrays):
    save(tmp_path / "data.npz", **arrays)
    return tmp_path / "data.npz"


def feeds(folder, *each):
    folder.mkdir(parents=True)
    for number, arrays in enumerate(each):
        np.savez(folder / f"{number}.npz", **arrays)
    return folder


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("array", [X, X.astype(np.float64), np.asfortranarray(X), X.astype(">f4")])
def test_stacked_arrays_come_in_the_order_asked(tmp_path, read, save, array):
    dataset = read(npz(tmp_path, save, x=array, label=np.arange(5)), MODEL)
    first, last = dataset.batches([4, 0, 2], 2)
    assert as_lists(first) == ({"x": [[8, 9], [0, 1]]}, [4, 0])
    assert (last.samples, last.feed["x"].dtype) == ((2,), np.float32)


def test_int32_ids_are_widened_and_said_to_be(tmp_path, read):
    dataset = read(npz(tmp_path, input_ids=X.astype(np.int32)), signature(*tokens("input_ids")))
    batch = whole_batch(dataset)
    assert (batch.feed["input_ids"].dtype, batch.real_tokens) == (np.int64, None)
    assert dataset.notes == ['"input_ids" was converted from int32 to int64.']


def test_a_value_that_the_input_cannot_hold_is_refused(tmp_path, read):
    dataset = read(npz(tmp_path, x=np.full((2, 2), 1e300)), MODEL)
    with pytest.raises(DataError, match="cannot hold"):
        whole_batch(dataset)


def test_a_fixed_batch_is_filled_with_unscored_rows(tmp_path, read):
    _, last = read(npz(tmp_path, x=X), signature(value("x", [4, 2]))).batches(range(5), 1)
    assert (last.feed["x"].shape, last.samples, last.filler_rows) == ((4, 2), (4,), 3)


def test_a_time_major_model_gets_its_batch_on_axis_1(tmp_path, read):
    dataset = read(npz(tmp_path, x=np.zeros((5, 7, 2))), signature(value("x", ["t", "batch", 2])))
    assert whole_batch(dataset).feed["x"].shape == (7, 5, 2)


@pytest.mark.parametrize(
    ("arrays", "model", "message"),
    [
        ({"x": np.zeros((4, 8, 8, 3))}, IMAGES, r"wants \[batch, 3, 8, 8\] .* channels-last"),
        ({"x": np.zeros((3, 8, 8))}, IMAGES, "looks like one sample"),
        ({"x": np.zeros((4, 3, 8, 8), np.uint8)}, IMAGES, "raw pixels"),
        ({"x": X.T}, MODEL, "transposed"),
        ({"xx": X}, MODEL, 'input "x" is missing .did you mean "xx"'),
        ({"x": X, "label": np.arange(4)}, MODEL, '"x" has 5, "label" has 4'),
        ({"x": X[:1]}, MODEL, "too few samples"),
        ({"input_ids": X}, signature(*tokens("input_ids")), "wants int64 but the data is float32"),
        ({"x": np.array([{"a": 1}, None])}, MODEL, "pickled Python objects"),
    ],
)
def test_arrays_that_do_not_fit_are_refused_at_submission(tmp_path, arrays, model, message):
    with pytest.raises(DataError, match=message):
        admit(npz(tmp_path, **arrays), model)


def test_a_metric_that_needs_absent_labels_is_refused(tmp_path):
    with pytest.raises(DataError, match='"accuracy" needs labels but the data has none'):
        admit(npz(tmp_path, x=X), MODEL, metric="accuracy")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[:-40], "truncated or damaged"),
        (lambda whole: whole.replace(X.tobytes(), X[::-1].tobytes()), "truncated or damaged"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda whole: b"\x80\x04\x95" + bytes(40), "a Python pickle"),
        (lambda whole: b"PAR1" + bytes(40), "a Parquet file"),
    ],
)
def test_a_broken_file_says_what_it_is(tmp_path, damage, message):
    path = npz(tmp_path, x=X)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=message):
        inspect_dataset(path)


@pytest.mark.parametrize("names", [["all.npz"], ["1.npz", "2.npz"]])
def test_a_file_beside_the_arrays_that_is_not_read_is_named(tmp_path, read, names):
    for name in names:
        np.savez(tmp_path / name, x=X)
    (tmp_path / "labels.csv").write_text("1\n0\n")
    model = signature(value("x", ["batch", *X.shape[1:]]))
    assert (
        "Nothing was read from 1 of the data's files (“labels.csv”)." in read(tmp_path, model).notes
    )


def test_npy_files_as_the_input_as_named_inputs_and_as_samples(tmp_path, read):
    for name in ("named", "samples"):
        (tmp_path / name).mkdir()
    np.save(tmp_path / "lone.npy", X)
    np.save(tmp_path / "named/features.npy", X)
    np.save(tmp_path / "named/labels.npy", np.arange(5))
    for number, row in enumerate(X):
        np.save(tmp_path / f"samples/row_{number}.npy", row)
    assert as_lists(whole_batch(read(tmp_path / "lone.npy", MODEL))) == ({"x": X.tolist()}, None)
    assert whole_batch(read(tmp_path / "named", MODEL)).labels.tolist() == [0, 1, 2, 3, 4]
    batches = read(tmp_path / "samples", MODEL).batches(range(5), 8)
    np.testing.assert_array_equal(np.concatenate([batch.feed["x"] for batch in batches]), X)


def test_feeds_keep_their_shapes_and_gain_a_missing_batch_axis(tmp_path, read):
    folder = feeds(tmp_path / "feeds", {"x": np.zeros((3, 7, 2))}, {"x": np.zeros((20, 2))})
    dataset = read(zipped(folder, tmp_path / "upload"), signature(value("x", ["batch", "t", 2])))
    assert [batch.feed["x"].shape for batch in dataset.batches([0, 1], 8)] == [
        (3, 7, 2),
        (1, 20, 2),
    ]
    assert [dataset.length(0), dataset.length(1)] == [7, 20]


def test_a_sequence_input_is_numbered_arrays(tmp_path, read):
    folder = feeds(tmp_path / "feeds", {"s.0": X[:1], "s.1": X[1:3]}, {"s.0": X})
    batch = next(read(folder, signature(value("s", [None, 2], kind="sequence"))).batches([0], 1))
    assert [item.shape for item in batch.feed["s"]] == [(1, 2), (2, 2)]


def test_feeds_go_to_the_member_that_they_fit(tmp_path, read):
    models = model_set(*(member(value("x", [1, n]), name=f"{n}.onnx") for n in (2, 4)))
    dataset = read(feeds(tmp_path / "feeds", {"x": np.ones((1, 4))}, {"x": X[:1]}), models)
    assert [dataset.member(0), dataset.member(1)] == ["4.onnx", "2.onnx"]


def test_feeds_are_labelled_all_or_none(tmp_path):
    with pytest.raises(DataError, match=r"0.npz has a label but 1.npz has none"):
        admit(feeds(tmp_path / "feeds", {"x": X, "label": 1}, {"x": X}), MODEL)


@pytest.mark.parametrize("names", [("a", "b"), ("", ""), ("Input3", "Input4")])
def test_onnx_test_data_goes_by_name_or_position(tmp_path, read, names):
    files = {
        f"test_data_set_{sample}/input_{at}.pb": numpy_helper.from_array(
            X[[sample]] + 100 * at, name
        ).SerializeToString()
        for sample in range(2)
        for at, name in enumerate(names)
    }
    model = signature(value("a", [1, 2]), value("b", [1, 2]))
    dataset = read(write(tmp_path, files | {"test_data_set_0/output_0.pb": b"x"}), model)
    assert as_lists(next(dataset.batches([1], 1)))[0] == {"a": [[2, 3]], "b": [[102, 103]]}


def test_onnx_test_data_may_hold_sequences_but_not_half_a_tensor(tmp_path, read):
    content = numpy_helper.from_list([X, X[:1]], "s").SerializeToString()
    folder = write(tmp_path, {f"test_data_set_{n}/input_0.pb": content for n in range(2)})
    dataset = read(folder, signature(value("s", [None, 2], kind="sequence")))
    assert [len(item) for item in next(dataset.batches([0], 1)).feed["s"]] == [5, 1]
    write(
        folder, {"test_data_set_1/input_0.pb": numpy_helper.from_array(X).SerializeToString()[:-3]}
    )
    with pytest.raises(DataError, match=r"test_data_set_1/input_0.pb is not a whole ONNX tensor"):
        inspect_dataset(folder)


def test_generated_inputs_follow_the_signature_and_the_seed(tmp_path):
    model = signature(
        value("image", ["batch", 3, "h", "w"]), *tokens("input_ids", "attention_mask")
    )

    def drawn(seed):
        dataset = open_dataset(None, model, Spec(seed=seed))
        assert dataset.generated
        return next(dataset.batches([3, 4], 2)).feed

    assert drawn(0)["image"].shape == (2, 3, 224, 224)
    assert drawn(0)["attention_mask"].all()
    np.testing.assert_array_equal(drawn(0)["input_ids"], drawn(0)["input_ids"])
    assert (drawn(0)["image"] != drawn(1)["image"]).any()
    with pytest.raises(DataError, match="declares no tensor shape"):
        check_job(signature(value("x", None)), None, Spec())


def test_limits_count_arrays_inside_feeds_and_a_zip_inside_a_zip(tmp_path):
    (tmp_path / "outer").mkdir()
    (tmp_path / "feeds").mkdir()
    for number in range(3):
        np.savez_compressed(tmp_path / f"feeds/{number}.npz", x=np.zeros(10_000, np.uint8))
    zipped(tmp_path / "feeds", tmp_path / "outer/inner.zip")
    upload = zipped(tmp_path / "outer", tmp_path / "upload")
    assert inspect_dataset(upload).samples == 3
    for limits in (Limits(unpacked_bytes=25_000), Limits(members=2)):
        with pytest.raises(LimitError, match="over the limit"):
            inspect_dataset(upload, limits=limits)


def test_a_fingerprint_follows_names_and_contents_but_not_clutter(tmp_path):
    first = fingerprint(write(tmp_path / "a", {"x.txt": "1"}))
    assert first == fingerprint(write(tmp_path / "b", {"x.txt": "1", ".DS_Store": "2"}))
    assert first != fingerprint(write(tmp_path / "c", {"x.txt": "2"}))
    assert first != fingerprint(write(tmp_path / "d", {"y.txt": "1"}))


@pytest.mark.parametrize(("spare", "warnings"), [("y_test", 1), ("targets", 1), ("weights", 0)])
def test_an_unused_array_that_may_be_the_labels_is_a_warning(tmp_path, spare, warnings):
    np.savez(path := tmp_path / "a.npz", x=np.ones((3, 2), np.float32), **{spare: [0, 1, 0]})
    assert len(admit(path, signature(value("x", ["batch", 2]))).warnings) == warnings
