"""A Python function as a metric."""

import inspect
import math
import threading
from collections.abc import Callable

import numpy as np

from narrowcast.errors import SpecError
from narrowcast.metrics.base import Array, Metric, Pair


class CustomMetric(Metric):
    """The mean of `function(output, fp32_output[, label])` over samples.

    The function sees one sample at a time, with its batch axis, and from one thread at a time.
    """

    has_unit = True

    def __init__(self, function: Callable[..., float], *, higher_is_better: bool = True) -> None:
        self._function, self._lock = function, threading.Lock()
        self.name = getattr(function, "__name__", type(function).__name__).strip("<>")
        self.higher_is_better = higher_is_better
        self.needs_labels = not _accepts(function, 2)
        self._takes_label = self.needs_labels or _names_label(function)
        if self.needs_labels and not _accepts(function, 3):
            raise SpecError(
                f"the metric {self.name} must take (output, fp32_output) or "
                "(output, fp32_output, label), and return one sample's score"
            )

    def terms(self, pair: Pair) -> Array:
        labels, count = pair.batch.labels, len(pair.fp32)
        scores = np.empty((count, 1))
        for sample in range(count):
            rows = slice(None) if count == 1 else slice(sample, sample + 1)
            tuned, fp32 = pair.as_run(pair.tuned), pair.as_run(pair.fp32)
            if count > 1:
                tuned, fp32 = tuned[rows], fp32[rows]
            label = None if labels is None else labels[rows]
            scores[sample] = score = self._call(tuned, fp32, label)
            if sample == 0 and score > 0 and self.higher_is_better and not self._takes_label:
                self._check_direction(fp32)
        return scores

    def score(self, terms: Array) -> float:
        return float(terms.mean())

    def _call(self, tuned: Array, fp32: Array, label: Array | None) -> float:
        arguments = [tuned.copy(), fp32.copy(), *([label] if self._takes_label else [])]
        with self._lock:
            returned = self._function(*arguments)
        values = np.asarray(returned)
        if values.size != 1 or values.dtype.kind not in "biuf" or not math.isfinite(values.item()):
            raise SpecError(
                f"the metric {self.name} returned {returned!r:.60}: "
                "return one finite number for the sample"
            )
        return float(values.item())

    def _check_direction(self, fp32: Array) -> None:
        """An error that is mistaken for a score would let every plan pass."""
        if self._call(fp32, fp32, None) == 0:
            raise SpecError(
                f"the metric {self.name} gives 0 for an unchanged output and more for a changed "
                "one, so it measures an error: pass higher_is_better=False and absolute=True"
            )


def _accepts(function: Callable[..., float], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        return count == 2
    return True


def _names_label(function: Callable[..., float]) -> bool:
    try:
        return list(inspect.signature(function).parameters)[2:3] in (["label"], ["labels"])
    except ValueError:
        return False
