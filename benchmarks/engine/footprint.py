"""Measures the memory of several processes together, such as a job and its exporter."""

from contextlib import suppress

import psutil


def resident_bytes(parent: int | None = None) -> int:
    """What all descendants of a process hold now."""
    total = 0
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):  # it has just ended
            total += process.memory_info().rss
    return total
