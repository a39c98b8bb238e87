"""Compare a plan with the graph that ONNX Runtime makes of its model."""

import re
from collections.abc import Sequence
from functools import partial

from narrowcast.graph.formulas import formula_of
from narrowcast.graph.quantized import is_quantized_kernel, quantized_as
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.recipes.lowering import Choice
from narrowcast.recipes.op_classes import class_of
from narrowcast.recipes.ops import Op
from narrowcast.runtime.profile import finish_profile
from narrowcast.targets.base import Precision

_RENAMED = re.compile(r"^fused |(_token_\d+|/\w+Fusion/?)+$")
"""The optimizer names a node after the one that it replaces, with such additions."""


def find_departures(
    harness: Harness, files: ModelFiles, ops: Sequence[Op], choices: Sequence[Choice]
) -> dict[str, Precision]:
    """Return the ops that run quantized against the plan, or that do not, with their precision."""
    if harness.runtime.emulated or harness.runtime.target.compiles_graph:
        return {}
    kernels, departures = _kernels(harness, files), dict[str, Precision]()
    planned = {choice.op: choice.recipe for choice in choices if not choice.offer.widens}
    for op in ops:
        came_narrow = quantized_as(op.node) or any(map(formula_of, op.constants.values()))
        recipe = planned.get(op)
        if op.name not in kernels or (recipe is None and came_narrow):
            continue
        is_quantized = any(map(is_quantized_kernel, kernels[op.name]))
        if recipe is None or recipe.only_stores or recipe.precision in ("fp16", "bf16"):
            departures |= {op.name: "int8"} if is_quantized else {}
        elif not is_quantized and class_of(op.node) == "low":
            departures[op.name] = "fp32"
    return departures


def _kernels(harness: Harness, files: ModelFiles) -> dict[str, set[str]]:
    """Run each subset's typical batch with default optimizations, and list each node's kernels."""
    opener = partial(harness.runtime.for_accuracy, profile=harness.work_dir / "kernels")
    kernels: dict[str, set[str]] = {}
    runner = Runner(files, harness.workload, opener)
    for subset in harness.split.subsets:
        for graph, feed, _ in runner.phases(harness.split.typical_batch(subset)):
            runner.run_draft(graph, feed)
    for graph in files.paths:
        for run in finish_profile(runner.session(graph)):
            kernels.setdefault(_RENAMED.sub("", run.node), set()).add(run.op_type)
    return kernels
