"""Refuse a large model at once if this machine cannot hold what its job makes."""

import math
import shutil
from pathlib import Path

from narrowcast.data.dataset import Dataset
from narrowcast.errors import ResourceError
from narrowcast.errors.wording import bytes_text
from narrowcast.graph import weights
from narrowcast.graph.load import ModelSet
from narrowcast.graph.stored_tensors import stored_values
from narrowcast.measure.calibration import MOST_ROWS
from narrowcast.measure.reference import MOST_KEPT_BYTES
from narrowcast.runtime.memory import free_memory
from narrowcast.workloads.base import Workload
from narrowcast.workloads.decoder import Decoder

_LEAST_MEMORY = 2 * 10**9
_MEMORY_SHARE, _SCRATCH_SHARE = 0.25, 1.1
"""These are shares of the weights' size in fp32. Memory holds the model in 8 bits. The disk holds
the statistics, and the weights of two plans or of one and the result."""
_CHANNELS = 0.7
"""A transformer's inputs have about this many channels for each square root of a weight's size."""


def require_room(model: ModelSet, work_dir: Path, *, is_check: bool) -> None:
    """Judge by the model alone, before it is exported."""
    files = (file for name, file in model.checkpoint.items() if name.suffix == ".safetensors")
    count = stored_values(files).total() + sum(weights.mapped_sizes(model.models.values()))
    if not weights.are_many(count):
        return
    memory, has = _LEAST_MEMORY + _MEMORY_SHARE * 4 * count, free_memory()
    if has < memory:
        raise ResourceError(
            f"this model needs at least {bytes_text(memory)} of memory, and {bytes_text(has)} is "
            "free: stop other work, or use a larger machine",
            "memory",
        )
    export = 2 * model.size_bytes if model.checkpoint else 0  # with the copy for the cache
    _require_scratch(export + (0 if is_check else _SCRATCH_SHARE * 4 * count), work_dir)


def require_room_for_texts(
    model: ModelSet, workload: Workload, dataset: Dataset, work_dir: Path, *, is_check: bool
) -> None:
    """Add what grows with a language model's data: fp32's logits, and the sampled rows."""
    if not workload.is_large or not isinstance(workload, Decoder):
        return
    tokens = sum(map(dataset.length, range(len(dataset))))
    sizes = weights.mapped_sizes(model.models.values())
    words = (workload.logits.shape or [None])[-1]
    outputs = min(4 * tokens * words, MOST_KEPT_BYTES) if isinstance(words, int) else 0
    rows = min(tokens / 2, MOST_ROWS) * _CHANNELS * sum(map(math.sqrt, sizes))
    search = 0 if is_check else 4 * max(rows, _SCRATCH_SHARE * sum(sizes))  # one after the other
    _require_scratch(outputs + search, work_dir)


def _require_scratch(size: float, work_dir: Path) -> None:
    if (has := shutil.disk_usage(work_dir).free) < size:
        raise ResourceError(
            f"this job needs about {bytes_text(size)} of scratch space, and "
            f"{bytes_text(has)} is free in {work_dir.parent}: free some, or set TMPDIR (on a "
            "worker, --home) to a larger disk",
            "storage",
        )
