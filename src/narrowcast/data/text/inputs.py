"""Recognises the inputs of a model that reads tokens, and fills them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.batch import Feed
from narrowcast.data.batching import fixed_batch_size
from narrowcast.data.conversions import convert
from narrowcast.data.implied import implied_inputs, is_implied
from narrowcast.errors import DataError
from narrowcast.errors.wording import shape_text
from narrowcast.graph.signature import TOKENS, MemberInfo, ValueInfo

_ID_NAMES = (TOKENS, "input_word_ids", "token_ids", "tokens", "ids")
_MASK_NAMES = ("attention_mask", "input_mask", "mask")
_TYPE_NAMES = ("token_type_ids", "segment_ids", "input_type_ids")


@dataclass(frozen=True)
class TokenInputs:
    member: MemberInfo
    ids: ValueInfo
    mask: ValueInfo | None
    types: ValueInfo | None
    implied: Sequence[ValueInfo]

    @property
    def fixed_length(self) -> int | None:
        length = (self.ids.shape or [None, None])[1 - self.ids.batch_axis]
        return length if isinstance(length, int) else None

    @property
    def fixed_batch(self) -> int | None:
        return fixed_batch_size([self.ids])

    def feed(self, encoded: Sequence[NDArray[Any]], pad_id: int) -> tuple[Feed, NDArray[Any]]:
        """The feed for rows that are padded on the right, and which of its tokens are real."""
        lengths = np.array([each.shape[1] for each in encoded])
        real = np.arange(self.fixed_length or lengths.max()) < lengths[:, None]
        ids, types = np.full(real.shape, pad_id), np.zeros(real.shape, np.int64)
        ids[real], types[real] = np.concatenate(encoded, axis=1)
        given = ((self.ids, ids), (self.mask, real), (self.types, types))
        feed = {
            value.name: convert(array.T if value.batch_axis else array, value)
            for value, array in given
            if value is not None
        }
        return feed | implied_inputs(self.implied, {TOKENS: ids}), real


def find_ids(member: MemberInfo, *, by_name_only: bool = False) -> ValueInfo | None:
    """The input that takes token ids: by its name, or as the first matrix of integers."""
    if (named := _named(member, _ID_NAMES)) is not None or by_name_only:
        return named
    matrices = (
        v for v in member.inputs if len(v.shape or ()) == 2 and v.dtype in ("int32", "int64")
    )
    return next(matrices, None)


def find_mask(member: MemberInfo) -> ValueInfo | None:
    return _named(member, _MASK_NAMES)


def find_token_inputs(member: MemberInfo) -> TokenInputs:
    ids = find_ids(member)
    if ids is None or (ids.shape is not None and len(ids.shape) != 2):
        raise DataError(
            f'the model has no input for token ids, such as "{TOKENS}" [batch, length], so text '
            "cannot feed it: give arrays instead"
        )
    mask, types = find_mask(member), _named(member, _TYPE_NAMES)
    others = [value for value in member.inputs if value not in (ids, mask, types)]
    unfilled = [value for value in others if not value.optional and not is_implied(value)]
    unfilled += [
        value for value in (mask, types) if value and value.shape and len(value.shape) != 2
    ]
    if unfilled:
        raise DataError(
            f'input "{unfilled[0].name}" {shape_text(unfilled[0].shape)} does not follow from '
            "the text: give arrays for all of the model's inputs instead"
        )
    return TokenInputs(member, ids, mask, types, [value for value in others if is_implied(value)])


def _named(member: MemberInfo, names: Sequence[str]) -> ValueInfo | None:
    by_name = {value.name.casefold().removesuffix(":0"): value for value in member.inputs}
    return next((by_name[name] for name in names if name in by_name), None)
