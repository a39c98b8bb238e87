"""Lowers small models with each recipe and rewrite, and runs them in other releases and on Arm."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from narrowcast.graph.network import Network
from narrowcast.graph.passes.fusion import ATTENTION, fuse
from narrowcast.graph.requires import required_runtime
from narrowcast.graph.save import save_final
from narrowcast.targets import TARGETS
from tests.engine import checks, hard_graphs, llamas, models
from tests.engine.applying import open_bench
from tests.engine.nets import F32, I64, build_case
from tests.engine.test_fusion import STEPS, pytorch_encoder

RELEASES = [f"1.{minor}" for minor in range(17, 33)]
HERE = Path(__file__).parent
ROOT = HERE.parent.parent
EVERY_RECIPE = {"max_size": 1, "min_speedup": 0.01}


def folder_of(release, build="python"):
    return ROOT / ".venv-runtimes" / f"{build}-{release}"


def install(release, build="python"):
    subprocess.run([ROOT / "scripts" / "install-runtime", release, build], check=True)
    return folder_of(release, build)


def run_script(installed, *arguments, **options):
    """What Python, or Node.js for a web build, prints with this runtime and no other."""
    program = ["node"] if installed.name.startswith("web") else [sys.executable, "-S"]
    if installed.name.startswith("arm-"):
        program = [ROOT / "scripts" / "arm-python", installed.name.removeprefix("arm-")]
    paths = {"PYTHONPATH": str(installed), "NODE_PATH": str(installed / "node_modules")}
    done = subprocess.run(
        [*program, *arguments], env=os.environ | paths, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@dataclass(frozen=True)
class Case:
    """A tuned model, with the original's outputs and the error that the installed release makes."""

    name: str
    folder: Path
    stated: str
    expected: np.ndarray
    error: float

    @classmethod
    def of(cls, name, original, tuned, feeds, parent):
        folder = Path(tempfile.mkdtemp(dir=parent))
        shutil.copyfile(tuned, folder / "model.onnx")
        listed = [
            {key: [a.dtype.name, a.ravel().tolist(), a.shape] for key, a in feed.items()}
            for feed in feeds
        ]
        (folder / "feeds.json").write_text(json.dumps(listed))
        sessions = map(checks.session, (original, tuned))
        expected, found = (checks.flatten([s.run(None, feed) for feed in feeds]) for s in sessions)
        stated = required_runtime(tuned, target=TARGETS["cpu"]).onnxruntime
        return cls(name, folder, stated, expected, np.linalg.norm(found - expected))

    def is_right(self, outputs, slack=1.25):
        """Kernels round differently, so outputs are right if they are about as near to fp32's."""
        most = slack * self.error + 1e-5 * np.linalg.norm(self.expected)
        return (
            outputs.shape == self.expected.shape and np.linalg.norm(outputs - self.expected) < most
        )


def run_cases(installed, cases):
    """Each case's outputs in one flat array, which is empty if the model failed."""
    files = [case.folder / "outputs.bin" for case in cases]
    for file in files:
        file.write_bytes(b"")
    script = "run_cases.cjs" if installed.name.startswith("web") else "run_cases.py"
    run_script(installed, HERE / script, *(case.folder for case in cases))
    return [np.fromfile(file, np.float32) for file in files]


def vocabulary(n):
    """A tied table of one block or several, and a product whose last block is not full."""
    ids = n.input(
        "ids", I64, ["batch", "tokens"], lambda i: n.rng.integers(-64, 64, (1 + i % 2, 1 + i))
    )
    table = n.weight(4096, 128, fan_in=128)
    h = n.op("Tanh", n.dense(n.op("Mul", n.op("Gather", table, ids), n.const(8)), 128, 136))
    scores = n.op("MatMul", n.dense(h, 136, 128), n.op("Transpose", table), out="y")
    n.output(scores, ["batch", "tokens", 4096])


RECIPE_MODELS = vocabulary, models.residual_convnet, hard_graphs.rnn_sequence_lens


def recipe_cases(folder, builds=RECIPE_MODELS, **options):
    """Every recipe of the CPU, on each kind of op that it is offered for."""
    for build in builds:
        model, data = build_case(build, folder / build.__name__, samples=12)
        feeds, plans = list(checks.feeds(data))[:4], {}
        with open_bench(model, data, **EVERY_RECIPE | options) as bench:
            for choice in (choice for each in bench.choices.values() for choice in each):
                kind = " on a table" if choice.op.node.op_type == "Gather" else ""
                plans.setdefault(choice.recipe.name + kind, []).append(choice)
            for name, plan in plans.items():
                yield Case.of(name, model, bench.write(plan), feeds, folder)


def unmasked(keys, net):
    """Attention whose keys and values are its "own", are "given", or are "appended" to a cache."""
    x = net.input("x", F32, ["batch", "new", 64], lambda i: net.normal(1 + i, 1 + 2 * i, 64))

    def heads(name):
        own = net.op("Reshape", net.dense(x, 64, 64), net.ints([0, 0, 4, 16]))
        own = net.op("Transpose", own, perm=[0, 2, 1, 3])
        if keys == "own" or name == "query":
            return own
        past = net.input(name, F32, ["batch", 4, "past", 16], lambda i: net.normal(1 + i, 4, 7, 16))
        if keys == "given":
            return past
        return net.output(net.op("Concat", past, own, axis=2), ["batch", 4, "total", 16])

    scores = net.op("MatMul", heads("query"), net.op("Transpose", heads("key"), perm=[0, 1, 3, 2]))
    result = net.op("MatMul", net.op("Softmax", scores), heads("value"))
    net.output(result, ["batch", 4, "new", 16])


def fusion_cases(folder, decoders, adapt=lambda build: build):
    """Every fusion of the CPU, on decoders of so many styles and on plain attention."""
    sources = {}
    for seed in range(decoders):
        style = llamas.Style.random(np.random.default_rng(seed))
        path = llamas.exported_folder(folder / f"decoder{seed}", style) / "model.onnx"
        sources[path] = [llamas.feed(checks.session(path), *step) for step in STEPS]
    builds = [pytorch_encoder, *(partial(unmasked, keys) for keys in ("own", "given", "appended"))]
    for seed, build in enumerate(builds):
        path, data = build_case(adapt(build), folder / f"attention{seed}", samples=3, seed=seed)
        sources[path] = list(checks.feeds(data))
    for path, feeds in sources.items():
        network = Network({"model": ir.load(path)}, path.parent)
        for name in TARGETS["cpu"].fusions:
            fused = fuse(network, [name, ATTENTION] if name == "fused cache" else [name])
            if name in fused.counts:
                (tuned,) = save_final(fused.models["model"], folder / "fused.onnx", {})
                yield Case.of(name, path, tuned, feeds, folder)
