"""Compare a plan with the graph that the backend makes of its model."""

import re
from collections.abc import Sequence
from functools import partial

from narrowcast.graph.formulas import formula_of
from narrowcast.graph.quantized import quantized_as
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import Op
from narrowcast.targets.base import Precision

_RENAMED = re.compile(r"^fused |(_token_\d+|/\w+Fusion/?|/Dequantization\w+|/Add)+$")
"""The optimizer names a node after the one that it replaces, with such additions."""


def find_departures(
    harness: Harness, files: ModelFiles, ops: Sequence[Op], choices: Sequence[Choice]
) -> dict[str, Precision]:
    """Return the ops that run quantized against the plan, or that do not, with their precision."""
    if not harness.backend.steering.runs_target or harness.backend.target.compiles_graph:
        return {}
    kernels, departures = _kernels(harness, files), dict[str, Precision]()
    planned = {choice.op: choice.recipe for choice in choices if not choice.offer.widens}
    for op in ops:
        came_narrow = quantized_as(op.node) or any(map(formula_of, op.constants.values()))
        recipe, is_heavy = planned.get(op), class_of(op.node) == "low"
        if op.name not in kernels or (recipe is None and came_narrow):
            continue
        if recipe is None or recipe.only_stores or recipe.precision in ("fp16", "bf16"):
            is_own = is_heavy or harness.backend.target.quantizers.rounds_between
            departures |= {op.name: "int8"} if kernels[op.name] and is_own else {}
        elif is_heavy and recipe.computes_low and not recipe.activations and not kernels[op.name]:
            departures[op.name] = "fp32"
    return departures


def _kernels(harness: Harness, files: ModelFiles) -> dict[str, bool]:
    """Run each subset's typical batch as deployed, and say which nodes run quantized."""
    opener = partial(harness.backend.open, profile=harness.work_dir / "kernels")
    kernels: dict[str, bool] = {}
    runner = Runner(files, harness.workload, opener)
    for subset in harness.split.subsets:
        for graph, feed, _ in runner.phases(harness.split.typical_batch(subset)):
            runner.run_draft(graph, feed)
    for graph in files.paths:
        for run in runner.session(graph).kernels():
            node = _RENAMED.sub("", run.node)
            kernels[node] = kernels.get(node, False) or run.is_quantized
    return kernels
