"""Keep a job's memory near the size of the one model that it is running."""

import gc
from pathlib import Path

import psutil

LARGE_MODEL_BYTES = 2**24
"""Below this size, saving memory costs more time than it is worth."""


def free_memory() -> int:
    """Return the bytes that this process could come to hold, within a container's limit."""
    free = int(psutil.virtual_memory().available + psutil.Process().memory_info().rss)
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no cgroup, or "max"
        return free


def release_memory() -> None:
    """Free the graphs and sessions that only cycles keep, and hand their pages back."""
    gc.collect()
    return_pages()


def return_pages() -> None:
    """Hand the heap's free pages back to the system."""
    psutil.heap_trim()
