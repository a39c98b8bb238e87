"""The form says that the data fits only if the job will start, and speaks of its own fields."""

import json

import numpy as np
import onnxruntime
import pytest
from playwright.sync_api import expect

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.data.inspect import inspect_dataset
from narrowcast.data.summary import DatasetInfo
from narrowcast.errors import DataError
from narrowcast.graph.inspect import inspect_model
from narrowcast.graph.signature import ModelInfo
from narrowcast.graph.vocabulary import Vocabulary
from narrowcast.inputs.admission import check_job
from narrowcast.spec import Spec
from tests.dashboard.browsing import FITS
from tests.dashboard.text_model import COUNTED, REVIEWS, write_text_model
from tests.data.helpers import WORDS, admit, tokenizer_json, write, zipped

NAMED = REVIEWS.replace(",1", ",up").replace(",0", ",down")
ROBERTA = "seen = Sign(input_ids) n = CumSum(seen, one) kept = Mul(n, seen) at = Add(kept, one)"


def tokenizer_of(words):
    settings = tokenizer_json()
    settings["model"]["vocab"] = {word: index for index, word in enumerate(words)}
    return settings


def test_only_what_will_start_is_green(page, console, site, tmp_path):
    console.expect_failed_request(422)
    model_id, fit = site.store(write_text_model(tmp_path / "text.onnx")), page.locator(".fit")

    def open_form(name, table, words=WORDS):
        folder = write(tmp_path / name, {"a.csv": table, "tokenizer.json": tokenizer_of(words)})
        dataset_id = site.store(zipped(folder, tmp_path / f"{name}.zip"))
        page.goto(f"{site.url}/#/new?model_id={model_id}&dataset_id={dataset_id}")

    def expect_fault(tone, text):
        expect(fit.locator(f".notice.{tone}")).to_contain_text(text)
        expect(fit).not_to_contain_text(FITS)

    open_form("from_one", REVIEWS.replace(",0", ",2"))
    expect_fault("bad", "the labels run from 1 to 2 but the model has 2 classes")
    open_form("larger", REVIEWS, [*WORDS, "more"])
    expect_fault("warning", "has 12 tokens but the model's vocabulary has 11")
    open_form("smaller", REVIEWS, WORDS[:8])
    expect_fault("warning", "put the model's own in its folder")
    open_form("totals", f"{REVIEWS}\nTotal,3")
    expect_fault("warning", "Rows of totals were left out of a.csv")
    open_form("unread", REVIEWS.replace("label", "stars"))
    expect_fault("warning", 'No labels were read: name one of "stars" with “Label column”')

    open_form("named", NAMED)
    expect(fit).to_contain_text(f"{FITS}, and will be scored by accuracy")
    page.get_by_label("Classes").fill("a, b, c")
    expect_fault("warning", "The labels were left out")
    expect(fit).not_to_contain_text("the model has 3")
    page.get_by_label("Classes").fill("down, level, up")
    expect_fault("warning", "3 classes are named but the model has 2")
    page.get_by_label("Classes").fill("")
    page.get_by_label("Tokens per text").fill("9")
    expect_fault("warning", "the model's 8 positions will stop the job: lower “Tokens per text”")


def test_a_refused_option_is_named_by_its_field(page, console, site):
    console.expect_failed_request(422)
    page.goto(f"{site.url}/#/new?model_id={site.inputs['model_id']}")
    page.get_by_text("More options").click()
    page.get_by_label("Job's tags").fill("a!")
    expect(page.get_by_role("alert")).to_contain_text("“Job's tags”: a tag must be")
    page.get_by_label("Job's tags").fill("")
    page.get_by_label("Held-out share").fill("1")
    page.get_by_label("Buckets").fill("some")
    page.get_by_role("button", name="Add a rule").click()
    page.get_by_label("Allowed precisions").fill("int9")
    expect(page.get_by_role("alert")).to_have_text(
        "“Held-out share”: must be less than 1, but it is 1; “Allowed precisions” (number 1): "
        "must be 'fp32', 'fp16', 'bf16', 'int16', 'fp8', 'int8' or 'int4', but it is 'int9'; "
        "“Buckets”: must be 'auto' or 'none', but it is 'some'"
    )


@pytest.mark.parametrize(("counting", "most"), [(COUNTED, 8), (ROBERTA, 6)])
def test_arrays_are_admitted_as_far_as_the_model_runs(tmp_path, counting, most):
    path = write_text_model(tmp_path / "text.onnx", counting=counting)
    model, session = inspect_model(path), onnxruntime.InferenceSession(path)
    for length, token, cause in [(most, 10, None), (most + 1, 10, "positions"), (2, 11, "id 11")]:
        feed = {"input_ids": np.full((4, length), token)}
        np.savez(data := tmp_path / "ids.npz", **feed)
        if cause is None:
            session.run(None, feed)
            assert admit(data, model).warnings == []
            assert "bucket ends at 2" in admit(data, model, buckets={"short": 2}).warnings[0]
            assert "for 1%, give 0.01" in admit(data, model, tolerance=1).warnings[0]
            continue
        with pytest.raises(RUNTIME_FAULTS):
            session.run(None, feed)
        with pytest.raises(DataError, match=cause):
            admit(data, model)


@pytest.mark.parametrize("name", ["a.npz", "a.jsonl", "feeds"])
def test_numbered_labels_must_be_classes_in_any_format(tmp_path, name):
    model = inspect_model(write_text_model(tmp_path / "text.onnx"))

    def write_labels(labels):
        np.savez(tmp_path / "a.npz", input_ids=np.ones((3, 2), int), label=labels)
        lines = [json.dumps({"input_ids": [1, 1], "label": label}) for label in labels]
        write(tmp_path, {"a.jsonl": "\n".join(lines), "feeds/README": ""})
        for number, label in enumerate(labels):
            np.savez(tmp_path / f"feeds/{number}.npz", input_ids=[[1, 1]], label=[label])
        return tmp_path / name

    assert admit(write_labels([0, -100, 1]), model).warnings == []
    with pytest.raises(DataError, match="from 1 to 2 but the model has 2 classes"):
        admit(write_labels([1, 2, 1]), model)
    assert admit(tmp_path / name, model, metric="cosine").warnings == []


def test_the_summaries_of_an_earlier_release_are_admitted_with_a_warning(tmp_path):
    folder = write(tmp_path / "data", {"a.csv": REVIEWS, "tokenizer.json": tokenizer_json()})
    model = inspect_model(write_text_model(tmp_path / "text.onnx")).model_dump(
        exclude={"config": True, "members": {"__all__": {"table_rows", "positions"}}}
    )
    data = inspect_dataset(folder).model_dump(
        exclude={"spans": True, "tokenizer": True, "columns": {"__all__": {"span"}}}
    )
    labels, tokenizer = check_job(ModelInfo(**model), DatasetInfo(**data), Spec()).warnings
    assert "its labels" in labels and "its tokenizer" in tokenizer


def test_a_sample_of_tokens_tells_an_extended_tokenizer_from_another():
    words = [f"w{number}" for number in range(30_000)]
    own, extended, other = (
        Vocabulary.of(tokenizer_of(each))
        for each in (words, [*words, *map(str, range(5000))], words[:1000] + words[:999:-1])
    )
    assert own.overlap(extended) == 1 and own.overlap(other) < 0.1


def test_a_failed_node_is_named_without_the_runtimes_source(tmp_path):
    model = onnxruntime.InferenceSession(
        write_text_model(tmp_path / "text.onnx", counting="at = Constant<value=int64[3] {0,1,2}>()")
    )
    with pytest.raises(RUNTIME_FAULTS, match="onnxruntime::") as caught:
        model.run(None, {"input_ids": np.ones((1, 2), np.int64)})
    text = explain_fault(caught.value)
    assert text.startswith('Add node "": Attempting to broadcast') and text.endswith("2 by 3")
