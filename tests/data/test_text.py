import unicodedata

import pytest

from narrowcast.data.files import list_files
from narrowcast.data.tables.sources import read_table
from narrowcast.errors import DataError
from narrowcast.files.limits import DEFAULT_LIMITS
from tests.data.helpers import (
    BAD,
    CAFE,
    CLS,
    COMMA,
    FILM,
    GOOD,
    PAD,
    SEP,
    UNK,
    VERY,
    admit,
    as_lists,
    member,
    model_set,
    signature,
    tokenizer_json,
    tokens,
    value,
    whole_batch,
    write,
    zipped,
)

BERT = signature(*tokens("input_ids", "attention_mask"))
IDS = [[CLS, GOOD, COMMA, CAFE, SEP], [CLS, BAD, SEP, PAD, PAD], [CLS, VERY, GOOD, SEP, PAD]]
MASK = [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 1, 1, 1, 0]]
CSV = 'text,label\n"good, café",1\nbad,0\nvery good,1\n'
TSV = "good, café\t1\nbad\t0\nvery good\t1\n"
R_TABLE = '"text"|"label"\n"1"|"good, café"|1\n"2"|"bad"|0\n"3"|"very good"|1\n'

LABELLED = {
    "csv": ("a.csv", CSV),
    "semicolons with a title": ("a.csv", "Reviews\n\nText;LABEL\n" + TSV.replace("\t", ";")),
    "tsv without a header": ("a.tsv", TSV),
    "title and totals without a header": ("a.tsv", f"Reviews\t\n\t\n{TSV}Total\t2\n"),
    "tsv named txt": ("a.txt", TSV),
    "label first": ("a.tsv", "1\tgood, café\n0\tbad\n1\tvery good\n"),
    "more columns": (
        "a.csv",
        'id,author,sentence,label\n1,Al,"good, café",1\n2,Bo,bad,0\n3,Cy,very good,1\n',
    ),
    "a line break in a text": ("a.csv", CSV.replace("very good", '"very\ngood"')),
    "decomposed accents": ("a.csv", unicodedata.normalize("NFD", CSV)),
    "windows-1252": ("a.csv", CSV.encode("cp1252")),
    **{f"R with {each!r}": ("a.txt", R_TABLE.replace("|", each)) for each in " ,;\t|:"},
    "R without row names": ("a.txt", '"text" "label"\n"good, café" 1\n"bad" 0\n"very good" 1\n'),
    "R without any names": ("a.txt", '"good, café" 1\n"bad" 0\n"very good" 1\n'),
    "R without quotes": ("a.txt", "text;label\n1;good, café;1\n2;bad;0\n3;very good;1\n"),
    "csv named txt": ("a.txt", CSV),
    "class names": ("a.csv", CSV.replace(",1", ",positive").replace(",0", ",negative")),
    "class names without a header": ("a.tsv", TSV.replace("1", "pos").replace("0", "neg")),
    "a row without text": ("a.csv", CSV.replace("bad", ",1\nbad")),
    "json lines": (
        "a.jsonl",
        '{"text": "good, caf\\u00e9", "label": 1}\n{"label": 0, "text": "bad"}\n'
        '{"text": "very good", "label": 1, "tags": ["x"]}\n',
    ),
}


def with_tokenizer(tmp_path, files, **settings):
    return write(tmp_path / "data", {**files, "tokenizer.json": tokenizer_json(**settings)})


@pytest.mark.parametrize(("name", "content"), LABELLED.values(), ids=LABELLED)
def test_labelled_text_in_any_table(tmp_path, read, name, content):
    batch = whole_batch(read(with_tokenizer(tmp_path, {name: content}), BERT))
    assert as_lists(batch) == ({"input_ids": IDS, "attention_mask": MASK}, [1, 0, 1])
    assert batch.real_tokens.tolist() == [[bool(flag) for flag in row] for row in MASK]


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "good, café\n\nbad\r\nvery good"},
        {"a.csv": 'text\n"good, café"\nbad\nvery good\n'},
        {"a.txt": '"x"\n"1" "good, café"\n"2" "bad"\n"3" "very good"\n'},
        {"a.json": ["good, café", "bad", "very good"]},
        {"1.txt": "good,\ncafé", "2.txt": "bad", "10.txt": "very good", "vocab.txt": "a"},
    ],
)
def test_unlabelled_text_in_a_zip(tmp_path, read, files):
    dataset = read(zipped(with_tokenizer(tmp_path, files), tmp_path / "upload"), BERT)
    assert as_lists(whole_batch(dataset)) == ({"input_ids": IDS, "attention_mask": MASK}, None)
    assert [dataset.length(index) for index in range(3)] == [5, 3, 4]


def test_commas_in_every_line_of_prose_do_not_split_it(tmp_path, read):
    dataset = read(with_tokenizer(tmp_path, {"a.txt": "good, film\nbad, film\n"}), BERT)
    assert whole_batch(dataset).feed["input_ids"][0].tolist() == [CLS, GOOD, COMMA, FILM, SEP]


@pytest.mark.parametrize("separator", " ,\t")
def test_a_quote_that_r_escaped_far_down_is_part_of_its_text(tmp_path, separator):
    rows = "".join(f'"{at}"|"film {at}"|0\n' for at in range(1, 300))
    content = f'"text"|"label"\n{rows}"300"|"a \\"good\\", bad film"|1\n'
    path = write(tmp_path, {"upload": content.replace("|", separator)}) / "upload"
    table = read_table(list_files(path, "upload", tmp_path, DEFAULT_LIMITS))
    assert (table.cells("text")[-1], table.cells("label")[-1]) == ('a "good", bad film', "1")


@pytest.mark.parametrize("separator", ",;\t|")
def test_punctuation_in_texts_does_not_sway_the_dialect(tmp_path, separator):
    texts = ["'tis good; 'twas bad", '"A" film, a | b', "in C:\\films\\", 'a \\"b\\" c', "a\0b"]
    rows = ['"' + text.replace('"', '""') + f'"{separator}1\n' for text in texts]
    path = write(tmp_path, {"upload": "".join([f"text{separator}label\n", *rows])}) / "upload"
    assert read_table(list_files(path, "upload", tmp_path, DEFAULT_LIMITS)).cells("text") == texts


def test_a_stray_quote_in_a_tsv_swallows_no_rows(tmp_path, read):
    content = '"good\t1\nbad\t0\nfilm"\t1\nbad\t0\ngood\t1\n'
    batch = whole_batch(read(with_tokenizer(tmp_path, {"a.tsv": content}), BERT))
    assert batch.labels.tolist() == [1, 0, 1, 0, 1]
    assert batch.feed["input_ids"][0].tolist() == [CLS, UNK, GOOD, SEP]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CSV.replace("bad", ",1\nbad"), "Rows of a.csv without text were left out: line 3."),
        (CSV.replace("bad", '"bad, a\nfilm"'), "several lines of a.csv into one row: line 3."),
        ("Hello\ngood very good film\nbad bad bad film\na very bad film\n", "is line 1."),
    ],
)
def test_lines_that_are_not_one_sample_each_are_named(tmp_path, read, content, note):
    dataset = read(with_tokenizer(tmp_path, {"a.csv": content}), BERT)
    assert len(dataset) == 3 and any(each.endswith(note) for each in dataset.notes)


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"a.csv": CSV.replace("bad", ",1\nbad")}, "The first is in a.csv, line 3"),
        ({"neg.txt": "bad\nvery bad", "pos.txt": "good\nvery good"}, "Each .txt file is one"),
        (
            {"a.csv": CSV, "more.md": "good", "README.md": "About"},
            "of the data's files (“more.md”).",
        ),
    ],
)
def test_texts_that_are_left_out_or_joined_are_a_warning(tmp_path, files, warning):
    (given,) = admit(with_tokenizer(tmp_path, files), BERT).warnings
    assert warning in given


def test_stray_quotes_between_named_classes_are_refused(tmp_path):
    content = 'text,label\n"good,pos\nbad,neg\nfilm",pos\na,neg\nvery,pos\nvery bad,neg\n'
    with pytest.raises(DataError, match="line 2: a quote opens"):
        admit(with_tokenizer(tmp_path, {"a.csv": content}), BERT)


def test_folders_label_documents(tmp_path, read):
    files = {
        "pos/1.txt": "good",
        "neg/1.txt": "bad",
        "about.txt": "no sample",
        "config.json": {"id2label": {"0": "POS", "1": "NEG"}},
    }
    assert whole_batch(read(with_tokenizer(tmp_path, files), BERT)).labels.tolist() == [1, 0]


@pytest.mark.parametrize("header", ["premise,hypothesis,label\n", ""])
def test_pairs_get_their_type_ids(tmp_path, read, header):
    folder = with_tokenizer(tmp_path, {"a.csv": f"{header}good,bad film,2.5\nbad,very good,1\n"})
    model = signature(*tokens("input_ids", "token_type_ids", "attention_mask"))
    feed, labels = as_lists(whole_batch(read(folder, model)))
    assert feed["input_ids"][0] == [CLS, GOOD, SEP, BAD, FILM, SEP]
    assert feed["token_type_ids"][0] == [0, 0, 0, 1, 1, 1]
    assert labels == [2.5, 1]


def test_several_columns_of_text_need_naming(tmp_path, read):
    folder = with_tokenizer(tmp_path, {"a.csv": "title,body,label\nbad,good,1\nfilm,bad,0\n"})
    with pytest.raises(DataError, match=r'"title", "body" all hold text.*--columns'):
        admit(folder, BERT)
    assert whole_batch(read(folder, BERT, columns="body")).feed["input_ids"][0, 1] == GOOD


def test_the_tokenizers_own_padding_is_dropped_and_its_limit_kept(tmp_path, read):
    padding = {"strategy": {"Fixed": 9}, "pad_id": 1, "pad_type_id": 0, "pad_token": "[UNK]"}
    folder = with_tokenizer(tmp_path, {"a.tsv": TSV}, padding=padding, truncation={"max_length": 4})
    dataset = read(folder, BERT)
    ids = whole_batch(dataset).feed["input_ids"]
    assert ids[:2].tolist() == [[CLS, GOOD, COMMA, SEP], [CLS, BAD, SEP, UNK]]
    assert "Texts were cut at 4 tokens, which 2 of 3 reach." in dataset.notes
    assert read(folder, BERT, max_length=5).length(0) == 5


def test_a_fixed_shape_is_filled(tmp_path, read):
    model = signature(*tokens("input_ids", "attention_mask", batch=2, length=4))
    first, last = read(with_tokenizer(tmp_path, {"a.tsv": TSV}), model).batches([0, 1, 2], 1)
    assert first.feed["input_ids"].tolist() == [[CLS, GOOD, COMMA, SEP], [CLS, BAD, SEP, PAD]]
    assert (last.samples, last.filler_rows, last.labels.tolist()) == ((2,), 1, [1])


def test_a_model_without_a_mask_never_sees_padding(tmp_path, read):
    folder = with_tokenizer(tmp_path, {"a.txt": "good\nbad film\nbad\n"})
    batches = list(read(folder, signature(*tokens("input_ids"))).batches([0, 1, 2], 8))
    assert [batch.samples for batch in batches] == [(0, 2), (1,)]
    assert all(batch.real_tokens.all() for batch in batches)


def test_a_language_models_cache_and_positions_are_filled_in(tmp_path, read):
    cache = value("past_key_values.0.key", ["batch", 4, "past", 8])
    model = signature(*tokens("input_ids", "attention_mask", "position_ids"), cache)
    feed = whole_batch(read(with_tokenizer(tmp_path, {"a.tsv": TSV}), model)).feed
    assert feed[cache.name].shape == (3, 4, 0, 8)
    assert feed["position_ids"][0].tolist() == [0, 1, 2, 3, 4]


def test_each_text_goes_to_the_shortest_model_that_holds_it(tmp_path, read):
    models = [member(*tokens("input_ids", length=n), name=f"{n}.onnx") for n in (8, 4)]
    dataset = read(with_tokenizer(tmp_path, {"a.tsv": TSV}), model_set(*models))
    shapes = {b.member: b.feed["input_ids"].shape for b in dataset.batches([0, 1, 2], 8)}
    assert shapes == {"8.onnx": (1, 8), "4.onnx": (2, 4)}


@pytest.mark.parametrize(
    ("files", "model", "message"),
    [
        ({"a.csv": CSV}, BERT, "has no tokenizer.json: .*--tokenizer"),
        ({"a.csv": CSV, "tokenizer.json": {"do_lower_case": True}}, BERT, "is not a tokenizer"),
        ({"a.csv": "label\n1\n0\n", "tokenizer.json": tokenizer_json()}, BERT, "a column of text"),
        ({"a.tsv": TSV.replace("1", "N/A", 1), "tokenizer.json": tokenizer_json()}, BERT, "line 1"),
        ({"a.tsv": TSV.replace("1", "", 1), "tokenizer.json": tokenizer_json()}, BERT, "line 1"),
        ({"a.csv": CSV, "tokenizer.json": "{"}, BERT, "is not valid JSON"),
        (
            {"a.csv": CSV, "tokenizer.json": tokenizer_json()},
            signature(*tokens("input_ids"), value("pixel_values", [1, 3, 8, 8])),
            '"pixel_values" .* does not follow from the text',
        ),
    ],
)
def test_text_that_cannot_feed_the_model_is_refused(tmp_path, files, model, message):
    with pytest.raises(DataError, match=message):
        admit(write(tmp_path, files), model)
