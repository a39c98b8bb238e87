"""The interface of a metric. Outputs stream past it; only a few terms per sample are kept."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.batch import Batch, Outputs
from narrowcast.graph.signature import MemberInfo, ValueInfo

Array = NDArray[Any]
TINY = 1e-30


class MismatchError(Exception):
    """A candidate's output has a NaN, an infinity or a shape that fp32's does not."""


@dataclass(frozen=True)
class Pair:
    """One output of a candidate and of fp32, for one batch.

    Both have the same shape and are finite. Axis 0 runs over `batch.samples`: a whole feed that
    is one sample gets a leading axis of 1. Padding that Narrowcast added is zero in both, and
    False in `valid`. So are positions that hold the same NaN or infinity in both.
    """

    tuned: Array
    fp32: Array
    batch: Batch
    valid: Array | None = None
    """Broadcasts against the outputs; None when every value counts."""
    declared: ValueInfo | None = None
    """What the model says about this output."""

    def as_run(self, array: Array) -> Array:
        """One of this pair's arrays with the axes that the model gave it."""
        return np.asarray(array[0]) if len(self.batch.samples) == 1 else array

    def moments(self) -> tuple[Array, Array, Array]:
        """Per sample ‖f‖², ‖d‖² and f·d, where f is fp32's output and d the error.

        Working on the error keeps float32 exact enough, which halves the time on large outputs.
        """
        shape = len(self.fp32), self.fp32[0].size
        for dtype in (np.result_type(self.fp32, np.float32), np.dtype(np.float64)):
            with np.errstate(over="ignore", invalid="ignore"):
                fp32 = self.fp32.reshape(shape).astype(dtype, copy=False)
                error = self.tuned.reshape(shape).astype(dtype, copy=False) - fp32
                products = np.vecdot(fp32, fp32), np.vecdot(error, error), np.vecdot(fp32, error)
            energy, squared_error, overlap = np.array(products, np.float64)
            if np.isfinite(products).all():
                break
        return energy, squared_error, overlap

    def flat(self) -> tuple[Array, Array]:
        """Both outputs as float64 [samples, values]."""
        shape = len(self.fp32), self.fp32[0].size
        return (
            self.tuned.reshape(shape).astype(np.float64),
            self.fp32.reshape(shape).astype(np.float64),
        )


class Metric(ABC):
    """A score over samples. A subclass gives `terms` and `score`; the rest has defaults."""

    name: str
    higher_is_better: bool = True
    needs_labels: bool = False
    reads_every_output: ClassVar[bool] = False
    """Without a named output: True takes the worst of all outputs, False reads the first."""
    reads_text: ClassVar[bool] = False
    """The score is of the text that a workload writes."""
    always_absolute: bool = False
    """fp32 scores 0, so the tolerance is a plain upper bound."""
    has_unit: ClassVar[bool] = False
    """An absolute tolerance is in a unit of this metric's own, which suits no other."""
    spans_buckets: ClassVar[bool] = False
    """It compares samples with each other, so each bucket is judged on all of them."""
    counts_labels: ClassVar[bool] = False
    """The score moves in jumps, so the search steers by `stand_in`."""
    is_proportion: ClassVar[bool] = False
    """`terms` start with [hits, tries] and the score is their ratio: score bounds apply."""
    drift_power: float = 1.0
    """The loss grows about as the mean drift to this power."""

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        """Why this metric cannot read `output`, as far as the signature tells."""
        return None

    def against_fp32(self) -> "Metric | None":
        """For data without labels: this metric with fp32's own output as the truth."""
        return None

    def with_classes(self, classes: Sequence[str]) -> "Metric":
        """Return this metric for a model whose classes have these names."""
        return self

    def reads(self, outputs: Sequence[str], named: str | None) -> Sequence[str]:
        """Those of a model's outputs that the score is about."""
        return [named] if named else outputs[: None if self.reads_every_output else 1]

    def own_pairs(
        self, tuned: Outputs, fp32: Outputs, batch: Batch, output: str | None
    ) -> dict[str, Pair] | None:
        """For a metric that reads several outputs together: see `Requirement.pairs`."""
        return None

    @abstractmethod
    def terms(self, pair: Pair) -> Array:
        """One row per sample, from which `score` can be computed for any subset of samples.

        fp32's own terms come from a pair that holds its output twice. Rows of uneven size go in
        an object array.
        """

    def together(self, terms: Array) -> Array:
        """Finish the terms of a metric that compares the samples with each other."""
        return terms

    @abstractmethod
    def score(self, terms: Array) -> float:
        """The metric over the samples whose rows are given."""

    def drift(self, pair: Pair) -> Array:
        """Per sample, a smooth distance from fp32 that is quadratic in small errors.

        Drifts caused by different ops add up, which lets the solver sum them.
        """
        energy, squared_error, _ = pair.moments()
        return squared_error / max(float(energy.mean()), TINY)

    def stand_in(self, terms: Array, fp32_terms: Array, drifts: Array) -> Array | None:
        """Per sample, a smooth estimate of the absolute loss, with less noise than the score."""
        return None

    def witnesses(self, fp32_terms: Array) -> Array:
        """Per sample, whether it holds anything that the score could lose."""
        return np.ones(len(fp32_terms), bool)


def uneven_terms(rows: Sequence[object]) -> Array:
    """An object array with one item per sample, whatever the items' shapes."""
    terms = np.empty(len(rows), object)
    for sample, row in enumerate(rows):
        terms[sample] = row
    return terms


def ratio_of_sums(terms: Array, *, empty: float) -> float:
    """Column 0 over column 1, each summed over the samples."""
    total, count = terms[:, :2].sum(0)
    return float(total / count) if count else empty
