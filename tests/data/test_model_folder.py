"""Data that brings no tokenizer or settings is read with those of the model's folder."""

import numpy as np
import pytest
from PIL import Image

from narrowcast.data.open import open_dataset, read_source
from narrowcast.errors import DataError
from narrowcast.spec import Spec
from tests.data.helpers import (
    BAD,
    CLS,
    COMMA,
    FILM,
    GOOD,
    SEP,
    WORDS,
    admit,
    as_lists,
    in_folder,
    signature,
    tokenizer_json,
    tokens,
    value,
    whole_batch,
    write,
    writer,
)

INPUTS = tokens("input_ids", "attention_mask")


def with_tokenizer(model, folder, **config):
    files = {"tokenizer.json": tokenizer_json(), "config.json": config}
    return in_folder(model, folder / "model", files)


@pytest.mark.parametrize(
    ("content", "ids", "labels"),
    [
        ("good, film\nbad, film\n", [GOOD, COMMA, FILM], None),
        ("good, film\nbad, bad, bad\nfilm\n", [GOOD, COMMA, FILM], None),
        ("good film,1\nbad film,0\n", [GOOD, FILM], [1, 0]),
        ("text, label\ngood film, up\nbad film, down\n", [GOOD, FILM], [0, 1]),
    ],
)
def test_an_upload_without_a_name_is_prose_or_a_table(tmp_path, read, content, ids, labels):
    model = with_tokenizer(signature(*INPUTS), tmp_path, id2label={"0": "up", "1": "down"})
    dataset = read(write(tmp_path, {"upload": content}) / "upload", model)
    assert as_lists(next(dataset.batches([0], 1)))[0]["input_ids"] == [[CLS, *ids, SEP]]
    assert as_lists(whole_batch(dataset))[1] == labels


def test_text_is_cut_at_the_position_table(tmp_path, read):
    model = with_tokenizer(signature(*INPUTS), tmp_path, max_position_embeddings=4)
    dataset = read(write(tmp_path / "data", {"a.txt": "bad\nbad bad bad bad"}), model)
    assert [dataset.length(0), dataset.length(1)] == [3, 4]
    assert "cut at 4 tokens" in dataset.notes[-1]


def test_the_tokenizer_of_another_model_is_refused(tmp_path, read):
    folder = write(tmp_path / "data", {"a.txt": "good\nbad film"})
    with pytest.raises(DataError, match=r"gives the id 6 \(line 2.* vocabulary has 6"):
        read(folder, with_tokenizer(signature(*INPUTS), tmp_path, vocab_size=FILM))
    pruned = with_tokenizer(signature(*INPUTS), tmp_path, vocab_size=FILM + 1)
    assert len(read(folder, pruned)) == 2 and "has 11 tokens" in admit(folder, pruned).warnings[0]
    model, other = with_tokenizer(signature(*INPUTS), tmp_path), tokenizer_json()
    assert len(read(write(folder, {"tokenizer.json": other}), model)) == 2
    other["model"]["vocab"] |= {WORDS[GOOD]: BAD, WORDS[BAD]: GOOD}
    with pytest.raises(DataError, match="tokenizer of another model: only about 82%"):
        read(write(folder, {"tokenizer.json": other}), model)


def test_a_damaged_tokenizer_stops_only_a_job_that_uses_it(tmp_path):
    pointer = {"tokenizer.json": "version https://git-lfs.github.com/spec/v1"}
    model, spec = in_folder(signature(*INPUTS), tmp_path / "model", pointer), Spec()
    np.savez(path := tmp_path / "ids.npz", input_ids=[[1], [2]], attention_mask=[[1], [1]])
    assert "tokenizer.json is damaged" in admit(path, model).warnings[0]
    assert len(open_dataset(read_source(path, tmp_path), model, spec)) == 2
    texts = read_source(write(tmp_path / "data", {"a.txt": "good\nbad"}), tmp_path)
    with pytest.raises(DataError, match="Git LFS pointer"):
        open_dataset(texts, model, spec)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,target,source\n1,007,good film\n2,1.50,bad film", {}),
        ("summary,title,text\n007,x,good film\n1.50,y,bad film", {}),
        ("de,en\n007,good film\n1.50,bad film", {"columns": "en", "label_column": "de"}),
    ],
)
def test_references_stay_text(tmp_path, read, content, options):
    model = with_tokenizer(writer(*INPUTS), tmp_path)
    dataset = read(write(tmp_path / "data", {"a.csv": content}), model, **options)
    feed, labels = as_lists(whole_batch(dataset))
    assert feed["input_ids"][0] == [CLS, GOOD, FILM, SEP] and labels == ["007", "1.50"]


def test_of_two_unknown_columns_the_second_is_the_reference(tmp_path, read):
    folder = write(tmp_path / "data", {"a.tsv": "en\tde\ngood film\tguter Film\nbad\tschlecht"})
    dataset = read(folder, with_tokenizer(writer(*INPUTS), tmp_path))
    assert whole_batch(dataset).labels.tolist() == ["guter Film", "schlecht"]


def test_images_follow_the_folders_preprocessor(tmp_path, read):
    settings = {"size": {"height": 2, "width": 3}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    model = signature(value("pixels", ["batch", 3, "height", "width"]))
    model = in_folder(model, tmp_path, {"preprocessor_config.json": settings})
    white = Image.new("RGB", (8, 8), "white")
    dataset = read(write(tmp_path / "data", {"a.png": white, "b.png": white}), model)
    np.testing.assert_allclose(whole_batch(dataset).feed["pixels"], np.full((2, 3, 2, 3), 2), 1e-5)
