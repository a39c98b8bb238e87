"""Pair a model's outputs with the inputs that they come back as, and make the first state."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.batch import Feed
from narrowcast.data.conversions import numpy_dtype
from narrowcast.errors import DataError, SpecError
from narrowcast.errors.wording import did_you_mean, quoted, shape_text
from narrowcast.graph.signature import MemberInfo, ModelInfo, ValueInfo, is_batch_symbol
from narrowcast.spec import Spec

Pairs = dict[str, ValueInfo]
"""The keys are outputs' names, and the values are the inputs that they come back as."""
_LATER = {"new", "next", "updated"}
_EARLIER = {"prev", "previous", "old", "init", "initial"}
_GOING_OUT = {"out", "output", "outputs", "o", "n", "final", "last"}
_COMING_IN = {"in", "input", "inputs", "i"}
_STATE_WORD = re.compile(
    r".*(state|cache|hidden|memory|buffer|carry).*|h|c|hx|cx|cell|mem|rec|r", re.IGNORECASE
)
_LENGTH_WORD = re.compile(r"len|time|seq|cache|past|frame|step|^t[0-9]?$", re.IGNORECASE)


def find_state(model: ModelInfo, spec: Spec) -> dict[str, Pairs]:
    """Return each member's pairs: those that the user named, and those with usual names."""
    if spec.state == "none":
        return {member.name: {} for member in model.members}
    for output, name in spec.state.items():
        _check_pair(model, output, name, spec.state)
    return {member.name: _pairs(member, spec.state) for member in model.members}


def _pairs(member: MemberInfo, named: Mapping[str, str]) -> Pairs:
    inputs = {value.name: value for value in (*member.inputs, *member.defaults)}
    outputs = {value.name: value for value in member.outputs}
    given = {out: inputs[name] for out, name in named.items() if out in outputs and name in inputs}
    pairs = dict(given)
    for output in (value for value in member.outputs if value.name not in given):
        free = [value for value in member.inputs if value not in pairs.values()]
        found = [v for v in free if _is_usual_pair(output.name, v.name) and _can_feed(output, v)]
        if len(found) == 1:
            pairs[output.name] = found[0]
    # With no input left for the steps, the likeness of the names is no sign of a stream.
    return pairs if any(value not in pairs.values() for value in member.inputs) else given


def _is_usual_pair(output: str, name: str) -> bool:
    after, before = _words(output), _words(name)
    if before[:1] == ["past"]:  # a key/value cache makes a decoder
        return False
    stem = [word for word in before if word not in _EARLIER]
    if after != before and [word for word in after if word not in _LATER] == stem:
        return True
    # "audio_in" and "audio_out" are no pair, so these weaker signs need a word for state.
    stem = [word for word in stem if word not in _COMING_IN]
    if not any(map(_STATE_WORD.fullmatch, stem)) or stem[:2] == ["hidden", "states"]:
        return False  # "hidden_states" pass between a transformer's layers
    left = [word for word in after if word not in _LATER | _GOING_OUT]
    if stem in (["h", "0"], ["c", "0"]) and left == [stem[0], "1"]:
        return True
    return left == stem or (stem[-1] in ("0", "1") and left == stem[:-1])


def _words(name: str) -> list[str]:
    """Split a name at its separators, digits and capitals, and "hn" into its two letters."""
    name = re.sub(r"(?<![a-z])([hc])([no])(?![a-z])", r"\1_\2", name)
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", name)]


def _can_feed(output: ValueInfo, value: ValueInfo) -> bool:
    if output.kind != value.kind or output.dtype != value.dtype:
        return False
    if output.shape is None or value.shape is None:
        return True
    return len(output.shape) == len(value.shape) and all(
        made == taken or not (isinstance(made, int) and isinstance(taken, int))
        for made, taken in zip(output.shape, value.shape, strict=True)
    )


def _check_pair(model: ModelInfo, output: str, name: str, named: Mapping[str, str]) -> None:
    faults = []
    for member in model.members:
        outputs = {value.name: value for value in member.outputs}
        inputs = {value.name: value for value in (*member.inputs, *member.defaults)}
        if output not in outputs and output in inputs and name in outputs:
            fault = f"the output comes first, as in {name}={output}"
        elif output not in outputs:
            fault = f'there is no output "{output}"{did_you_mean(output, outputs)}'
        elif name not in inputs:
            fault = f'there is no input "{name}"{did_you_mean(name, inputs)}'
        elif not _can_feed(outputs[output], inputs[name]):
            fault = f'"{output}" is {_type(outputs[output])} but "{name}" is {_type(inputs[name])}'
        elif list(named.values()).count(name) > 1:
            fault = f'"{name}" can take only one output'
        else:
            return
        takes = quoted(value.name for value in member.inputs)
        faults.append(
            f"{fault}. {member.name} has the inputs {takes} and outputs {quoted(outputs)}"
        )
    raise SpecError(f"the state {output}={name} cannot be fed back: {'; '.join(faults[:3])}")


def _type(value: ValueInfo) -> str:
    return f"{value.dtype} {shape_text(value.shape)}"


def zero_state(value: ValueInfo, member: MemberInfo, feed: Feed) -> NDArray[Any]:
    """Return zeros with as many rows as the step's `feed`. A cache that grows starts empty."""
    fed = [(each, np.shape(feed[each.name])) for each in member.inputs if each.name in feed]
    rows = next((shape[each.batch_axis] for each, shape in fed if len(shape) > 1), 1)
    sizes = {
        dim: size
        for each, shape in fed
        for dim, size in zip(each.shape or (), shape, strict=False)
        if isinstance(dim, str)
    }
    dims = value.shape or []
    unnamed = [d for d in dims if not isinstance(d, int) and not _LENGTH_WORD.search(d or "")]

    def extent(dim: int | str | None) -> int | None:
        if isinstance(dim, int):
            return dim
        if dim not in unnamed and not is_batch_symbol(dim):
            return 0
        return sizes.get(dim or "", rows if is_batch_symbol(dim) or len(unnamed) == 1 else None)

    shape = [size for size in map(extent, dims) if size is not None]
    if value.kind != "tensor" or value.shape is None or len(shape) < len(dims):
        raise DataError(
            f'the state "{value.name}" is declared as {shape_text(value.shape)}, which leaves its '
            f'first size open: add an array "{value.name}" to each sample'
        )
    return np.zeros(shape, numpy_dtype(value.dtype or "float32"))
