"""Hold what recipes know about a job, and the work that they share between candidates."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import onnx_ir as ir

from narrowcast.graph.network import Network
from narrowcast.graph.requires import why_too_new
from narrowcast.graph.walk import opset_of
from narrowcast.graph.weights import Array
from narrowcast.recipes.calibration import Calibration
from narrowcast.recipes.maths.inputs import InputStats
from narrowcast.recipes.maths.rounding import Grid, Rounded, blank, round_matrix, sample_columns
from narrowcast.recipes.ops import Op, Product, Weight
from narrowcast.targets.base import Target

T = TypeVar("T")
Tensors = tuple[ir.TensorProtocol, ...]


class Memo:
    """Compute each value once, also when several threads ask for it together."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = make()
        return cast("T", self._values[key])

    def forget(self, key: Hashable) -> None:
        self._values.pop(key, None)


@dataclass(frozen=True)
class Context:
    network: Network
    ops: Sequence[Op]
    target: Target
    can_raise: Callable[[str, int], bool]
    """This tells whether a member still works at a given later opset."""
    calibration: Calibration = field(default_factory=Calibration)
    full_range_int8: bool = False
    keep_fp32_weights: bool = False
    runtime_version: str | None = None
    sums_are_real: bool = True
    """Trials show the error of long sums in half precision."""
    single_samples: bool = False
    """Every deployed batch is one sample."""
    draft: bool = False
    """If this is True, weights are left blank, since the model is only to be timed."""
    memo: Memo = field(default_factory=Memo)
    lowered: set[str] = field(default_factory=set)
    """These are the keys of the weights that plans and probes have stored."""

    @property
    def int8_grid(self) -> Grid:
        """Return the int8 weight grid, cut to 7 bits where sums may saturate (without VNNI)."""
        limit = 64 if self.target.quantizers.saturates and not self.full_range_int8 else 127
        return Grid(-limit, limit)

    def opset(self, op: Op) -> int:
        return opset_of(self.network.models[op.member])

    def reaches(self, op: Op, opset: int) -> bool:
        return opset <= self.opset(op) or self.can_raise(op.member, opset)

    def lacks(self, *features: str) -> str | None:
        """Return why the job's oldest runtime cannot run these features, or None if it can."""
        return why_too_new(features, self.target, self.runtime_version)

    def stats(self, product: Product | None) -> InputStats | None:
        return None if product is None else self.calibration.input_stats(product.rows_key)

    def readers(self, product: Product) -> list[Product]:
        """Return all products that read the same input rows, this one included."""
        return self._products_by("rows", lambda each: each.rows_key)[product.rows_key]

    def users(self, weight: Weight) -> list[Product]:
        """Return the products that use a weight in this layout."""
        return self._products_by("weight", lambda each: each.weight.key).get(weight.key, [])

    def calibrator(self, weight: Weight) -> Product | None:
        return next((product for product in self.users(weight) if self.stats(product)), None)

    def columns(self, weight: Weight) -> Array:
        """Return a sample of the weight's columns that is enough to estimate errors."""

        def sample() -> Array:
            product = self.calibrator(weight)
            stats = self.stats(product) if product and product.window is None else None
            return sample_columns(weight.matrix(), None if stats is None else stats.peaks)

        return self.memo.get("columns", Memo).get(weight.key, sample)

    def reader_columns(self, product: Product) -> list[Array]:
        weights = {reader.weight.key: reader.weight for reader in self.readers(product)}
        return list(map(self.columns, weights.values()))

    def round(
        self,
        weight: Weight,
        grid: Grid,
        product: Product | None,
        outputs: Array | None = None,
        **further: Array | None,
    ) -> Rounded:
        """Round a weight or some `outputs`, with error compensation if `product` is calibrated."""
        if self.draft:
            return blank(
                weight.shape if outputs is None else (*weight.shape[:2], len(outputs)), grid
            )
        matrix = weight.matrix() if outputs is None else weight.matrix()[..., outputs]
        if product is None or (stats := self.stats(product)) is None:
            return round_matrix(matrix, grid, stats=None, feedback=None, **further)
        feedback = self.calibration.feedback(product.rows_key)
        return round_matrix(matrix, grid, stats=stats, feedback=feedback, **further)

    def store(
        self, key: str, make: Callable[[], Sequence[Array | ir.TensorProtocol]], form: str = ""
    ) -> Tensors:
        """Compute tensors once per key and form, and keep them on disk for all candidates."""

        def keep() -> Tensors:
            add = self._keep_draft if self.draft else self.network.weights.part(key).add
            return tuple(map(add, make()))

        return self.memo.get((key, self.draft), Memo).get(form, keep)

    def keep_only(self, keys: set[str]) -> None:
        """Free the disk that a large model's other weights take, until they are computed again."""
        for key in self.lowered - keys:
            self.lowered.remove(key)
            self.memo.forget((key, False))
            self.network.weights.drop(key)

    def free_samples(self) -> None:
        """Make room for a large model. The samples are read again if they are needed."""
        if self.network.weights.borrows:
            self.calibration.input_stats.cache_clear()
            self.memo.forget("columns")

    def _keep_draft(self, array: Array | ir.TensorProtocol) -> ir.TensorProtocol:
        add = functools.partial(self.network.weights.add, array)
        is_blank = array.nbytes <= array.size
        return self.memo.get(("blank", *array.shape, array.dtype), add) if is_blank else add()

    def _products_by(self, name: str, key: Callable[[Product], str]) -> dict[str, list[Product]]:
        def group() -> dict[str, list[Product]]:
            groups: dict[str, list[Product]] = {}
            for product in filter(None, (op.product for op in self.ops)):
                groups.setdefault(key(product), []).append(product)
            return groups

        return self.memo.get(("products", name), group)
