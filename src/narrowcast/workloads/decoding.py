"""Run a decoder step by step, and carry its key/value cache between the steps."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.batch import Feed
from narrowcast.data.conversions import numpy_dtype
from narrowcast.data.implied import MASK
from narrowcast.errors import ModelError
from narrowcast.graph.signature import (
    LOGITS,
    TOKENS,
    MemberInfo,
    ModelConfig,
    ValueInfo,
    is_batch_symbol,
)
from narrowcast.workloads.base import Phase, RunGraph

Array = NDArray[Any]
_PAST = re.compile(r"^past(_key_values)?(?=[._]|$)")
_LENGTH = re.compile(r"past|seq|len", re.IGNORECASE)
POSITIONS, _BRANCH = "position_ids", "use_cache_branch"
_FOLLOW_FROM_TOKENS = MASK, f"decoder_{MASK}", POSITIONS, "cache_position", _BRANCH


@dataclass(frozen=True)
class DecoderGraphs:
    """These graphs run the prompt and the later steps. A merged decoder is both."""

    first: MemberInfo
    later: MemberInfo
    presents: dict[str, str]
    """This maps each input of the cache to the output that fills it."""
    head_size: int | None

    @classmethod
    def find(cls, members: Sequence[MemberInfo], config: ModelConfig) -> Self | None:
        """Return None unless the members are a decoder with a cache, or an unmerged pair."""
        with_past = [member for member in members if _pasts(member)]
        if len(with_past) != 1 or len(members) > 2:
            return None
        (later,) = with_past
        first = next((member for member in members if member is not later), later)
        made = {value.name for value in first.outputs}
        presents = {value.name: _present_of(value.name, made) for value in _pasts(later)}
        shape = next((value.shape for value in first.inputs if value.name == TOKENS), None) or ()
        is_free = len(shape) == 2 and not isinstance(shape[1], int)
        can_be_empty = any(_length_axis(value) is not None for value in _pasts(later))
        if is_free and can_be_empty and LOGITS in made and all(presents.values()):
            return cls(first, later, presents, config.head_size)
        return None

    @property
    def is_merged(self) -> bool:
        return any(value.name == _BRANCH for value in self.first.inputs)

    @property
    def further_inputs(self) -> list[ValueInfo]:
        """Return the inputs that follow neither from the tokens nor from earlier steps."""
        known = {TOKENS, *_FOLLOW_FROM_TOKENS, *self.presents}
        return [value for value in self.first.inputs if value.name not in known]

    def empty_cache(self, rows: int) -> Feed:
        return {v.name: np.zeros(self._empty_shape(v, rows)) for v in _pasts(self.first)}

    def _empty_shape(self, value: ValueInfo, rows: int) -> list[int]:
        length, shape = _length_axis(value), []
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, int):
                shape.append(dim)
            elif axis == length:
                shape.append(0)
            elif axis == value.batch_axis:
                shape.append(rows)
            elif self.head_size is not None:
                shape.append(self.head_size)
            else:
                raise ModelError(
                    f'the size of axis "{dim}" of input "{value.name}" is unknown: give the '
                    "model's whole folder, with its config.json or genai_config.json"
                )
        return shape


@dataclass(frozen=True)
class Decoding:
    """A decoding is the state of a batch of texts. Each step returns a new one."""

    graphs: DecoderGraphs
    run_graph: RunGraph
    constants: Feed = field(default_factory=dict)
    """These inputs are the same at each step, such as the encoder's output."""
    suppressed: Callable[[int], Sequence[int]] = lambda length: ()
    """This gives the tokens that may not follow a text of that length."""
    cache: Feed = field(default_factory=dict)
    mask: Array | None = None
    """This is [rows, tokens so far] and 0 at padding, or None before the prompt."""
    logits: Array = field(default_factory=lambda: np.empty(0))
    """These are the logits of the tokens of the last run."""

    def after(self, ids: Array, mask: Array | None = None) -> Self:
        """Run the next tokens, which are [rows, count]."""
        graph, feed, _ = self.phase(ids, mask)
        outputs = self.run_graph(graph, feed)
        # The cache of the encoder's keys is filled once: later runs give nothing, or a dummy.
        cache = {
            past: self.cache[past] if ".encoder." in past and self.cache else outputs[present]
            for past, present in self.graphs.presents.items()
        }
        return replace(self, cache=cache, mask=self._mask_with(ids, mask), logits=outputs[LOGITS])

    def phase(self, ids: Array, mask: Array | None = None, *, repeats: float = 1) -> Phase:
        """Return the run that `after` makes."""
        is_first, whole = self.mask is None, self._mask_with(ids, mask)
        member, past = self.graphs.first if is_first else self.graphs.later, -ids.shape[1]
        follow = (
            whole,
            whole,
            np.maximum(whole.cumsum(1) - 1, 0)[:, past:],
            np.arange(whole.shape[1])[past:],
            np.array([not is_first]),
        )
        offered = {
            TOKENS: ids,
            **dict(zip(_FOLLOW_FROM_TOKENS, follow, strict=True)),
            **(self.graphs.empty_cache(len(ids)) if is_first else self.cache),
            **self.constants,
        }
        feed = {
            value.name: np.ascontiguousarray(offered[value.name], numpy_dtype(value.dtype or "f"))
            for value in member.inputs
            if value.name in offered
        }
        return Phase(member.name, feed, repeats)

    @property
    def likeliest(self) -> Array:
        """Return each row's greedy next token, as [rows, 1]."""
        assert self.mask is not None
        scores = self.logits[:, -1:].copy()
        scores[
            ..., [n for n in self.suppressed(self.mask.shape[1]) if n < scores.shape[-1]]
        ] = -np.inf
        return np.asarray(scores.argmax(-1))

    def write(self, ends: Collection[int], most: int, written: Array | None = None) -> Array:
        """Generate greedily until each row has an end token, which it then repeats, or `most`.

        `written` holds the new tokens that this decoding has run already.
        """
        state, tokens = self, np.empty((len(self.logits), 0), int) if written is None else written
        while True:
            last = tokens[:, -1:]
            ended = np.isin(last, list(ends)).any(1, keepdims=True)
            following = np.where(ended, last, state.likeliest) if ended.any() else state.likeliest
            tokens = np.hstack([tokens, following])
            if tokens.shape[1] >= most or np.isin(following, list(ends)).all():
                return tokens
            state = state.after(following)

    def _mask_with(self, ids: Array, mask: Array | None) -> Array:
        new = np.ones(ids.shape, np.int64) if mask is None else mask.astype(np.int64)
        return new if self.mask is None else np.hstack([self.mask, new])


def _pasts(member: MemberInfo) -> list[ValueInfo]:
    return [value for value in member.inputs if _PAST.match(value.name)]


def _present_of(past: str, outputs: Collection[str]) -> str:
    names = _PAST.sub("present", past), past.replace("past", "present", 1)
    return next((name for name in names if name in outputs), "")


def _length_axis(value: ValueInfo) -> int | None:
    """Return the axis that grows. GenAI's graphs leave the size of a head free as well."""
    free = {
        axis: str(dim)
        for axis, dim in enumerate(value.shape or ())
        if not isinstance(dim, int) and not is_batch_symbol(dim) and axis != value.batch_axis
    }
    return next(
        (axis for axis, dim in free.items() if _LENGTH.search(dim)), min(free, default=None)
    )
