"""Made-up inputs, for a model that comes without data."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.batch import Batch
from narrowcast.data.batching import chunks, member_name
from narrowcast.data.conversions import numpy_dtype
from narrowcast.data.implied import implied_inputs, is_implied
from narrowcast.errors import DataError
from narrowcast.graph.signature import TOKENS, MemberInfo, ModelInfo, ValueInfo, is_batch_symbol
from narrowcast.spec import Spec

SAMPLES_PER_MEMBER = 32
SEQUENCE_LENGTH = 32
IMAGE_SIDE = 224
_FEW_TOKENS = 100
"""Any vocabulary is larger than this."""
NOTE = (
    "No data was given, so the inputs are random, with free axes of "
    f"{SEQUENCE_LENGTH} ({IMAGE_SIDE} for images). They say little about accuracy on real data."
)


def check_generable(model: ModelInfo) -> None:
    for value in (value for member in model.members for value in member.inputs):
        unknown = value.shape is None and value.kind == "tensor"
        if not value.optional and (unknown or value.kind not in ("tensor", "sequence")):
            raise DataError(
                f'input "{value.name}" declares no tensor shape, so no values can be made up '
                "for it: give sample data"
            )


class GeneratedDataset:
    generated = True
    has_labels = False
    grouping = None
    notes = (NOTE,)

    def __init__(self, model: ModelInfo, spec: Spec) -> None:
        check_generable(model)
        self._model, self._seed = model, spec.seed

    def __len__(self) -> int:
        return SAMPLES_PER_MEMBER * len(self._model.members)

    def name(self, index: int) -> str:
        return f"generated {index}"

    def length(self, index: int) -> int:
        return SEQUENCE_LENGTH

    def member(self, index: int) -> str | None:
        return member_name(self._model, self._member(index))

    def batches(self, indexes: Sequence[int], batch_size: int) -> Iterator[Batch]:
        for member in self._model.members:
            own = [index for index in indexes if self._member(index) is member]
            has_tokens = any(value.name == TOKENS for value in member.inputs)
            implied = [value for value in member.inputs if has_tokens and is_implied(value)]
            drawn = [v for v in member.inputs if v not in implied and not v.optional]
            size = batch_size if all(map(_has_free_batch, drawn)) else 1
            for samples, rows in chunks(own, size, None):
                generators = [np.random.default_rng([self._seed, row]) for row in rows]
                feed = {value.name: _draw_batch(value, generators) for value in drawn}
                feed |= implied_inputs(implied, feed)
                yield Batch(feed, samples, member=member_name(self._model, member))

    def _member(self, index: int) -> MemberInfo:
        return self._model.members[index // SAMPLES_PER_MEMBER]


def _has_free_batch(value: ValueInfo) -> bool:
    if value.kind != "tensor" or not value.shape:
        return False
    return not isinstance(value.shape[value.batch_axis], int)


def _draw_batch(value: ValueInfo, generators: list[np.random.Generator]) -> Any:
    if value.kind == "sequence":
        return [_draw(value, generators[0]) for _ in range(2)]
    parts = [_draw(value, generator) for generator in generators]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=value.batch_axis)


def _draw(value: ValueInfo, generator: np.random.Generator) -> NDArray[Any]:
    shape = [_extent(value, axis) for axis in range(len(value.shape or ()))]
    dtype, name = numpy_dtype(value.dtype or "float32"), value.name.lower()
    if value.dtype == "string":
        return np.full(shape, "text", object)
    if "mask" in name or value.dtype == "bool":
        return np.ones(shape, dtype)
    if value.is_float:
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(dtype)
    if "len" in name:
        return np.ones(shape, dtype)
    is_token_ids = name in (TOKENS, "decoder_input_ids", "ids", "tokens", "token_ids")
    # Other integers index tables of unknown size, where only zero is sure to be valid.
    bound = 256 if value.dtype == "uint8" else _FEW_TOKENS if is_token_ids else 1
    return np.asarray(generator.integers(0, bound, shape)).astype(dtype)


def _extent(value: ValueInfo, axis: int) -> int:
    shape = value.shape or []
    if isinstance(dim := shape[axis], int):
        return dim
    if axis == value.batch_axis or is_batch_symbol(dim):
        return 1
    if len(shape) == 4:
        return 3 if axis == 1 and not isinstance(shape[3], int) else IMAGE_SIDE
    return SEQUENCE_LENGTH
