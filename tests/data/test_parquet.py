import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from narrowcast.data.inspect import inspect_dataset
from narrowcast.data.tables import parquet
from narrowcast.errors import DataError, LimitError
from narrowcast.files.limits import Limits
from tests.data.helpers import (
    BAD,
    GOOD,
    admit,
    as_lists,
    signature,
    tokenizer_json,
    tokens,
    value,
    whole_batch,
    write,
    writer,
)

BERT = signature(*tokens("input_ids", "attention_mask"))
NUMBERS = signature(value("x", ["batch", 2]))
CLASSES = {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}}


def save(path, features=CLASSES, **columns):
    """Write the columns with the description that the Hub's library adds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    about = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pq.write_table(pa.table(columns, metadata=about), path)
    return path


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, {"tokenizer.json": tokenizer_json(), "README.md": "About"})


@pytest.mark.parametrize(
    "columns",
    [
        {"a": pa.array([0.5, 2], pa.float32()), "b": [3, 4], "__index_level_0__": [7, 9]},
        {"x": [[0.5, 3], [2, 4]]},
    ],
)
def test_numbers_in_an_upload_without_a_name(tmp_path, read, columns):
    path = save(tmp_path / "upload", None, **columns, label=[1, 0])
    assert as_lists(whole_batch(read(path, NUMBERS))) == ({"x": [[0.5, 3], [2, 4]]}, [1, 0])


@pytest.mark.parametrize("columns", [{"a": [0.5, 2], "b": [3, 4]}, {"x": [[0.5, 3], [2, 4]]}])
def test_unused_columns_of_any_type_do_no_harm(tmp_path, read, columns):
    kinds = pa.timestamp("ns"), pa.timestamp("ns", "Europe/Oslo"), pa.duration("ns")
    unused = {str(kind): pa.array([1_000_000_001, 7], kind) for kind in kinds}
    unused["visits"] = pa.array([[1], [2, 3]], pa.list_(kinds[0]))
    unused["about"] = pa.array([{"at": 1}, {"at": 2}], pa.struct({"at": pa.time64("ns")}))
    unused |= {"site": pa.array(["n", "s"]).dictionary_encode(), "nothing": [None, None]}
    unused |= {
        "uuid": pa.array([b"a" * 16, b"\xff" * 16], pa.uuid()),
        "day": pa.array([1, 2], "date32"),
    }
    path = save(tmp_path / "upload", None, **columns, **unused, label=[True, False])
    assert as_lists(whole_batch(read(path, NUMBERS))) == ({"x": [[0.5, 3], [2, 4]]}, [1, 0])


def test_shards_are_one_table_without_its_unlabelled_rows(folder, read):
    save(folder / "data/test-00000-of-00002.parquet", text=["good", "film"], label=[1, -1])
    save(folder / "data/test-00001-of-00002.parquet", text=["bad"], label=[0])
    dataset = read(folder, BERT)
    batch = whole_batch(dataset)
    assert (batch.feed["input_ids"][:, 1].tolist(), batch.labels.tolist()) == ([GOOD, BAD], [1, 0])
    (warning,) = admit(folder, BERT).warnings
    assert warning.endswith(": row 2 of data/test-00000-of-00002.parquet.")


@pytest.mark.parametrize(
    "column",
    [list(range(51)), [[0] * 700] * 2, ["a" * 400] * 30],
    ids=["rows", "values in lists", "a text that is stored once"],
)
def test_shards_share_the_limits_on_rows_and_unpacked_bytes(tmp_path, monkeypatch, column):
    monkeypatch.setattr(parquet, "DEFAULT_LIMITS", Limits(parquet_rows=100, parquet_bytes=20_000))
    assert inspect_dataset(save(tmp_path / "a-0.parquet", None, x=column)).samples == len(column)
    save(tmp_path / "a-1.parquet", None, x=column)
    with pytest.raises(LimitError, match=r"a-1.parquet is over .* 100 rows and 20,000 bytes"):
        inspect_dataset(tmp_path)


@pytest.mark.parametrize(("classes", "labels"), [("POS,NEG", [0, 1]), ("no,yes", [1, 0])])
def test_stored_classes_follow_the_models_order_if_it_knows_them(folder, read, classes, labels):
    save(folder / "a.parquet", text=["good", "bad"], label=[1, 0])
    assert whole_batch(read(folder, BERT, classes=classes)).labels.tolist() == labels


def test_a_hidden_test_split_has_no_labels(folder, read):
    save(folder / "a.parquet", sentence=["good", "bad"], label=[-1, -1], idx=[0, 1])
    dataset = read(folder, BERT)
    assert (len(dataset), dataset.has_labels) == (2, False)


def test_a_translation_gives_the_text_and_its_reference(folder, read):
    pairs = [{"en": "good", "fr": "bon"}, {"en": "bad", "fr": "mauvais"}]
    save(folder / "a.parquet", None, translation=pairs)
    model = writer(*tokens("input_ids", "attention_mask"))
    assert whole_batch(read(folder, model)).labels.tolist() == ["bon", "mauvais"]


@pytest.mark.parametrize(
    ("names", "columns", "message"),
    [
        (["test-0", "train-0"], {"a": [1, 2], "b": [3, 4]}, "several tables"),
        (["a"], {"a": [1, None], "b": [3, 4]}, 'a.parquet, row 2: column "a" is empty'),
        (["a"], {"image": [{"bytes": b"\x89PNG", "path": "1.png"}] * 2}, "images or clips inside"),
    ],
)
def test_a_fault_names_its_cause(tmp_path, names, columns, message):
    for name in names:
        save(tmp_path / f"{name}.parquet", None, **columns)
    with pytest.raises(DataError, match=message):
        admit(tmp_path, NUMBERS)
