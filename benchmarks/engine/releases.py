"""Runs every recipe and rewrite of the CPU in each release of ONNX Runtime, and prints a table.

python -m benchmarks.engine.releases [--web] [--minilm WORKLOAD_DIR]

It fails if a model is wrong in a release that its `requires` allows.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import narrowcast
from benchmarks.engine.scoring import read_batches, sample_scores
from narrowcast.targets.releases import OLDEST, release_order
from tests.engine import checks
from tests.engine.applying import open_bench
from tests.engine.nets import build_case
from tests.engine.random_graphs import random_model
from tests.engine.releases import (
    EVERY_RECIPE,
    RELEASES,
    Case,
    fusion_cases,
    install,
    recipe_cases,
    run_cases,
)
from tests.engine.test_random_plans import random_plan

DECODERS, RANDOM_GRAPHS = 12, 40
NOT_ON_NPM = ("1.28", "1.32")


def mixed_cases(folder: Path) -> Iterator[Case]:
    """These meet the exact passes, and each release's own optimizer."""
    for seed in range(RANDOM_GRAPHS):
        model, data = build_case(random_model, folder / f"random{seed}", seed=seed)
        feeds, rng = list(checks.feeds(data)), np.random.default_rng(seed)
        with open_bench(model, data, runtime_version=OLDEST, **EVERY_RECIPE) as bench:
            for precisions in ((), ("int8", "fp16"), ("int4",)):
                tuned = bench.write(random_plan(bench, rng, precisions))
                yield Case.of("random plans", model, tuned, feeds, folder)


def survey(folder: Path, build: str) -> bool:
    groups = {
        "": [*recipe_cases(folder / "newest"), *fusion_cases(folder, DECODERS)],
        f" for {OLDEST}": [
            *recipe_cases(folder / "oldest", runtime_version=OLDEST),
            *mixed_cases(folder),
        ],
    }
    releases = [each for each in RELEASES if build == "python" or each not in NOT_ON_NPM]
    wrong_in: dict[tuple[str, str], set[str]] = defaultdict(set)
    for release in releases:
        for suffix, cases in groups.items():
            for case, outputs in zip(cases, run_cases(install(release, build), cases), strict=True):
                wrong_in[case.name + suffix, case.stated] |= (
                    set() if case.is_right(outputs) else {release}
                )
    print("| Recipe or rewrite | Stated | Wrong or fails in |\n|---|---|---|")
    for (name, stated), wrong in wrong_in.items():
        print(f"| {name} | {stated} | {', '.join(sorted(wrong, key=release_order))} |")
    return all(
        release_order(release) < release_order(stated)
        for (_, stated), wrong in wrong_in.items()
        for release in wrong
    )


def judge_minilm(workload: Path, folder: Path) -> None:
    """Tunes the workload for the oldest release, and scores its test split in both builds."""
    original, batches = workload / "model.onnx", read_batches(workload / "test.npz", 8)
    job = {"metric": "cosine", "batch_size": 8, "threads": 1, "objective": "size"}
    result = narrowcast.tune(original, workload / "tune.npz", runtime_version=OLDEST, **job)
    (tuned,) = result.save(folder / "tuned.onnx")
    print(f"Size: {result.report.size.ratio:.3f}. {result.report.summary}")
    case = Case.of("minilm", original, tuned, [feed for feed, _ in batches], folder)
    shape = sum(len(feed["input_ids"]) for feed, _ in batches), -1
    for release in (OLDEST, "1.31"):
        for build in ("python", "web"):
            (outputs,) = run_cases(install(release, build), [case])
            pair = outputs.reshape(shape), case.expected.reshape(shape)
            loss = 1 - sample_scores("cosine", batches[0], *pair).mean()
            print(f"Loss in {build} {release}: {loss:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--web", action="store_true", help="run onnxruntime-web under Node.js")
    parser.add_argument("--minilm", type=Path, help="judge this workload instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.minilm:
            judge_minilm(options.minilm, Path(folder))
        elif not survey(Path(folder), "web" if options.web else "python"):
            sys.exit("a model is wrong in a release that it is stated to run in")


if __name__ == "__main__":
    main()
