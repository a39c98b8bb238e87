"""Decoders and encoder-decoders, judged by a generation loop that shares no code with them."""

import json
import shutil

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.data.batch import Batch
from narrowcast.graph.inspect import describe_models
from narrowcast.graph.load import load_models
from narrowcast.workloads import choose_workload
from narrowcast.workloads.base import Usage
from tests import generative_models as tiny
from tests.engine import checks, llamas
from tests.engine.applying import open_bench

CASES = [
    (tiny.decoder_folder, "plain"),
    (tiny.decoder_folder, "merged"),
    (tiny.seq2seq_folder, "merged"),
    (tiny.seq2seq_folder, "unmerged"),
]
IDS = np.random.default_rng(1).integers(2, tiny.VOCABULARY, (6, 20))


class Writer:
    def __init__(self, folder, **options):
        self.sessions = {p.name: checks.session(p, **options) for p in folder.glob("*.onnx")}

    def run(self, graph, offered):
        session = self.sessions[graph]
        values = session.run(None, {v.name: offered[v.name] for v in session.get_inputs()})
        return dict(zip((v.name for v in session.get_outputs()), values, strict=True))

    def steps(self, source):
        """A generator that is sent each next token, and yields the logits that follow it."""
        graphs = sorted(name for name in self.sessions if not name.startswith("encoder"))
        inputs = [value.name for value in self.sessions[graphs[-1]].get_inputs()]
        empty = np.zeros((1, tiny.HEADS, 0, tiny.HEAD), np.float32)
        ids, past, fed = source[None], 0, dict.fromkeys(inputs, empty)
        if "encoder_model.onnx" in self.sessions:
            mask = fed["encoder_attention_mask"] = np.ones_like(ids)
            encoded = self.run("encoder_model.onnx", {"input_ids": ids, "attention_mask": mask})
            fed["encoder_hidden_states"] = encoded["last_hidden_state"]
            ids = np.array([[tiny.START]])
        while True:
            total = past + ids.shape[1]
            fed["input_ids"], fed["position_ids"] = ids, np.arange(past, total)[None]
            fed["attention_mask"] = np.ones((1, total), np.int64)
            fed["use_cache_branch"] = np.array([past > 0])
            outputs = self.run(graphs[-1 if past else 0], fed)
            for name, value in outputs.items():
                if not (past and ".encoder." in name):
                    fed[name.replace("present", "past_key_values")] = value
            ids, past = np.array([[(yield outputs["logits"][0, -1])]]), total

    def write(self, source, most=24):
        steps, tokens = self.steps(source), []
        while len(tokens) < most and tiny.END not in tokens:
            tokens.append(int(steps.send(tokens[-1] if tokens else None).argmax()))
        return tokens

    def log_probabilities(self, source, tokens):
        steps = self.steps(source)
        logits = np.array([steps.send(token) for token in [None, *tokens[:-1]]], np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def divergence(folder, tuned, **options):
    before, after, terms = Writer(folder), Writer(tuned, **options), []
    for source in IDS:
        tokens = before.write(source, 8)
        p, q = (each.log_probabilities(source, tokens) for each in (before, after))
        terms += list((np.exp(p) * (p - q)).sum(1))
    return np.mean(terms)


def as_text(tokens):
    return " ".join(tiny.WORDS[token] for token in tokens if token not in (tiny.START, tiny.END))


def tune(folder, **options):
    texts = tiny.write_texts(folder.with_name("texts.txt"))
    result = narrowcast.tune(folder, texts, **{"metric": "kl", "objective": "size"} | options)
    result.save(folder.with_name("tuned"))
    return result.report, folder.with_name("tuned")


def workload_of(folder, **options):
    model = describe_models(load_models(folder, folder.parent))
    return choose_workload(Usage(model, narrowcast.Spec(**options), None))


@pytest.mark.parametrize(("build", "layout"), CASES)
@pytest.mark.slow
def test_a_tuned_folder_holds_its_tolerance_through_its_cache(build, layout, tmp_path):
    folder = build(tmp_path / "model", layout)
    report, tuned = tune(folder, tolerance=0.01, batch_size=3)
    assert report.accepted
    for path in folder.glob("*.onnx"):
        checks.assert_valid_with_same_interface(path, tuned / path.name)
    assert 1e-4 < divergence(folder, tuned) < 0.02
    assert report.size.ratio < 0.3  # out of reach if a branch or the output layer keeps a copy
    generation = report.generation
    steps_ms = 1000 * generation.new_tokens / generation.tuned.tokens_per_second
    assert generation.tuned.first_token_ms + steps_ms == pytest.approx(report.latency.tuned_ms)
    assert generation.texts == []
    if layout == "merged":
        checked = narrowcast.check(
            folder, tuned, tmp_path / "texts.txt", metric="kl", tolerance=0.02
        )
        assert checked.passed and checked.size == report.size
        assert checked.metrics[0].loss == pytest.approx(report.metrics[0].loss, rel=0.7)


def test_the_report_compares_texts_as_long_as_a_reply(tmp_path):
    folder = tiny.decoder_folder(tmp_path / "model")
    _, tuned = tune(folder, tolerance=0.3, precisions="int4", max_trials=1, batch_size=1)

    def compared(context):
        job = {"metric": "kl", "context": context, "new_tokens": 10}
        return narrowcast.check(folder, tuned, {"input_ids": IDS}, **job).generation.full_context

    p, q = (
        np.vstack([writer.log_probabilities(ids[:1], ids[1:]) for ids in IDS])
        for writer in (Writer(folder), Writer(tuned))
    )
    own, following = compared(10), (range(len(p)), IDS[:, 1:].ravel())
    assert (own.length, own.texts) == (20, 6)
    assert own.kl == pytest.approx((np.exp(p) * (p - q)).sum(1).mean(), rel=0.05)
    assert own.top1_agreement == pytest.approx((p.argmax(1) == q.argmax(1)).mean(), abs=0.02)
    assert own.fp32_perplexity == pytest.approx(np.exp(-p[following].mean()), rel=1e-3)
    assert own.tuned_perplexity == pytest.approx(np.exp(-q[following].mean()), rel=0.01)
    assert [(each.length, each.texts) for each in map(compared, (40, 140))] == [(50, 2), (120, 1)]


@pytest.mark.gpu
@pytest.mark.parametrize(("build", "layout"), CASES[::2])
def test_a_folder_is_tuned_on_webgpu(build, layout, tmp_path):
    folder = build(tmp_path / "model", layout, layers=1)
    options = {"target": "webgpu", "precisions": "fp16"}
    report, tuned = tune(folder, tolerance=1e-3, objective="coverage", **options)
    assert report.coverage > 0.5, report.trials
    assert 0 < divergence(folder, tuned, on_webgpu=True) < 1e-3


def test_the_report_shows_what_each_model_writes(tmp_path):
    folder = tiny.decoder_folder(tmp_path / "model", layers=1)
    reply = {"context": 40, "new_tokens": 12}
    report, tuned = tune(folder, metric=None, tolerance=0.2, quote_samples=True, **reply)
    assert [each.name for each in report.metrics] == ["perplexity", "kl"]
    assert len(report.generation.texts) == 3
    assert (report.generation.context, report.generation.new_tokens) == (40, 12)
    for text in report.generation.texts:
        prompt = np.array([tiny.WORDS.index(word) for word in text.prompt.split()])
        written = [as_text(Writer(each).write(prompt, 12)) for each in (folder, tuned)]
        assert written == [text.fp32, text.tuned]


@pytest.mark.parametrize("layout", tiny.LAYOUTS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_gives_the_logits_of_its_texts_alone(layout, side, tmp_path):
    folder = tiny.decoder_folder(tmp_path / "model", layout)
    writer, feeds = Writer(folder), []
    mask = (np.arange(20) < np.array([[20], [17], [18]]))[:, :: 1 if side == "right" else -1]

    def run_graph(graph, feed):
        feeds.append(feed["input_ids"].shape)
        return writer.run(graph, feed)

    batch = Batch({"input_ids": IDS[:3], "attention_mask": mask.astype(int)}, (0, 1, 2))
    logits = workload_of(folder).run(batch, run_graph)["logits"]
    assert feeds == [(3, 12)] + [(3, 1)] * 8
    for ids, real, own in zip(IDS, mask, logits, strict=False):
        steps = writer.steps(ids[real][:1])
        alone = [steps.send(token) for token in [None, *ids[real][1:]]]
        np.testing.assert_allclose(own[real], alone, atol=1e-4)


def test_a_graph_that_counts_its_own_positions_gets_its_padding_on_the_right(tmp_path):
    folder = llamas.genai_folder(tmp_path / "model", np.float32)
    workload, run_graph = workload_of(folder), Writer(folder).run
    real = np.arange(20) >= np.array([[0], [3], [2]])
    batch = Batch({"input_ids": IDS[:3], "attention_mask": real.astype(int)}, (0, 1, 2))
    for ids, own, logits in zip(IDS, real, workload.run(batch, run_graph)["logits"], strict=False):
        (alone,) = workload.run(Batch({"input_ids": ids[None, own]}, (0,)), run_graph)["logits"]
        np.testing.assert_allclose(logits[own], alone, atol=1e-4)


def test_a_lowered_interface_keeps_the_graphs_fitting_each_other(tmp_path):
    folder = tiny.seq2seq_folder(tmp_path / "model", "unmerged")
    rules = [{"op_type": "LayerNormalization", "precisions": ["fp32"]}]
    options = {"target": "cuda", "emulate": True, "precisions": "fp16", "rules": rules}
    report, tuned = tune(folder, objective="coverage", lower_io=True, **options)
    graphs = [onnx.load(path).graph for path in tuned.glob("*.onnx")]
    types = {v.name: v.type.tensor_type.elem_type for g in graphs for v in (*g.input, *g.output)}
    assert types["past_key_values.0.decoder.key"] == onnx.TensorProto.FLOAT16, report.summary
    # The decoder only casts this input, but the encoder's last norm makes it in fp32.
    assert types["encoder_hidden_states"] == types["last_hidden_state"] == onnx.TensorProto.FLOAT
    for past in (name for name in types if name.startswith("past")):
        assert types[past] == types[past.replace("past_key_values", "present")]


def test_a_candidate_writes_its_own_text_but_is_scored_on_the_originals(tmp_path):
    folder, other = (tiny.seq2seq_folder(tmp_path / name) for name in ("model", "other"))
    shutil.copy(tiny.seq2seq_folder(tmp_path / "deeper", layers=2) / "encoder_model.onnx", other)
    original, candidate = Writer(folder), Writer(other)
    batch = Batch({"input_ids": IDS, "attention_mask": np.ones_like(IDS)}, tuple(range(len(IDS))))
    workload = workload_of(folder)
    before, after = workload.lead(batch, original.run), workload.run(batch, candidate.run)
    for writer, found in ((original, before), (candidate, after)):
        assert list(found["text"]) == [" ".join(map(str, writer.write(s)[:-1])) for s in IDS]
    assert list(before["text"]) != list(after["text"])
    for source, logits in zip(IDS, after["logits"], strict=True):
        expected = candidate.log_probabilities(source, tokens := original.write(source))
        assert list(logits[: len(tokens)].argmax(1)) == list(expected.argmax(1))
        assert not logits[len(tokens) :].any()
    np.testing.assert_allclose(
        workload.probe(batch, candidate.run)["logits"], after["logits"], 0, 1e-4
    )


def test_an_encoder_decoder_is_scored_by_its_words_unless_told_otherwise(tmp_path):
    folder = tiny.seq2seq_folder(tmp_path / "model")
    report, tuned = tune(folder, metric=None, tolerance=0.2)
    assert (report.accepted, report.metrics[0].name) == (True, "wer")
    assert sum(Writer(folder).write(s) == Writer(tuned).write(s) for s in IDS) >= 3


@pytest.mark.parametrize("recipe", ["int8-dynamic+smooth", "int4-blocks32+smooth"])
def test_ops_in_branches_take_calibrated_recipes_and_share_their_weights(recipe, tmp_path):
    folder = tiny.decoder_folder(tmp_path / "model", "merged", layers=1)
    with open_bench(folder, tiny.write_texts(tmp_path / "texts.txt")) as bench:
        choices = bench.uniform(recipe)
        stored = onnx.load(bench.write(choices)).graph.initializer
    assert {choice.op.name[:4] for choice in choices} == {"then", "else"}
    bytewise = onnx.TensorProto.INT8, onnx.TensorProto.UINT8
    assert sum(each.data_type in bytewise and len(each.dims) > 1 for each in stored) == 7


def test_a_job_that_scores_the_cache_itself_gets_single_runs(tmp_path):
    folder = tiny.decoder_folder(tmp_path / "model", layers=1)
    report, _ = tune(folder, metric="cosine", output="present.0.key")
    assert (report.generation, report.metrics[0].output) == (None, "present.0.key")


@pytest.mark.parametrize(
    ("options", "lengths", "cause"),
    [
        ({"context": 150, "new_tokens": 20}, (5, 9), "20 new tokens after 150 go past .* 160"),
        ({"preprocessing": {"max_length": 400}}, (170, 171), "170 tokens, past .* 160 positions"),
    ],
)
def test_a_prompt_past_the_position_table_is_refused(options, lengths, cause, tmp_path):
    folder = tiny.decoder_folder(tmp_path / "model", layers=1)
    with pytest.raises(narrowcast.InputError, match=cause):
        narrowcast.tune(folder, tiny.write_texts(tmp_path / "t.txt", 4, lengths), **options)


def test_an_encoder_decoder_that_lacks_a_part_is_refused(tmp_path):
    folder = tiny.seq2seq_folder(tmp_path / "model", "unmerged")
    texts = tiny.write_texts(tmp_path / "texts.txt")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"decoder_start_token_id": None}))
    with pytest.raises(narrowcast.InputError, match="decoder_start_token_id"):
        narrowcast.tune(folder, texts)
    (folder / "decoder_with_past_model.onnx").unlink()
    with pytest.raises(narrowcast.InputError, match=r"decoder_with_past_model\.onnx"):
        narrowcast.tune(folder, texts)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"state": ["logits=input_ids"]}, "leave out state"), ({"new_tokens": 500}, "160 positions")],
)
def test_an_encoder_decoder_refuses_options_that_it_cannot_follow(options, cause, tmp_path):
    with pytest.raises(narrowcast.InputError, match=cause):
        tune(tiny.seq2seq_folder(tmp_path / "model"), **options)


@pytest.mark.parametrize("build", [tiny.decoder_folder, tiny.seq2seq_folder])
def test_token_arrays_without_a_mask_are_unpadded_texts(build, tmp_path):
    folder = build(tmp_path / "model", layers=1)
    ids = np.random.default_rng(2).integers(2, tiny.VOCABULARY, (24, 20))
    options = {"metric": "kl", "objective": "size", "precisions": "fp16", "new_tokens": 64}
    bare, masked = (
        narrowcast.tune(folder, {"input_ids": ids} | mask, **options).report
        for mask in ({}, {"attention_mask": np.ones_like(ids)})
    )
    assert bare.accepted and bare.generation.new_tokens == 64
    assert bare.metrics[0].loss == pytest.approx(masked.metrics[0].loss)
