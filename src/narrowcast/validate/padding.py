"""Make sure that a sample at fixed shapes has the answer that it has by itself."""

from typing import Any

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.errors import DataError
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles

_SAMPLES, _SAME = 4, 1e-2
"""So many of the shortest samples are tried. Rounding, also in fp16, stays below this distance."""


def require_harmless_padding(harness: Harness, original: ModelFiles) -> None:
    """The verdict compares two padded runs, and so could not see what padding itself changes."""
    if harness.workload.random_graphs:
        return
    dataset, runner, (graph,) = harness.split.dataset, harness.reference(original), original.paths
    for index in sorted(range(len(dataset)), key=dataset.length)[:_SAMPLES]:
        (batch,) = dataset.batches([index], 1)
        if batch.unpadded is None:
            continue
        try:
            alone = runner.run_graph(graph, batch.unpadded)
        except RUNTIME_FAULTS:  # the job's first run will name this fault
            continue
        try:
            padded = runner.run_graph(graph, batch.feed)
        except RUNTIME_FAULTS as error:
            raise DataError(
                f"the original model fails at the fixed shapes ({explain_fault(error)}): give a "
                "smaller --shape"
            ) from None
        for name in (name for name in alone if not _starts_with(padded[name], alone[name])):
            raise DataError(
                f'output "{name}" changes when a sample is padded to the fixed shapes, so the '
                "model would answer wrongly: export it so that it follows its mask, or give "
                "samples that already have those shapes"
            )


def _starts_with(padded: Any, alone: Any) -> bool:
    if not isinstance(alone, np.ndarray) or alone.dtype.kind != "f":
        return True
    start = padded[tuple(map(slice, alone.shape))]
    if start.shape != alone.shape:
        return False
    found, expected = (each[np.isfinite(alone)].astype(float) for each in (start, alone))
    return bool(np.linalg.norm(found - expected) <= _SAME * np.linalg.norm(expected))
