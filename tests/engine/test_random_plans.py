"""Any plan on any graph gives a valid model that still computes about the same."""

import os
from collections import Counter

import numpy as np
import pytest

from tests.engine import checks
from tests.engine.applying import open_bench
from tests.engine.nets import build_case
from tests.engine.random_graphs import random_model

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", "16")))


def random_plan(bench, rng, precisions):
    plan = []
    for choices in bench.choices.values():
        fitting = [c for c in choices if (c.recipe.stored_as or c.recipe.precision) in precisions]
        usable = list(filter(bench.has_kernel, fitting))
        if usable and rng.random() < 0.8:
            plan.append(usable[rng.integers(len(usable))])
    return plan


def assert_runs_as_planned(tuned, plan):
    op_types = [choice.op.node.op_type for choice in plan if not choice.recipe.only_stores]
    planned, found = (
        Counter(each.replace("Gemm", "MatMul") for each in op_types),
        checks.integer_kernels(tuned),
    )
    assert found <= planned
    assert [found["Conv"], found["MatMul"]] == [planned["Conv"], planned["MatMul"]]


@pytest.mark.parametrize("seed", SEEDS)
def test_cpu_plans(seed, tmp_path):
    model, data = build_case(random_model, tmp_path, seed=seed)
    rng = np.random.default_rng(seed)
    with open_bench(model, data) as bench:
        for precisions, limit in [((), 1e-5), *[(("int8", "fp16"), 0.12)] * 2, (("int4",), 0.5)]:
            tuned = bench.write(plan := random_plan(bench, rng, precisions))
            checks.assert_valid_with_same_interface(model, tuned)
            assert checks.distance(model, tuned, data) < limit
            assert_runs_as_planned(tuned, plan)
            assert bench.departures(plan) == {}


@pytest.mark.parametrize("seed", SEEDS)
def test_gpu_plans(seed, tmp_path):
    model, data = build_case(random_model, tmp_path, samples=8, seed=1000 + seed)
    rng = np.random.default_rng(seed)
    with open_bench(model, data, target="tensorrt", keep_fp32_weights=seed % 4 == 0) as bench:
        for precisions, limit in [(("fp16",), 0.01), (("fp16", "bf16", "int8", "fp8"), 0.3)]:
            tuned = bench.write(random_plan(bench, rng, precisions))
            checks.assert_valid_with_same_interface(model, tuned)
            checks.assert_no_redundant_casts(tuned)
            few = list(checks.feeds(data))[:2]
            assert checks.distance(model, tuned, few, true_halves=True) < limit
