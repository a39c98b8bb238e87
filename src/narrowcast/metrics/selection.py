"""Parses `name` or `name[..., 4:]`: an output, or a slice of one."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from narrowcast.errors import SpecError
from narrowcast.errors.wording import did_you_mean, quoted, shape_text
from narrowcast.graph.signature import Dim
from narrowcast.metrics.base import Array

Index = int | slice | EllipsisType


@dataclass(frozen=True)
class Selection:
    text: str
    name: str
    index: tuple[Index, ...] = ()

    def take(self, array: Array) -> Array:
        if not self.index:
            return array
        self.check(array.shape)
        return np.asarray(array[self.index])

    def check(self, shape: Sequence[Dim]) -> None:
        """Raise `SpecError` unless the slice selects something from an output of this shape."""
        parts = list(self.index)
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + 1)
        if len(parts) > len(shape) or not all(map(_selects, parts, shape)):
            raise SpecError(
                f'"{self.text}" selects nothing from an output of {shape_text(shape)}: '
                "correct the slice"
            )


def _selects(part: Index, dim: Dim) -> bool:
    if isinstance(part, int):
        return not isinstance(dim, int) or -dim <= part < dim
    if not isinstance(part, slice) or part.step == 0:
        return False
    return not isinstance(dim, int) or dim == 0 or len(range(dim)[part]) > 0


def parse_selection(text: str, outputs: Collection[str]) -> Selection:
    if text in outputs:
        return Selection(text, text)
    name, bracket, rest = text.rpartition("[")
    if not bracket or name not in outputs:
        name = name or text
        raise SpecError(
            f'the model has no output "{name}"{did_you_mean(name, outputs)}: '
            f"choose from {quoted(outputs)}"
        )
    parts = [_parse_index(part.strip()) for part in rest.removesuffix("]").split(",")]
    if None in parts or not rest.endswith("]"):
        raise SpecError(f'"{text}" is no valid slice: write it as in NumPy, like "{name}[..., 4:]"')
    return Selection(text, name, tuple(part for part in parts if part is not None))


def _parse_index(text: str) -> Index | None:
    number = r"\s*(-?[0-9]{1,18})?\s*"
    if text == "...":
        return ...
    if text and re.fullmatch(number, text):
        return int(text)
    if match := re.fullmatch(f"{number}:{number}(?::{number})?", text):
        return slice(*(None if bound is None else int(bound) for bound in match.groups()))
    return None
