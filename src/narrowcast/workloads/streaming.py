"""Run a model that feeds its state back, over streams or else on single steps."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from narrowcast.data.batch import Batch, Feed, Outputs
from narrowcast.data.dataset import Dataset
from narrowcast.data.formats.base import Fit, Format
from narrowcast.data.split import Split
from narrowcast.data.streams import StreamDataset, StreamFit, count_files, holds_streams
from narrowcast.errors import SpecError
from narrowcast.errors.wording import quoted
from narrowcast.graph.signature import MemberInfo, ModelInfo, ValueInfo
from narrowcast.metrics.choice import choose_metric
from narrowcast.metrics.selection import Selection, parse_selection
from narrowcast.spec import Spec
from narrowcast.workloads.base import Feedback, Phase, RunGraph, Unmeasured, Usage
from narrowcast.workloads.state import find_state, zero_state
from narrowcast.workloads.variants import Variants

_WINDOWS = 4
"""A probe of a long stream runs this many windows, from its start to its end."""
_PROBED_STEPS, _FEWEST_PROBED, _MOST_PROBED = 4096, 64, 256
"""Probes share this many steps among the streams, within the two bounds for each."""
_NUDGE, _FORGOTTEN = 0.02, 0.1
"""State is nudged by up to the first share, and forgets if under the second of that is left."""
_NUDGED_STREAMS = 3
_KEPT_STREAMS = 64
"""The original's state at the windows is kept for this many streams, which covers the probes."""


class SingleSteps(Variants):
    """Each sample is one step, which cannot show how an error in the state builds up."""

    def __init__(self, usage: Usage) -> None:
        super().__init__(usage)
        self._pairs = find_state(usage.model, usage.spec)
        outputs = [value.name for member in self.model.members for value in member.outputs]
        read = filter(None, (usage.spec.output, *(each.output for each in usage.spec.metrics)))
        self._selections = [parse_selection(text, outputs) for text in read]
        has_arrays = usage.data is not None and bool(usage.data.layouts)
        members = [self._without_state(member, has_arrays) for member in self.model.members]
        self.interface = self.model.model_copy(update={"members": members})
        self.links = {value.name: out for _, out, value in self._every_pair()}
        listed = (f'{out}" as "{value.name}' for _, out, value in self._every_pair())
        self.notes.append(
            f"The model's state is fed back: {quoted(dict.fromkeys(listed))}. State that arrays do "
            "not give starts at zero."
        )

    @staticmethod
    def accepts(usage: Usage) -> bool:
        return any(find_state(usage.model, usage.spec).values())

    def run(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        return run_graph(self.graph_for(batch), self._with_state(batch, batch.feed))

    def phases(self, batch: Batch, run_graph: RunGraph) -> list[Phase]:
        return [Phase(self.graph_for(batch), self._with_state(batch, batch.feed))]

    def unmeasured(self, split: Split) -> Unmeasured:
        return Unmeasured(
            "The data holds no streams, so drift was not measured. Give streams, with the steps "
            'along an extra first axis, or set state to "none" if these outputs are never fed '
            "back.",
            exact=self._feedback(),
        )

    def _every_pair(self) -> Iterator[tuple[str, str, ValueInfo]]:
        return ((graph, *pair) for graph, own in self._pairs.items() for pair in own.items())

    def _feedback(self) -> list[Feedback]:
        return [Feedback(graph, out, value.name) for graph, out, value in self._every_pair()]

    def _without_state(self, member: MemberInfo, has_arrays: bool) -> MemberInfo:
        """Let arrays leave the state out, and score it only if asked or if there is no other."""
        pairs, named = self._pairs[member.name], {each.name for each in self._selections}
        is_optional = has_arrays and any(value not in pairs.values() for value in member.inputs)
        inputs = [
            v.model_copy(update={"optional": True}) if is_optional and v in pairs.values() else v
            for v in member.inputs
        ]
        others = [value for value in member.outputs if value.name not in pairs]
        asked = [value for value in member.outputs if value.name in named.intersection(pairs)]
        outputs = [*others, *asked] if others else member.outputs
        return member.model_copy(update={"inputs": inputs, "outputs": outputs})

    def _with_state(self, batch: Batch, feed: Feed) -> dict[str, Any]:
        member = self.model.member(batch.member)
        state = self._pairs[member.name].values()
        missing = [v for v in state if v.name not in feed and v in member.inputs and not v.optional]
        return {**feed, **{value.name: zero_state(value, member, feed) for value in missing}}


class Streaming(SingleSteps):
    """Each sample is a stream, through which every model carries its own state."""

    def __init__(self, usage: Usage) -> None:
        super().__init__(usage)
        assert usage.data is not None
        self._data, self._state = usage.data, set(self.links)
        share = _PROBED_STEPS // count_files(usage.data)
        self._probed = min(max(share, _FEWEST_PROBED), _MOST_PROBED)
        self._kept: dict[tuple[int, ...], list[Feed]] = {}
        _check_metrics(usage.spec, self.interface)
        for selection in self._selections:
            _check_keeps_steps(selection)

    @staticmethod
    def accepts(usage: Usage) -> bool:
        pairs = find_state(usage.model, usage.spec)
        state = {value.name for own in pairs.values() for value in own.values()}
        return bool(state) and holds_streams(usage.data, usage.model, state)

    def fit(self) -> Fit:
        return StreamFit(self.interface, self._data.layouts).summary(count_files(self._data))

    def open(self, source: Format | None) -> Dataset:
        assert source is not None
        streams = StreamDataset(source.feeds(), self.interface, self._state)
        lengths = map(streams.length, range(len(streams)))
        self.probe_runs = sum(min(length, self._probed) for length in lengths) // len(streams)
        return streams

    def run(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        steps = range(self._length(batch))
        return self._scored(batch, self._play(batch, steps, self._first_state(batch), run_graph)[0])

    def probe(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        """Run a few windows of a long stream, each from the state that the original has there."""
        if self._length(batch) <= self._probed:
            return self.run(batch, run_graph)
        windows = zip(self._windows(batch), self._window_states(batch), strict=True)
        played = (self._play(batch, steps, state, run_graph)[0] for steps, state in windows)
        return self._scored(batch, [step for window in played for step in window])

    def phases(self, batch: Batch, run_graph: RunGraph) -> list[Phase]:
        """Return a step from within the stream, where a cache that grows has a typical size."""
        window, state = self._windows(batch)[1], self._window_states(batch)[1]
        return [Phase(self.graph_for(batch), {**self._inputs(batch, window.start), **state})]

    def unmeasured(self, split: Split) -> Unmeasured:
        dataset, by_member = split.dataset, dict[str | None, list[int]]()
        streams = [i for subset in split.subsets for i in subset.steering or subset.held_out]
        streams.sort(key=dataset.length)
        if (steps := dataset.length(streams[-1])) == 1:
            return super().unmeasured(split)
        for index in streams:
            by_member.setdefault(dataset.member(index), []).append(index)
        longest = [index for own in by_member.values() for index in _longest(own, dataset)]
        lasting = [each for batch in split.batches(longest) for each in self._lasting(batch)]
        if not (lasting := list(dict.fromkeys(lasting))):
            return Unmeasured()
        return Unmeasured(
            f"The state {quoted(dict.fromkeys(each.output for each in lasting))} remembers for "
            f"longer than the streams last, so drift was not measured beyond their {steps} steps. "
            "The verdict holds only for that length.",
            exact=lasting,
            loops=self._feedback(),
        )

    def _lasting(self, batch: Batch) -> list[Feedback]:
        """Return the state that still shows at the stream's end a nudge from its middle.

        Other state forgets its errors, so a longer stream would show no more of them.
        """
        length, graph, run_graph = self._length(batch), self.graph_for(batch), self.run_original
        _, state = self._play(batch, range(length // 2), self._first_state(batch), run_graph)
        rng, rest = np.random.default_rng(0), range(length // 2, length)
        nudged = {  # towards zero, so that a position stays within its table
            name: np.asarray(value * rng.uniform(1 - _NUDGE, 1, value.shape), value.dtype)
            for name, value in state.items()
            if isinstance(value, np.ndarray) and value.dtype.kind == "f"
        }
        plain = self._play(batch, rest, state, run_graph)[1]
        other = self._play(batch, rest, {**state, **nudged}, run_graph)[1]

        def forgets(name: str) -> bool:
            if plain[name].shape != other[name].shape:
                return False
            return _gap(other[name], plain[name]) <= _FORGOTTEN * _gap(nudged[name], state[name])

        own = [each for each in self._feedback() if each.graph == graph and each.input in nudged]
        return [each for each in own if not forgets(each.input)]

    def _play(
        self, batch: Batch, steps: Iterable[int], state: Feed, run_graph: RunGraph
    ) -> tuple[list[Outputs], Feed]:
        """Return the scored outputs of each step, and the state after the last."""
        member, scored = self.interface.member(batch.member), list[Outputs]()
        for step in steps:
            run_step = self.with_noise(batch, run_graph, step)
            outputs = run_step(member.name, {**self._inputs(batch, step), **state})
            state = {value.name: outputs[name] for name, value in self._pairs[member.name].items()}
            scored.append({value.name: outputs[value.name] for value in member.outputs})
        return scored, state

    def _scored(self, batch: Batch, steps: Sequence[Outputs]) -> Outputs:
        outputs = self.interface.member(batch.member).outputs
        return {value.name: _join([step[value.name] for step in steps], value) for value in outputs}

    def _length(self, batch: Batch) -> int:
        return next((len(v) for name, v in batch.feed.items() if name not in self._state), 1)

    def _inputs(self, batch: Batch, step: int) -> Feed:
        return {name: each[step] for name, each in batch.feed.items() if name not in self._state}

    def _first_state(self, batch: Batch) -> Feed:
        feed = self._with_state(batch, {**batch.feed, **self._inputs(batch, 0)})
        return {name: value for name, value in feed.items() if name in self._state}

    def _windows(self, batch: Batch) -> list[range]:
        length = self._length(batch)
        size = max(min(self._probed, length) // _WINDOWS, 1)
        starts = np.linspace(0, length - size, _WINDOWS).astype(int).tolist()
        return [range(start, start + size) for start in starts]

    def _window_states(self, batch: Batch) -> list[Feed]:
        if (states := self._kept.get(batch.samples)) is None:
            states, starts = [self._first_state(batch)], [w.start for w in self._windows(batch)]
            for steps in map(range, starts, starts[1:]):
                states.append(self._play(batch, steps, states[-1], self.run_original)[1])
            self._kept[batch.samples] = states
            for oldest in list(self._kept)[:-_KEPT_STREAMS]:
                self._kept.pop(oldest, None)
        return states


def _join(values: list[Any], declared: ValueInfo) -> Any:
    """Join an output's steps as the rows of a batch, or list them if they do not line up."""
    if not isinstance(values[0], np.ndarray):
        return values
    if declared.shape is not None and [isinstance(dim, int) for dim in declared.shape] == [False]:
        return np.concatenate(values)[:, None]  # each value is a frame's score, not a class's
    if len({value.shape for value in values}) > 1:
        return values
    return np.concatenate(values) if values[0].ndim > 1 else np.stack(values)


def _longest(by_length: list[int], dataset: Dataset) -> list[int]:
    """Return a few of the longest streams, since how long state lasts depends on the input."""
    most = dataset.length(by_length[-1])
    return [index for index in by_length[-_NUDGED_STREAMS:] if 2 * dataset.length(index) > most]


def _gap(values: Any, reference: Any) -> float:
    """Return the distance without the infinities that masks hold."""
    return float(np.linalg.norm((values - reference)[np.isfinite(reference)].astype(np.float64)))


def _check_metrics(spec: Spec, model: ModelInfo) -> None:
    names = [spec.metric, *(each.name for each in spec.metrics)]
    if names == [None]:
        member = model.members[0]
        names = [choose_metric(member, member.outputs[0], None)[0]]
    if "perplexity" in names:
        raise SpecError(
            "perplexity reads whole texts, but a stream's outputs come step by step: choose kl, "
            "agreement, or accuracy with the next tokens as labels"
        )


def _check_keeps_steps(selection: Selection) -> None:
    if selection.index and selection.index[0] not in (..., slice(None)):
        raise SpecError(
            f'"{selection.text}" would select steps, which a stream\'s outputs have along axis 0: '
            f'slice the other axes, like "{selection.name}[..., 4:]"'
        )
