"""With no flags, a verdict is about the answer that a model's users compute."""

import json

import numpy as np
import onnxruntime as ort
import pytest
from safetensors.numpy import save

import narrowcast
from narrowcast.graph.config import read_config
from tests import generative_models
from tests.data.helpers import write
from tests.engine.nets import WIDTH
from tests.tasks import folders
from tests.tasks.folders import WORDS, json_lines, sentences

QUICK = {"objective": "size", "max_trials": 3}


def run(folder, text):
    ids = np.array([[2, *map(WORDS.index, text.split()), 3]])
    session = ort.InferenceSession(folder / "onnx/model.onnx", providers=["CPUExecutionProvider"])
    return session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0][0]


def test_an_embedding_is_judged_pooled_and_projected(tmp_path):
    weight = np.random.default_rng(1).normal(size=(16, WIDTH)).astype(np.float32)
    dense = {"activation_function": "torch.nn.modules.activation.Tanh", "bias": False}
    files = {
        "2_Dense/config.json": dense,
        "2_Dense/model.safetensors": save({"linear.weight": weight}),
    }
    folder = folders.encoder(tmp_path / "m", "Dense", "Normalize", files=files)
    texts = sentences(120)
    data = write(tmp_path, {"a.txt": "\n".join(texts)}) / "a.txt"
    result = narrowcast.tune(folder, data, batch_size=4, **QUICK)
    result.save(tuned := tmp_path / "tuned")
    found = [(each.name, each.output, each.tolerance) for each in result.report.metrics]
    assert found[:3] == [
        ("cosine", "sentence_embedding", 0.01),
        ("neighbours", "sentence_embedding", 0.1),
        ("cosine", "last_hidden_state", 0.01),
    ]
    assert result.report.accepted and (tuned / "2_Dense/model.safetensors").exists()

    a, b = (np.tanh([weight @ run(each, t).mean(0) for t in texts]) for each in (folder, tuned))
    cosines = np.vecdot(a, b) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    checked = narrowcast.check(folder, tuned, data, batch_size=4)
    assert checked.metrics[0].loss == pytest.approx(1 - cosines.mean(), rel=0.01)

    waived = narrowcast.check(folder, tuned, data, ignore_output="sentence_embedding")
    assert waived.metrics[0].output == "last_hidden_state"


def test_a_bucket_finds_its_neighbours_among_all_samples(tmp_path):
    folder = folders.encoder(tmp_path / "m")
    data = write(tmp_path, {"a.txt": "\n".join(sentences(200))}) / "a.txt"
    job = {"precisions": "int4", "tolerance": 0.1, "buckets": {"short": 8, "long": 16}}
    report = narrowcast.tune(folder, data, **job, **QUICK).report
    whole, *buckets = (
        {m.name: m.loss for m in own.metrics[:2]} for own in (report, *report.buckets)
    )
    assert len(buckets) == 2 and whole["neighbours"] > 0
    for own in buckets:
        assert own["neighbours"] == whole["neighbours"] and own["cosine"] != whole["cosine"]


def test_a_pickled_step_is_not_loaded(tmp_path):
    folder = folders.encoder(tmp_path / "m", "Dense", files={"2_Dense/pytorch_model.bin": b"\x80"})
    data = write(tmp_path, {"a.txt": "\n".join(sentences(20))}) / "a.txt"
    report = narrowcast.check(folder, folder, data)
    assert report.metrics[0].output == "last_hidden_state"
    assert any("2_Dense/config.json is missing" in note for note in report.notes)


def test_the_folder_of_graphs_is_pooled_by_the_steps_above_it(tmp_path):
    graphs = folders.encoder(tmp_path / "m") / "onnx"
    data = write(tmp_path, {"a.txt": "\n".join(sentences(20))}) / "a.txt"
    assert narrowcast.check(graphs, graphs, data).metrics[0].output == "sentence_embedding"


def test_a_tagger_is_judged_by_its_entities(tmp_path):
    folder, texts = folders.tagger(tmp_path / "m"), sentences(200)
    tags = [[folders.TAGS[n] for n in run(folder, text)[1:-1].argmax(-1)] for text in texts]
    rows = [
        {"tokens": text.split(), "ner_tags": own} for text, own in zip(texts, tags, strict=True)
    ]
    for data in ([{"text": text} for text in texts], rows):
        path = json_lines(tmp_path / "a.jsonl", data)
        report = narrowcast.tune(folder, path, tolerance=0.1, batch_size=3, **QUICK).report
        (result,) = report.metrics
        assert (result.name, result.fp32) == ("entity_f1", 1) and 0 < result.loss < 0.2
        assert any("task is token classification" in note for note in report.notes)


def test_a_reader_is_judged_by_its_answers(tmp_path):
    pairs = zip(sentences(200, 1), sentences(200, 2, (20, 30)), strict=True)
    data = json_lines(tmp_path / "a.jsonl", [{"question": q, "context": c} for q, c in pairs])
    job = {"tolerance": 0.2, "batch_size": 3, **QUICK}
    (result,) = narrowcast.tune(folders.reader(tmp_path / "m"), data, **job).report.metrics
    assert (result.name, result.output) == ("answer_match", "start_logits, end_logits")
    assert 0 < result.loss <= 0.2


class TestGeneration:
    WHISPER = {  # noqa: RUF012
        "decoder_start_token_id": 0,
        "forced_decoder_ids": [[1, None], [2, 8]],
        "lang_to_id": {"<|en|>": 5, "<|de|>": 6},
        "task_to_id": {"transcribe": 8, "translate": 9},
        "no_timestamps_token_id": 10,
    }

    @pytest.mark.parametrize(
        ("settings", "prompt"),
        [
            ({}, [0, None, 8, 10]),
            ({"language": "german"}, [0, 6, 8, 10]),
            ({"language": "<|en|>", "task": "translate"}, [0, 5, 9, 10]),
            ({"task": "translate"}, [0, None, 9, 10]),
        ],
    )
    def test_the_language_and_the_task_start_the_text(self, tmp_path, settings, prompt):
        name = "generation_config.json"
        write(tmp_path, {name: self.WHISPER | settings})
        assert read_config({name: tmp_path / name}).decoder_prompt == prompt

    def written(self, tmp_path, **settings):
        folder = tmp_path / "m"
        if not folder.exists():
            generative_models.seq2seq_folder(folder)
        write(folder, {"generation_config.json": settings})
        data = generative_models.write_texts(tmp_path / "a.txt", count=3)
        report = narrowcast.check(folder, folder, data, quote_samples=True, new_tokens=4)
        return [text.fp32.split() for text in report.generation.texts]

    def test_suppressed_tokens_are_not_written(self, tmp_path):
        rules = {"suppress_tokens": list(range(100)), "eos_token_id": list(range(190, 200))}
        rules |= {"begin_suppress_tokens": list(range(110, 200))}
        texts = [[int(word[1:]) for word in text] for text in self.written(tmp_path, **rules)]
        assert all(text[0] < 110 and 100 <= min(text) <= max(text) < 190 for text in texts)
        assert max(map(max, texts)) >= 110

    def test_only_a_language_is_detected(self, tmp_path):
        only = self.WHISPER | {"lang_to_id": {"<|en|>": 5}}
        assert self.written(tmp_path, **only) == self.written(tmp_path, **only, language="en")

    @pytest.mark.parametrize(
        ("decoder", "message"),
        [
            ({"session_options": {"provider_options": [{"cuda": {}}]}}, "give --target cuda"),
            ({"session_options": {"provider_options": [{"dml": {}}]}}, 'on "dml"'),
            ({"pipeline": [{"prompt": {"filename": "model.onnx"}}]}, "pipeline of graphs"),
        ],
    )
    def test_a_genai_folder_for_another_device_is_refused(self, tmp_path, decoder, message):
        config = json.dumps({"model": {"decoder": {"filename": "model.onnx", **decoder}}})
        folder = write(
            generative_models.decoder_folder(tmp_path / "m"), {"genai_config.json": config}
        )
        with pytest.raises(narrowcast.ModelError, match=message):
            narrowcast.tune(folder, generative_models.write_texts(tmp_path / "a.txt"))
