"""Make sure that an export computes what its checkpoint does, on the user's own samples."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from narrowcast.backends.faults import RUNTIME_FAULTS, explain_fault
from narrowcast.data.batch import Batch
from narrowcast.data.split import Split
from narrowcast.errors import ModelError
from narrowcast.errors.wording import shape_text
from narrowcast.export.exporter import Exporter
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles

_SAME = 1e-3
"""Two right computations in fp32 stay within this relative distance."""
_REMEDY = "export it to ONNX yourself"


class ExportCheck(NamedTuple):
    """Its result depends only on the store's scope."""


def check_export(exporter: Exporter, harness: Harness, graphs: ModelFiles) -> str:
    """Raise `ModelError` if the graphs differ from PyTorch. Return a note for the report."""
    shapes, distance = harness.store.anywhere.result(
        ExportCheck(), lambda: _compare(exporter, harness, graphs)
    )
    versions = "Transformers {transformers} and PyTorch {torch}".format(**exporter.versions)
    samples = "generated inputs" if harness.split.dataset.generated else "the samples"
    return (
        f"The checkpoint was exported with {versions}. On {samples}, at {shapes} "
        f"shape{'s' * (shapes > 1)}, the export is within {distance:.1g} of PyTorch."
    )


def _compare(exporter: Exporter, harness: Harness, graphs: ModelFiles) -> tuple[int, float]:
    runner, workload = harness.reference(graphs), harness.workload
    try:
        runs = [workload.in_one_pass(each, runner.run_graph) for each in _batches(harness.split)]
    except RUNTIME_FAULTS as error:
        raise ModelError(
            f"the exported model fails on the samples ({explain_fault(error)}): check that they "
            f"are prepared for this model, or {_REMEDY}"
        ) from None
    del runner
    shapes, worst = [next(iter(feed.values())).shape for feed, _ in runs], 0.0
    expected = exporter.run([feed for feed, _ in runs])
    for shape, (_, found), own in zip(shapes, runs, expected, strict=True):
        for name in found:
            if not (distance := _distance(found[name], own[name])) <= _SAME:
                raise ModelError(
                    f'the export is wrong: on an input of {shape_text(shape)}, its "{name}" is off '
                    f"by {distance:.2g} of PyTorch's, so {_REMEDY}"
                )
            worst = max(worst, distance)
    return len(set(shapes)), worst


def _batches(split: Split) -> Iterator[Batch]:
    """Yield the shortest sample, the longest, and a batch that pads the one to the other."""
    dataset = split.dataset
    order = sorted(range(len(dataset)), key=dataset.length)
    first, middle, last = order[0], order[len(order) // 2], order[-1]
    yield from dataset.batches([first, last], 1)
    for batch in dataset.batches(list(dict.fromkeys([first, middle, last])), 3):
        if batch.samples not in ((first,), (last,)):
            yield batch


def _distance(found: Any, expected: Any) -> float:
    if found.ndim == 3:
        expected = expected[:, -found.shape[1] :]
    if found.shape != expected.shape:
        return np.inf
    is_scored = found.any(-1, keepdims=True) if found.ndim == 3 and found.any() else True
    counts = np.isfinite(expected) & is_scored
    error, size = (np.linalg.norm(a[counts].astype(float)) for a in (found - expected, expected))
    return float(error / (size or 1))
