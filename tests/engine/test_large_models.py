"""A model that is too large for memory runs block by block. Here, small ones count as large."""

import os
import shutil
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest

import narrowcast
from narrowcast.backends.blockwise import BlockwiseSession
from narrowcast.backends.onnx_runtime import OnnxRuntime
from narrowcast.files import deadline
from narrowcast.graph import weights
from narrowcast.measure import calibration
from narrowcast.measure.builder import Builder
from narrowcast.measure.cache import FolderCache
from narrowcast.measure.runner import Runner
from narrowcast.measure.trials import TrialRunner
from narrowcast.targets.cpu import CPU
from narrowcast.validate.holdout import Evidence, HeldOutTest
from tests import generative_models as tiny
from tests.engine import checks, llamas
from tests.engine.hard_graphs import CASES
from tests.engine.nets import build_case
from tests.engine.random_graphs import random_model
from tests.engine.test_generative import divergence


@pytest.fixture
def as_large(monkeypatch):
    def lower_the_bar():
        monkeypatch.setattr(weights, "LARGE_BYTES", 2**10)
        monkeypatch.setattr(weights, "MAPPED_VALUES", 2**8)

    return lower_the_bar


def store_apart(path, dtype=None):
    """Move the weights to a file of their own. With `dtype`, as a checkpoint's export has them."""
    model = onnx.load(path)
    for stored in model.graph.initializer:
        name, values = stored.name, onnx.numpy_helper.to_array(stored)
        if dtype and values.ndim == 2 and values.dtype == np.float32:
            stored.CopyFrom(onnx.numpy_helper.from_array(values.T.astype(dtype), f"{name}.stored"))
            cast = onnx.helper.make_node("Cast", [stored.name], [f"{name}.wide"], to=1)
            model.graph.node.insert(0, onnx.helper.make_node("Transpose", cast.output, [name]))
            model.graph.node.insert(0, cast)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}_data")
    return path


def assert_same_in_blocks(path, feeds):
    whole, blockwise = checks.session(path), OnnxRuntime(CPU).open_exact(path)
    for feed in feeds:
        found = blockwise.run(feed)
        assert list(found) == [value.name for value in whole.get_outputs()]
        for own, expected in zip(found.values(), whole.run(None, feed), strict=True):
            for a, b in zip(checks.flatten(own), checks.flatten(expected), strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4)
    return isinstance(blockwise, BlockwiseSession)


def test_any_graph_computes_the_same_in_blocks(as_large, tmp_path):
    as_large()
    builds = [(random_model, seed) for seed in range(24)]
    builds += [(build, 0) for build in CASES if "random" not in build.__name__]
    were_cut = []
    for number, (build, seed) in enumerate(builds):
        (folder := tmp_path / str(number)).mkdir()
        model, data = build_case(build, folder, samples=2, seed=seed)
        path = store_apart(model) if not list(folder.glob("*.data")) else model
        were_cut.append(assert_same_in_blocks(path, checks.feeds(data)))
    assert sum(were_cut) > 20


@pytest.mark.parametrize("dtype", [None, np.float16, ml_dtypes.bfloat16])
def test_a_decoder_carries_its_cache_through_the_blocks(as_large, dtype, tmp_path):
    as_large()
    for folder in (
        llamas.exported_folder(tmp_path / "exported", llamas.Style()),
        llamas.genai_folder(tmp_path / "genai", np.float32),
    ):
        path = store_apart(folder / "model.onnx", dtype)
        session = checks.session(path)
        feeds = [llamas.feed(session, 1, *sizes, padded=False) for sizes in ((7, 0), (1, 7))]
        assert assert_same_in_blocks(path, feeds)


def test_one_block_of_each_kind_is_timed_for_all_of_its_kind(as_large, tmp_path):
    as_large()
    counts = []
    for layers in (3, 6):
        folder = tiny.decoder_folder(tmp_path / str(layers), layers=layers)
        path = store_apart(folder / "model.onnx")
        feed = llamas.feed(checks.session(path), 1, 5, 0, padded=False)
        parts = OnnxRuntime(CPU).open_baseline(path).bind_parts(feed)
        assert all(run() for _, run in parts)
        counts.append([count for count, _ in parts])
    shallow, deep = counts
    assert len(shallow) == len(deep)
    assert {after - before for before, after in zip(shallow, deep, strict=True)} <= {0, 3, 6, 9}
    assert sum(deep) > 1.6 * sum(shallow)


@pytest.mark.parametrize("dtype", [None, ml_dtypes.bfloat16])
@pytest.mark.slow
def test_a_job_in_blocks_finds_the_plan_of_a_whole_one(as_large, dtype, tmp_path):
    folder = tiny.decoder_folder(tmp_path / "model")
    store_apart(folder / "model.onnx", dtype)
    texts = tiny.write_texts(tmp_path / "texts.txt")
    job = {"metric": "kl", "objective": "size", "batch_size": 1, "max_trials": 1, "tolerance": 0.02}
    whole = narrowcast.tune(folder, texts, **job).report
    as_large()
    result = narrowcast.tune(folder, texts, **job)
    result.save(tuned := tmp_path / "tuned")
    report = result.report
    assert report.accepted and report.latency.speedup > 0
    assert report.size.ratio == pytest.approx(whole.size.ratio, rel=0.03)
    assert report.metrics[0].loss == pytest.approx(whole.metrics[0].loss, rel=0.3)
    assert any("block by block" in note for note in report.notes)
    assert not any("block by block" in note for note in whole.notes)

    moved = shutil.move(folder, tmp_path / "moved")  # the result must not lean on the original
    assert 1e-4 < divergence(moved, tuned) < 0.04


def test_a_pinned_weight_is_copied_into_the_result(as_large, tmp_path):
    as_large()
    folder = tiny.decoder_folder(tmp_path / "model")
    store_apart(folder / "model.onnx")
    texts = tiny.write_texts(tmp_path / "texts.txt")
    job = {"metric": "kl", "objective": "size", "precisions": "fp16", "max_trials": 1}
    result = narrowcast.tune(
        folder, texts, rules=[{"op_type": "Gather", "precisions": ["fp32"]}], **job
    )
    result.save(tuned := tmp_path / "tuned")
    assert result.report.accepted and 0.5 < result.report.size.ratio < 0.9
    assert divergence(shutil.move(folder, tmp_path / "moved"), tuned) < 1e-3


@pytest.mark.slow
def test_a_merged_decoder_is_run_whole(as_large, tmp_path):
    as_large()
    folder = tiny.decoder_folder(tmp_path / "model", "merged")
    path = store_apart(folder / "decoder_model_merged.onnx")
    assert not isinstance(OnnxRuntime(CPU).open_exact(path), BlockwiseSession)
    texts = tiny.write_texts(tmp_path / "texts.txt")
    assert narrowcast.tune(
        folder, texts, metric="kl", objective="size", max_trials=2
    ).report.accepted


@pytest.mark.slow
@pytest.mark.parametrize("precisions", ["fp16", "int8"])
def test_dropped_weights_leave_no_file(as_large, precisions, monkeypatch, tmp_path):
    as_large()
    store_apart((folder := tiny.decoder_folder(tmp_path / "model")) / "model.onnx")
    texts, timing, left = tiny.write_texts(tmp_path / "texts.txt"), TrialRunner.timing, []

    def drop_all_first(self, choices):
        drafts = self.context.network.weights.folder
        before = {*drafts.glob("*.bin")}
        self.keep_only()
        stored = {each.key for choice in choices for each in choice.offer.weights.values()}
        left.append(len(stored) - len(before - {*drafts.glob("*.bin")}))
        return timing(self, choices)

    monkeypatch.setattr(TrialRunner, "timing", drop_all_first)
    job = {"metric": "kl", "objective": "size", "precisions": precisions, "max_trials": 1}
    narrowcast.tune(folder, texts, **job).save(tuned := tmp_path / "tuned")
    assert left == [0]
    assert 0 < divergence(folder, tuned) < 0.02  # they were rounded again


@pytest.mark.slow
def test_scratch_space_holds_two_plans_and_no_copy_of_the_original(as_large, monkeypatch, tmp_path):
    as_large()
    store_apart((folder := tiny.decoder_folder(tmp_path / "model", layers=4)) / "model.onnx")
    texts, trial, rounded = tiny.write_texts(tmp_path / "texts.txt"), TrialRunner.trial, []

    def try_and_probe(self, number, choices):
        measured, drafts = trial(self, number, choices), self.context.network.weights.folder
        shared = (drafts / "weights.bin").stat().st_size
        assert np.isfinite(
            self.drifts(choices[:2], self.harness.split.subsets[0].steering[:1])
        ).all()
        assert (drafts / "weights.bin").stat().st_size < shared + self.original.size / 10
        rounded.append({path.name for path in drafts.glob("*.bin")})
        assert len(rounded[-1]) <= 2 * len(choices) + 1
        return measured

    monkeypatch.setattr(TrialRunner, "trial", try_and_probe)
    result = narrowcast.tune(folder, texts, metric="kl", objective="size", tolerance=0.02)
    assert len(rounded) > 2 and set().union(*rounded) > rounded[-1]
    result.save(tuned := tmp_path / "tuned")
    assert result.report.accepted and divergence(folder, tuned) < 0.04


@pytest.mark.slow
def test_neither_probes_nor_rejected_plans_stay_on_disk(as_large, monkeypatch, tmp_path):
    as_large()
    store_apart((folder := tiny.decoder_folder(tmp_path / "model")) / "model.onnx")
    texts, build, found = tiny.write_texts(tmp_path / "texts.txt"), Builder.build, []

    def probe_and_build(self, choices, *given):
        drafts = self.context.network.weights.folder
        files = build(self, choices, *given)
        before = {*drafts.glob("*.bin")}
        found.append(len([*self.harness.work_dir.glob("result-*")]))
        if len(found) == 1:
            self.keep_only()
            self.drifts(choices, self.harness.split.subsets[0].steering[:1])
            assert {*drafts.glob("*.bin")} == before
            self.keep_only()
            assert len([*drafts.glob("*.bin")]) < len(before) / 2
            return build(self, choices, *given)
        return files

    def reject_the_first(self, runner, judge=HeldOutTest.judge, **options):
        evidence = judge(self, runner, **options)
        return evidence if self.attempts > 1 else Evidence("rejected")

    monkeypatch.setattr(Builder, "build", probe_and_build)
    monkeypatch.setattr(HeldOutTest, "judge", reject_the_first)
    result = narrowcast.tune(folder, texts, metric="kl", objective="size", tolerance=0.02)
    assert result.report.accepted and max(found) == 1
    result.save(tuned := tmp_path / "tuned")
    assert 0 < divergence(folder, tuned) < 0.04


@pytest.mark.slow
def test_a_surprising_trial_of_a_large_model_gets_few_probes(as_large, monkeypatch, tmp_path):
    store_apart((folder := tiny.decoder_folder(tmp_path / "model", layers=4)) / "model.onnx")
    texts, trial, probed = tiny.write_texts(tmp_path / "texts.txt"), TrialRunner.trial, []

    def err_far_more(self, number, choices):
        measured = trial(self, number, choices)
        found = measured.assessment
        return measured._replace(
            assessment=found._replace(risks=found.risks + 1, drifts=found.drifts + 1)
        )

    def blame_all_alike(self, choices, samples):
        probed.append(choices)
        return np.full(len(self.harness.constraints), float(len(choices)))

    monkeypatch.setattr(TrialRunner, "trial", err_far_more)
    monkeypatch.setattr(TrialRunner, "drifts", blame_all_alike)
    job = {"metric": "kl", "objective": "size", "max_trials": 1}
    narrowcast.tune(folder, texts, **job)
    for_small = len(probed)
    probed.clear()
    as_large()
    narrowcast.tune(folder, texts, **job)
    assert 2 < len(probed) <= 7 < for_small  # the whole plan twice, and halves in pairs


class KilledError(BaseException):
    pass


@pytest.mark.slow
def test_a_killed_job_goes_on_from_its_last_block_on_other_hardware(
    as_large, monkeypatch, tmp_path
):
    as_large()
    store_apart((folder := tiny.decoder_folder(tmp_path / "model", layers=4)) / "model.onnx")
    texts, calls = tiny.write_texts(tmp_path / "texts.txt"), Counter()
    job = {"metric": "kl", "objective": "size", "batch_size": 1, "max_trials": 1, "tolerance": 0.02}

    def count(owner, name):
        work = getattr(owner, name)

        def counted(*arguments):
            calls[name] += 1
            return work(*arguments)

        monkeypatch.setattr(owner, name, counted)

    def kill_after(start):
        def watch(progress):
            calls["updates"] += progress.message.startswith(start)
            if calls["updates"] == 4:
                calls["updates"] = 0
                raise KilledError

        with pytest.raises(KilledError):
            narrowcast.tune(folder, texts, home=tmp_path / "home", on_progress=watch, **job)

    count(calibration, "summarise")
    count(Runner, "lead")
    whole, needed = narrowcast.tune(folder, texts, **job).report, calls.copy()
    calls.clear()
    kill_after("running the original")
    assert 0 < calls["lead"] < needed["lead"] / 2
    kill_after("factorising")
    assert 0 < calls["summarise"] < needed["summarise"]
    monkeypatch.setattr("narrowcast.runtime.machine.core_count", lambda: 77)
    resumed = narrowcast.tune(folder, texts, home=tmp_path / "home", **job).report
    assert (calls["lead"], calls["summarise"]) == (needed["lead"], needed["summarise"])
    assert resumed.environment.cores == 77
    assert resumed.files["model.onnx_data"] == whole.files["model.onnx_data"]


def test_an_entry_that_does_not_fit_the_cache_costs_it_no_others(tmp_path):
    cache = FolderCache(tmp_path / "cache", capacity=100)
    for key, size in {"probes": 10, "statistics": 60, "outputs": 50, "export": 101}.items():
        (tmp_path / key).write_bytes(bytes(size))
        os.utime(tmp_path / key, (size, len(list(tmp_path.iterdir()))))
        cache.store(key, tmp_path / key)
    assert {path.name for path in (tmp_path / "cache").iterdir()} == {"probes", "outputs"}


def test_too_little_memory_or_disk_is_refused_with_the_amount(as_large, monkeypatch, tmp_path):
    as_large()
    store_apart((folder := tiny.decoder_folder(tmp_path / "model")) / "model.onnx")
    texts, stages = tiny.write_texts(tmp_path / "texts.txt"), set()
    job = {"on_progress": lambda progress: stages.add(progress.stage)}
    disk, memory = shutil.disk_usage(tmp_path), psutil.virtual_memory()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(free=1000))
    with pytest.raises(narrowcast.ResourceError, match=r"about [\d.]+ kB of scratch.* 1.0 kB is"):
        narrowcast.tune(folder, texts, **job)
    stored = (folder / "model.onnx_data").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(free=2 * stored))
    with pytest.raises(narrowcast.ResourceError, match=r"about [\d.]+ MB of scratch"):
        narrowcast.tune(folder, texts, **job)  # the model would fit, but not what its texts make
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=-(10**11)))
    with pytest.raises(narrowcast.ResourceError, match=r"at least 2.0 GB of memory"):
        narrowcast.tune(folder, texts, **job)
    assert stages == {"normalise"}


def test_the_timeout_interrupts_a_long_load(monkeypatch, tmp_path):
    monkeypatch.setattr(deadline, "LEAST_SECONDS", 0)
    folder, texts = tiny.decoder_folder(tmp_path / "model"), tiny.write_texts(tmp_path / "a.txt")
    with pytest.raises(narrowcast.ResourceError, match="passed while the model was being read"):
        narrowcast.tune(folder, texts, timeout=1e-6)
