"""Run work on a few threads. ONNX Runtime and NumPy release the interpreter while they compute."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from narrowcast.runtime.machine import core_count

T = TypeVar("T")
R = TypeVar("R")
PARALLEL_TASKS = min(core_count(), 4)
"""Batches run side by side, which keeps the cores busy while Python scores outputs."""
CORES_PER_TASK = -(-core_count() // PARALLEL_TASKS)


def parallel_map(
    work: Callable[[T], R], items: Iterable[T], threads: int = PARALLEL_TASKS
) -> Iterator[R]:
    """Map `work` over `items` on threads, in order, with only a few items in memory at a time."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                try:
                    pending.append(pool.submit(copy_context().run, work, item))
                except RuntimeError as error:  # callers would take it for a fault of the model
                    raise MemoryError("a thread could not start") from error
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
