"""Compare the times of equivalent graphs, which a clock on a noisy machine cannot tell apart."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from narrowcast.backends.base import Backend
from narrowcast.data.batch import Batch
from narrowcast.measure.op_profiler import PER_NODE, KernelTimes
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.workloads.base import Workload

_RUNS = 3


class GraphTimes:
    """Time graphs as sums of shared kernel times, so that only the kernels that differ count."""

    def __init__(self, backend: Backend, workload: Workload, batch: Batch, folder: Path) -> None:
        self._workload, self._batch, self._kernels = workload, batch, KernelTimes()
        self._open = partial(backend.open_timed, profile=folder / "graph")
        self._idle = 1.0

    def kernels(self, files: ModelFiles) -> Counter[str]:
        """Run a model, and count its kernels by their signatures."""
        runner = Runner(files, self._workload, self._open)
        for _ in range(_RUNS):
            runner.probe(self._batch)
        runs = [run for graph in files.paths for run in runner.session(graph).kernels()]
        for run in runs:
            self._kernels.record(run)
            self._idle = min(self._idle, run.seconds)  # this is what the profiler itself adds
        return Counter(run.signature for run in runs)

    def seconds(self, kernels: Mapping[str, int]) -> float:
        own = {name: self._kernels[name] - self._idle + PER_NODE for name in kernels}
        return sum(own[name] * count for name, count in kernels.items()) / _RUNS
