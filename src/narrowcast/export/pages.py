"""Keep a mapped checkpoint out of the process's memory, apart from the weights in use."""

import ctypes
import mmap
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

import psutil

_SECONDS = 0.05


def keep_unmapped(weights: Iterable[Any]) -> None:
    """From now on, unmap the pages of these tensors once read. Nothing may write to them.

    PyTorch would hold each page of the checkpoint that it has touched. The pages stay in the
    system's file cache, from which a later read maps them again.
    """
    if sys.platform != "linux":
        return
    unchanged = [
        range(*(int(end, 16) for end in region.addr.split("-")))
        for region in psutil.Process().memory_maps(grouped=False)
        if region.path.startswith("/") and not region.anonymous and not region.swap
    ]
    mapped = [
        tensor
        for tensor in weights
        if tensor.is_contiguous() and any(tensor.data_ptr() in region for region in unchanged)
    ]
    threading.Thread(target=_unmap_forever, args=(mapped,), daemon=True).start()


def _unmap_forever(tensors: Sequence[Any]) -> None:
    """Holding the tensors keeps their addresses from being given to anything else."""
    advise, page = ctypes.CDLL(None).madvise, mmap.PAGESIZE
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    spans = [(t.data_ptr() + -t.data_ptr() % page, (t.nbytes // page - 1) * page) for t in tensors]
    while True:
        time.sleep(_SECONDS)
        for start, length in spans:
            advise(start, length, mmap.MADV_DONTNEED)
