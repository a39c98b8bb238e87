import json

import numpy as np
import pytest
from PIL import Image

from narrowcast.data.buckets import make_buckets
from narrowcast.data.distinct import distinct_samples
from narrowcast.data.open import open_dataset, read_source
from narrowcast.data.split import Holdout, split_samples
from narrowcast.errors import DataError
from narrowcast.inputs.admission import check_job
from narrowcast.spec import Spec
from tests.data.helpers import (
    BAD,
    CLS,
    FILM,
    GOOD,
    SEP,
    admit,
    as_lists,
    encoded,
    signature,
    tokenizer_json,
    tokens,
    value,
    whole_batch,
    write,
)

SCORE = [value("logits", ["batch", 1])]
NUMBERS = signature(value("x", ["batch", 2]), outputs=SCORE)
TEXTS = signature(*tokens("input_ids", "attention_mask"), outputs=SCORE)
X, KEYS = np.float32([[1, 2], [3, 4], [5, 6], [7, 8]]), ["b", "a", "b", "c"]


@pytest.fixture
def grouped(tmp_path_factory):
    def opened(path, model, **options):
        notes = admit(path, model, metric="cosine", **options).notes
        source = read_source(path, tmp_path_factory.mktemp("work"))
        dataset = open_dataset(source, model, Spec(**options))
        assert any("are a group" in note for note in notes) == (dataset.grouping is not None)
        return dataset

    return opened


def as_table(folder, name):
    rows = [f"{ord(key)},{a:g},{b:g}" for key, (a, b) in zip(KEYS, X, strict=True)]
    write(folder, {"data.csv": "\n".join([f"{name},a,b", *rows])})


def as_arrays(folder, name):
    np.savez(folder / "data.npz", x=X, **{name: KEYS})


def as_feeds(folder, name):
    for row, key in enumerate(KEYS):
        np.savez(folder / f"{row}.npz", x=X[row : row + 1], **{name: [key, key]})


def as_records(folder, name):
    records = [{"x": x.tolist(), name: key} for key, x in zip(KEYS, X, strict=True)]
    write(folder, {"data.jsonl": "\n".join(map(json.dumps, records))})


@pytest.mark.parametrize("save", [as_table, as_arrays, as_feeds, as_records])
@pytest.mark.parametrize(("name", "given"), [("Query_ID", None), ("qid", None), ("shop", "SHOP")])
def test_a_group_column_is_read_and_feeds_nothing(tmp_path, grouped, save, name, given):
    save(tmp_path, name)
    dataset = grouped(tmp_path, NUMBERS, group_column=given)
    assert (dataset.grouping.column, dataset.grouping.ids.tolist()) == (name, [0, 1, 0, 2])
    assert [batch.feed["x"].tolist() for batch in dataset.batches([1], 1)] == [[[3, 4]]]
    assert not any("left out" in note for note in dataset.notes)


def as_images(folder, rows):
    for row in rows:
        Image.new("RGB", (4, 4), (row, 0, 0)).save(folder / f"{row}.png")
    return "png", value("image", ["batch", 3, 4, 4])


def as_clips(folder, rows):
    settings = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}
    clips = {f"{row}.wav": encoded(np.full(100, row / 10)) for row in rows}
    write(folder, clips | {"preprocessor_config.json": json.dumps(settings)})
    return "wav", value("input_values", ["batch", "samples"])


@pytest.mark.parametrize("save", [as_images, as_clips])
@pytest.mark.parametrize("label", ["", ",label"])
def test_files_are_grouped_by_a_column_of_their_table(tmp_path, grouped, save, label):
    suffix, source = save(tmp_path, range(len(KEYS)))
    rows = [f"{row}.{suffix},{key}{f',{row % 2}' * bool(label)}" for row, key in enumerate(KEYS)]
    write(tmp_path, {"metadata.csv": "\n".join([f"file_name,patient{label}", *rows[::-1]])})
    dataset = grouped(tmp_path, signature(source, outputs=SCORE), group_column="patient")
    assert dataset.grouping.ids.tolist() == [0, 1, 0, 2]
    assert dataset.has_labels == bool(label)


def test_none_turns_a_usual_name_off(tmp_path, grouped):
    as_arrays(tmp_path, "query_id")
    assert grouped(tmp_path, NUMBERS, group_column="none").grouping is None


@pytest.mark.parametrize(
    ("header", "width", "features", "labels", "is_grouped"),
    [
        ("qid,a,label", 2, [7, 1], [2, 4, 6], False),
        ("query_id,a,y", 2, [7, 1], [2, 4, 6], False),
        ("a,b,relevance", 3, [7, 1, 2], None, False),
        ("qid,a,relevance", 3, [7, 1, 2], None, False),
        ("a,relevance,y", 2, [7, 1], [2, 4, 6], False),
        ("qid,a,relevance", 1, [1], [2, 4, 6], True),
        ("qid,a,relevance", "width", [1], [2, 4, 6], True),
    ],
)
def test_a_rankings_columns_are_features_if_the_width_needs_them(
    tmp_path, grouped, header, width, features, labels, is_grouped
):
    write(tmp_path, {"data.csv": f"{header}\n7,1,2\n7,3,4\n8,5,6\n"})
    dataset = grouped(tmp_path, signature(value("x", ["batch", width]), outputs=SCORE))
    feed, found = as_lists(whole_batch(dataset))
    assert (feed["x"][0], found, dataset.grouping is not None) == (features, labels, is_grouped)


def test_columns_keep_their_numbers(tmp_path, grouped):
    as_table(tmp_path, "shop")
    dataset = grouped(tmp_path, NUMBERS, group_column=1, preprocessing={"columns": "3,2"})
    assert whole_batch(dataset).feed["x"].tolist() == X[:, ::-1].tolist()


@pytest.mark.parametrize(
    ("header", "prefix", "options"),
    [
        ("query,passage,label", "", {}),
        ("query,doc,relevance", "", {"group_column": "query"}),
        ("query_id,query,text,label", "q-{0},", {}),
        ("a,b,label", "", {"group_column": "a", "preprocessing": {"columns": "a,b"}}),
    ],
)
def test_a_query_is_both_a_text_and_a_group(tmp_path, grouped, header, prefix, options):
    rows = [("good", "film", 1), ("bad", "", 0), ("bad", "film", 2), ("good", "bad", 0)]
    lines = [(prefix + "{0},{1},{2}").format(*row) for row in rows]
    write(tmp_path, {"data.csv": "\n".join([header, *lines]), "tokenizer.json": tokenizer_json()})
    dataset = grouped(tmp_path, TEXTS, **options)
    batch = whole_batch(dataset)
    assert (dataset.grouping.ids.tolist(), batch.labels.tolist()) == ([0, 1, 0], [1, 2, 0])
    assert batch.feed["input_ids"][:2].tolist() == [[CLS, q, SEP, FILM, SEP] for q in (GOOD, BAD)]


@pytest.mark.parametrize(
    ("keys", "given", "message"),
    [
        (KEYS, "quid", 'no column "quid" .did you mean "qid"'),
        (KEYS[:3], None, '"qid" has 3'),
        (["a", "", "b", "b"], None, 'row 1 has no value for "qid"'),
        ([1, 2, np.nan, 2], None, 'row 2 has no value for "qid"'),
        (X, None, "row 0 has 2 different values"),
        ([5, 5, 5, 5], None, 'all samples have the same "qid"'),
    ],
)
def test_faulty_groups_are_refused(tmp_path, grouped, keys, given, message):
    np.savez(tmp_path / "data.npz", x=X, qid=keys)
    with pytest.raises(DataError, match=message):
        grouped(tmp_path, NUMBERS, group_column=given)


def test_data_that_has_no_groups_does_not_ignore_the_option():
    with pytest.raises(DataError, match='cannot be grouped by "speaker"'):
        check_job(NUMBERS, None, Spec(group_column="speaker"))


@pytest.fixture
def queries(tmp_path, grouped):
    """Forty queries of five texts each. The first twenty also have a long one."""
    lines = [
        f"{query},{'good ' * (20 if row == 0 and query < 20 else 1)}"
        for row in range(5)
        for query in range(40)
    ]
    table = "\n".join(["qid,text", *lines])
    return grouped(write(tmp_path, {"a.csv": table, "tokenizer.json": tokenizer_json()}), TEXTS)


def test_a_group_stays_in_one_bucket_and_on_one_side(queries):
    ids, buckets = (
        queries.grouping.ids,
        make_buckets(queries, range(len(queries)), "auto", fewest=20),
    )
    assert [set(ids[list(each.samples)]) for each in buckets] == [{*range(20, 40)}, {*range(20)}]
    assert len(make_buckets(queries, range(len(queries)), "auto", fewest=21)) == 1
    for group in split_samples(queries, buckets, Spec(), Holdout(0.25)).subsets:
        steering, held_out = (set(ids[list(side)]) for side in (group.steering, group.held_out))
        assert (len(steering), len(held_out), steering & held_out) == (15, 5, set())


def test_a_query_keeps_a_candidate_that_another_has_too(tmp_path, grouped):
    np.savez(tmp_path / "data.npz", x=X[[0, 1, 0, 2, 1, 0]], qid=[0, 0, 1, 1, 2, 2])
    dataset = grouped(tmp_path, NUMBERS)
    assert distinct_samples(dataset, by_group=True) == [0, 1, 2, 3]
    assert distinct_samples(dataset, by_group=False) == [0, 1, 3]


def test_everything_can_be_held_out(queries):
    buckets = make_buckets(queries, range(len(queries)), "none", fewest=1)
    split = split_samples(queries, buckets, Spec(batch_size=3), Holdout(1))
    (group,) = split.subsets
    assert (group.steering, sorted(group.held_out)) == ((), list(range(200)))
    assert len(split.typical_batch(group).samples) == 3
