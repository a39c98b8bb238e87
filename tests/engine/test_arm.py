"""A result for the CPU keeps its loss on Arm, whose real kernels run here under QEMU."""

import functools

import numpy as np
import pytest

from narrowcast.recipes.registry import recipes_for
from narrowcast.targets import TARGETS
from tests.engine import releases
from tests.engine.nets import F32

CPUS = {"Graviton 3": "neoverse-v1", "Graviton 2": "neoverse-n1", "Raspberry Pi 4": "cortex-a72"}
WIDE = 1


def with_a_wide_channel(build):
    def widened(sampler, index):
        value = np.array(sampler(index))
        if value.dtype == np.float32 and value.ndim > 1:
            np.moveaxis(value, 1 if value.ndim == 4 else -1, 0)[WIDE] *= 100
        return value

    @functools.wraps(build)
    def adapted(n):
        build(n)
        n.samplers = {name: functools.partial(widened, own) for name, own in n.samplers.items()}

    return adapted


def deaf_to_its_wide_channel(n):
    """Its result shows what a kernel leaves of the other channels. One row takes other kernels."""
    x = n.input("x", F32, ["batch", 512], lambda i: n.normal(1 + i % 2 * 16, 512))
    weight = n.normal(512, 64, scale=0.05)
    weight[WIDE] = 0
    n.output(n.op("Add", n.op("MatMul", x, n.const(weight)), n.bias(64), out="y"), ["batch", 64])


@pytest.mark.arm
def test_every_recipe_and_fusion_keeps_its_loss_on_arm(tmp_path):
    builds = map(with_a_wide_channel, (deaf_to_its_wide_channel, *releases.RECIPE_MODELS))
    cases = [
        *releases.recipe_cases(tmp_path, builds, batch_size=1),
        *releases.fusion_cases(tmp_path, 3, with_a_wide_channel),
    ]
    cpu = TARGETS["cpu"]
    missing = {*(recipe.name for recipe in recipes_for(cpu)), *cpu.fusions}
    assert missing - {case.name for case in cases} == {"widened to fp32"}  # it adds no kernel
    for machine, name in CPUS.items():
        outcomes = zip(cases, releases.run_cases(tmp_path / f"arm-{name}", cases), strict=True)
        worse = [case.name for case, outputs in outcomes if not case.is_right(outputs, slack=1.1)]
        assert worse == [], machine
