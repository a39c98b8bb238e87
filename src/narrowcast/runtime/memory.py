"""Keep a job's memory near the size of the one model that it is running."""

import gc

import psutil

LARGE_MODEL_BYTES = 2**24
"""Below this size, saving memory costs more time than it is worth."""


def release_memory() -> None:
    """Free the graphs and sessions that only cycles keep, and hand their pages back."""
    gc.collect()
    return_pages()


def return_pages() -> None:
    """Hand the heap's free pages back to the system."""
    psutil.heap_trim()
