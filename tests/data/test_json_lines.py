import json

import pytest

from narrowcast.errors import DataError
from tests.data.helpers import admit, as_lists, signature, tokens, value, whole_batch, write

MODEL = signature(value("x", ["batch", 2, 2]))
RECORDS = [{"x": [[1, 2], [3, 4]], "label": 1}, {"x": [[0.5, 6], [7, 8]], "label": 0}]
CLEAN = "".join(f"{json.dumps(record)}\n" for record in RECORDS)
EXPECTED = {"x": [record["x"] for record in RECORDS]}, [1, 0]

SAME = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "numbers in quotes": CLEAN.replace("[1, 2]", '["1", "2"]').replace("0.5", '"0.5"'),
    "blank lines and a comment": "// samples\n\n" + CLEAN.replace("\n", "\n  \n"),
    "code fence": f"```json\n{CLEAN}```",
    "commas between lines": CLEAN.replace("\n", ",\n"),
    "one array": json.dumps(RECORDS),
    "one indented array": json.dumps(RECORDS, indent=2),
    "indented records": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "key case": CLEAN.replace('"x"', '"X"').replace("label", "Label"),
    "labels as floats": CLEAN.replace('"label": 1', '"label": 1.0'),
    "labels as text": CLEAN.replace('"label": 1', '"label": "1"').replace('l": 0', 'l": "0"'),
    "a key in one record": CLEAN.replace("{", '{"source": "web", ', 1),
    "under an object": "\n".join(
        json.dumps({"inputs": {"x": record["x"]}, "label": record["label"]}) for record in RECORDS
    ),
}

REFUSED = {
    "truncated": (CLEAN[:-9], "line 2 .* is not valid JSON"),
    "python's quotes": (CLEAN.replace('"', "'"), "line 1 .* is not valid JSON"),
    "null": (CLEAN.replace("0.5", "null"), 'line 2: "x" holds something other than finite'),
    "null first": (CLEAN.replace("[[1,", "[[null,"), 'line 1: "x" holds something other'),
    "a word among numbers": ('{"x": ["1", "two"]}\n' * 2, 'line 1: "x" holds something other'),
    "nan": (CLEAN.replace("0.5", "NaN"), 'line 2: "x" holds something other than finite'),
    "a column for each key": ('{"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}', 'orient="records"'),
    "a fault deep in an array": (json.dumps(RECORDS, indent=0).replace("7", "seven"), "line 22"),
    "ragged": (CLEAN.replace("0.5, ", ""), 'line 2: the lists of "x" differ'),
    "missing label": (CLEAN.replace(', "label": 0', ""), 'line 2: "label" is missing'),
    "other shape": (CLEAN.replace("[[0.5, 6], [7, 8]]", "[1, 2, 3]"), "line 2 does not fit"),
}


def upload(tmp_path, content):
    return write(tmp_path, {"upload": content}) / "upload"


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_an_ordinary_variant_reads_as_the_clean_file(tmp_path, read, content):
    assert as_lists(whole_batch(read(upload(tmp_path, content), MODEL))) == EXPECTED


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_faulty_record_is_named(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        admit(upload(tmp_path, content), MODEL)


def test_records_of_different_lengths_run_one_at_a_time(tmp_path, read):
    path = upload(tmp_path, '{"input_ids": [1, 2, 3]}\n{"input_ids": [4]}\n')
    dataset = read(path, signature(*tokens("input_ids")))
    feeds = [as_lists(batch)[0] for batch in dataset.batches([0, 1], 8)]
    assert feeds == [{"input_ids": [[1, 2, 3]]}, {"input_ids": [[4]]}]
    assert [dataset.length(0), dataset.length(1)] == [3, 1]


@pytest.mark.parametrize(
    "content", ["[1, 2]\n[3, 4]\n", "[[1, 2], [3, 4]]", '{"a": 1, "b": 2}\n{"b": 4, "a": 3}']
)
def test_bare_lists_and_flat_records_feed_one_input(tmp_path, read, content):
    dataset = read(upload(tmp_path, content), signature(value("x", ["batch", 2])))
    assert as_lists(whole_batch(dataset))[0] == {"x": [[1, 2], [3, 4]]}
