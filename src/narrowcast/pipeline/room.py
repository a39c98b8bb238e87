"""Refuse a large model at once if this machine cannot hold what its job makes."""

import shutil
from pathlib import Path

from narrowcast.errors import ResourceError
from narrowcast.errors.wording import bytes_text
from narrowcast.graph import weights
from narrowcast.graph.load import ModelSet
from narrowcast.graph.stored_tensors import stored_values
from narrowcast.runtime.memory import free_memory

_LEAST_MEMORY = 10**9
_MEMORY_SHARE, _SCRATCH_SHARE = 0.25, 1.5
"""These are shares of the weights' size in fp32. Memory holds the model in 8 bits. The disk holds
fp32's outputs, the calibration, the weights of about three plans and the result."""


def require_room(model: ModelSet, work_dir: Path, *, is_check: bool) -> None:
    if not weights.are_many(count := _weight_count(model)):
        return
    size = 4 * count
    memory, has = _LEAST_MEMORY + _MEMORY_SHARE * size, free_memory()
    if has < memory:
        raise ResourceError(
            f"this model needs at least {bytes_text(memory)} of memory, and {bytes_text(has)} is "
            "free: stop other work, or use a larger machine",
            "memory",
        )
    export = 2 * model.size_bytes if model.checkpoint else 0  # with the copy for the cache
    scratch = export + (0 if is_check else _SCRATCH_SHARE * size)
    if (has := shutil.disk_usage(work_dir).free) < scratch:
        raise ResourceError(
            f"this model needs about {bytes_text(scratch)} of scratch space, and "
            f"{bytes_text(has)} is free in {work_dir.parent}: free some, or set TMPDIR (on a "
            "worker, --home) to a larger disk",
            "storage",
        )


def _weight_count(model: ModelSet) -> int:
    files = (file for name, file in model.checkpoint.items() if name.suffix == ".safetensors")
    values = (value for each in model.models.values() for value in each.graph.initializers.values())
    return stored_values(files).total() + weights.fp32_bytes(v.const_value for v in values) // 4
