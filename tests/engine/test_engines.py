"""TensorRT's profiles and caches, against a stand-in that computes on the CPU.

The stand-in keeps the rules of ONNX Runtime's `tensorrt_execution_provider.cc`: how the options are
parsed, when an engine is built, and which shapes it takes.
"""

import ctypes
import gc
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

import narrowcast
from narrowcast.backends.onnx_runtime import OnnxRuntime
from narrowcast.targets import TARGETS, cuda, tensorrt
from narrowcast.targets.base import Device
from tests.engine import checks
from tests.engine.nets import F32, WIDTH, build_case

GPU = Device(0, "a stand-in")
LENGTHS = [9, 4, 30, 12, 2, 17, 25, 7, 40, 11, 3, 21]
JOB = {"target": "tensorrt", "precisions": "int8", "objective": "coverage", "tolerance": 0.1}


def sequences(n, name="x"):
    n.input(name, F32, [1, "length", WIDTH], lambda i: n.normal(1, LENGTHS[i % 12], WIDTH))
    n.output(n.dense(n.hidden(name), out="y"), [1, "length", WIDTH])


def parse(text):
    pairs = (entry.split(":")[:2] for entry in text.split(",") if entry)
    return {name: np.array(shape.split("x"), int) for name, shape in pairs}


@pytest.fixture
def provider(monkeypatch):
    state = SimpleNamespace(sessions=[], is_partitioned=False, refuses=None)

    class StandIn(ort.InferenceSession):
        def __init__(self, path, options, providers, **further):
            super().__init__(path, options, ["CPUExecutionProvider"], **further)
            self.path, self.names, self.builds = Path(path), [name for name, _ in providers], 0
            self.options = dict(providers).get(tensorrt.PROVIDER)
            if self.options is None:
                return
            self.least, self.typical, self.most = (
                parse(self.options.get(f"trt_profile_{bound}_shapes", ""))
                for bound in ("min", "opt", "max")
            )
            self.is_explicit = bool(self.least)
            if self.path == state.refuses:
                raise RuntimeError("TensorRT input: h has no shape specified")
            if self.is_explicit and state.is_partitioned:
                raise RuntimeError("Following input(s) has no associated shape profiles provided")
            self.builds += self.is_explicit
            state.sessions.append(self)

        def get_providers(self):
            return self.names

        def get_provider_graph_assignment_info(self):
            parts = super().get_provider_graph_assignment_info()
            return [SimpleNamespace(ep_name=self.names[0], get_nodes=p.get_nodes) for p in parts]

        def run(self, names, feed, *rest):
            for name, value in feed.items() if self.options else ():
                least, most = self.least.get(name, np.inf), self.most.get(name, 0)
                if np.any(np.less(value.shape, least) | np.greater(value.shape, most)):
                    assert not self.is_explicit, f"{value.shape} is outside the profile"
                    self.least[name] = np.minimum(least, value.shape)
                    self.most[name] = np.maximum(most, value.shape)
                    self.builds += 1
            return super().run(names, feed, *rest)

    kind = replace(
        cuda.CUDA.device_kind, discover=lambda: [GPU], activate=lambda _: None, output_memory="cpu"
    )
    target = replace(tensorrt.TENSORRT, device_kind=kind, load_libraries=lambda: None)
    monkeypatch.setitem(TARGETS, "tensorrt", target)
    monkeypatch.setattr(ort, "InferenceSession", StandIn)
    state.runtime = OnnxRuntime(target, GPU)
    return state


def test_a_job_builds_each_engine_once_for_the_shapes_of_its_data(provider, tmp_path):
    report, _ = checks.tune(*build_case(sequences, tmp_path, samples=48), **JOB)
    assert (report.accepted, report.emulated) == (True, False)
    assert max(session.builds for session in provider.sessions) == 1
    profiled = [session for session in provider.sessions if session.is_explicit]
    assert profiled[0].path == tmp_path / "model.onnx", "the user's own file goes first"
    assert len({session.path for session in profiled}) >= 3
    for session in profiled:
        assert [session.least["x"][1], session.most["x"][1]] == [2, 40]
        assert 7 <= session.typical["x"][1] <= 21


@pytest.mark.parametrize(("name", "is_partitioned"), [("x", True), ("x:0", False)])
def test_without_a_profile_the_extremes_run_first(provider, tmp_path, name, is_partitioned):
    provider.is_partitioned = is_partitioned
    model, _ = build_case(lambda n: sequences(n, name), tmp_path, samples=0)
    feeds = [{name: np.ones((1, length, WIDTH), np.float32)} for length in range(1, 20)]
    for open_session in (provider.runtime.open_exact, provider.runtime.open):
        session = open_session(model)
        assert [session.run(feed)["y"].shape[1] for feed in feeds] == list(range(1, 20))
    assert [session.builds for session in provider.sessions] == [2]


def test_the_draft_of_a_sets_model_knows_the_shapes_of_its_original(provider, tmp_path):
    def run(open_session, name, lengths):
        model, _ = build_case(lambda n: sequences(n, name), tmp_path / name, samples=0)
        session = open_session(model)
        for length in lengths:
            session.run({name: np.ones((1, length, WIDTH), np.float32)})

    run(provider.runtime.open_exact, "x", [2, 30])
    run(provider.runtime.open, "short.onnx:x", range(2, 9))
    assert [session.builds for session in provider.sessions] == [2]


def test_a_shape_that_the_reference_never_had_widens_the_profile(provider, tmp_path):
    session = provider.runtime.open(build_case(sequences, tmp_path, samples=0)[0])
    for length in (5, 9, 7, 5):
        session.run({"x": np.ones((1, length, WIDTH), np.float32)})
    assert [each.most["x"][1] for each in provider.sessions if each.builds] == [5, 9]


def test_a_file_keeps_its_engine_and_all_share_their_timings(provider, tmp_path):
    def caches(path):
        runtime.open(path)
        options = provider.sessions[-1].options
        assert options["trt_engine_cache_enable"] == options["trt_timing_cache_enable"] == "True"
        return Path(options["trt_engine_cache_path"]), Path(options["trt_timing_cache_path"])

    runtime = replace(provider.runtime)
    model, _ = build_case(sequences, tmp_path / "first", samples=0)
    engine, timings = caches(model)
    assert caches(model) == (engine, timings)
    retrained, _ = build_case(sequences, tmp_path / "second", samples=0, seed=1)
    shutil.copyfile(retrained, model)
    assert caches(model)[0] != engine
    for number in range(10):
        assert caches(shutil.copyfile(model, tmp_path / f"{number}.onnx"))[1] == timings
    assert (engine.exists(), len(list(timings.iterdir()))) == (False, 8)
    runtime = None
    gc.collect()
    assert not timings.exists()


def test_an_original_that_the_provider_refuses_ends_the_job_before_the_search(provider, tmp_path):
    provider.refuses, data = build_case(sequences, tmp_path)
    with pytest.raises(narrowcast.DeviceError, match=r"original model: .* no shape specified"):
        checks.tune(provider.refuses, data, **JOB)
    assert provider.sessions == []


@pytest.mark.skipif(
    tensorrt.PROVIDER not in ort.get_available_providers(), reason="needs onnxruntime-gpu"
)
def test_a_missing_library_is_named(monkeypatch):
    def refuse(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(ctypes, "CDLL", refuse)
    with pytest.raises(narrowcast.DeviceError, match=r"libnvinfer.so.10: .* `tensorrt` extra"):
        tensorrt.TENSORRT.load_libraries()
