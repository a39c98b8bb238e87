"""Run a language model as it writes: a prompt, and then token by token through its own cache."""

import threading
from collections.abc import Iterable, Iterator
from statistics import median_high

import numpy as np

from narrowcast.data.batch import Batch, Feed, Outputs
from narrowcast.data.dataset import Dataset
from narrowcast.data.implied import MASK
from narrowcast.errors import DataError
from narrowcast.graph.signature import LOGITS, TOKENS
from narrowcast.targets import TARGETS
from narrowcast.workloads.base import Phase, RunGraph, Usage
from narrowcast.workloads.decoding import POSITIONS, Array, DecoderGraphs, Decoding
from narrowcast.workloads.generative import Generative

_STEPS, _PROBE_STEPS = 8, 1
"""So many of a text's last tokens are run singly. Each costs as much as a dozen in a prompt."""
_EXAMPLE_PROMPT, _EXAMPLE_TOKENS = 16, 24
_NEW_TOKENS = 64
_SAME = 1e-4


class Decoder(Generative):
    @staticmethod
    def accepts(usage: Usage) -> bool:
        """A job that names its state, brings its own caches or scores one is run as it asks."""
        graphs, spec = DecoderGraphs.find(usage.model.members, usage.model.config), usage.spec
        if graphs is None or graphs.further_inputs or spec.state:
            return False
        layouts = usage.data.layouts if usage.data else []
        brings_cache = any(layout.arrays.keys() & graphs.presents.keys() for layout in layouts)
        scored = filter(None, [spec.output, *(metric.output for metric in spec.metrics)])
        return not brings_cache and all(output.startswith(LOGITS) for output in scored)

    def __init__(self, usage: Usage) -> None:
        graphs = DecoderGraphs.find(usage.model.members, usage.model.config)
        assert graphs is not None
        super().__init__(usage, graphs)
        graphs.empty_cache(1)  # an unknown size is refused before a job is queued
        given = [value for value in graphs.first.inputs if value.name in (TOKENS, MASK)]
        self.interface = self.offer(graphs.first, given, outputs=[self.logits], is_causal=True)
        self._context, self._new_tokens = usage.spec.context, usage.spec.new_tokens or _NEW_TOKENS
        self._takes_positions = any(value.name == POSITIONS for value in graphs.first.inputs)
        # A step reads all weights for one token. Only a GPU's plans round the cache.
        is_plain = graphs.first is graphs.later and not graphs.is_merged
        self._prompt_suffices = (
            self.is_large and is_plain and not TARGETS[usage.spec.target].needs_gpu
        )
        self._steps_agree: bool | None = None
        self._comparing = threading.Lock()
        self.check_fits(self._context or 1, self._new_tokens)

    @property
    def reply(self) -> tuple[int, int]:
        return self._context or 1, self._new_tokens

    def check(self, dataset: Dataset) -> None:
        lengths, positions = list(map(dataset.length, range(len(dataset)))), self.config.positions
        if positions is not None and max(lengths) > positions:
            raise DataError(
                f"sample {dataset.name(int(np.argmax(lengths)))} has {max(lengths)} tokens, past "
                f"the model's {positions} positions: shorten it, or lower max_length"
            )
        room = max(lengths) if positions is None else positions - self._new_tokens
        self._context = self._context or min(median_high(lengths), room)

    def run(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        return self._score(batch, run_graph, _STEPS)

    def lead(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        """Each step reads all weights, so a large original takes none if they change nothing."""
        if not self.is_large or not _real(batch).all():
            return self.run(batch, run_graph)
        whole = self._score(batch, run_graph, 0)
        with self._comparing:
            if self._steps_agree is None:
                stepped, at_once = self.probe(batch, run_graph)[LOGITS][:, -1], whole[LOGITS][:, -1]
                distance = np.linalg.norm(stepped - at_once) / np.linalg.norm(at_once)
                self._steps_agree = bool(distance < _SAME)
        return whole if self._steps_agree else self.run(batch, run_graph)

    def probe(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        return self._score(batch, run_graph, _PROBE_STEPS)

    def visit_ops(self, batch: Batch, run_graph: RunGraph) -> Outputs:
        return self._score(batch, run_graph, 0 if self._prompt_suffices else _PROBE_STEPS)

    def in_one_pass(self, batch: Batch, run_graph: RunGraph) -> tuple[Feed, Outputs]:
        real = _real(batch).astype(np.int64)
        positions = np.maximum(real.cumsum(1) - 1, 0)
        feed = {TOKENS: batch.feed[TOKENS], MASK: real, POSITIONS: positions}
        # Steps leave gaps in a padded row's cache, which a sliding window would count.
        return feed, self._score(batch, run_graph, _STEPS if real.all() else 0)

    def phases(self, batch: Batch, run_graph: RunGraph) -> list[Phase]:
        """The step in the middle of the reply stands for all, since its cost grows evenly."""
        (context, new_tokens), start = self.reply, Decoding(self.graphs, run_graph)
        ids = np.stack([np.resize(row, context + new_tokens // 2) for row in _texts(batch)])
        middle = start.after(ids)
        return [start.phase(ids[:, :context]), middle.phase(middle.likeliest, repeats=new_tokens)]

    def example(self, batch: Batch, run_graph: RunGraph) -> tuple[str, str]:
        prompt = _texts(batch)[0][: min(_EXAMPLE_PROMPT, self.reply[0])]
        state = Decoding(self.graphs, run_graph).after(prompt[None])
        (written,) = state.write(self.config.end_tokens, min(_EXAMPLE_TOKENS, self._new_tokens))
        ends = np.isin(prompt, self.config.end_tokens)  # some models also start a text with one
        return self.text_of(prompt[~ends]), self.text_of(written)

    def long_texts(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Join the texts into some of a whole reply's length, or else into a single shorter one."""
        length, tokens = sum(self.reply), np.empty(0, np.int64)
        is_first = True
        for batch in batches:
            tokens = np.concatenate([tokens, *_texts(batch)])
            while len(tokens) >= length:
                yield Batch({TOKENS: tokens[None, :length]}, batch.samples[:1])
                tokens, is_first = tokens[length:], False
        if is_first and len(tokens) > 1:
            yield Batch({TOKENS: tokens[None]}, batch.samples[:1])

    def _score(self, batch: Batch, run_graph: RunGraph, steps: int) -> Outputs:
        """Return the logits of every token. Each row's last tokens are masked in the prompt."""
        ids, real = np.asarray(batch.feed[TOKENS]), _real(batch)
        # A graph that is not told its positions may count them from the left, padding included.
        places = np.argsort(~real & (not self._takes_positions), axis=1, kind="stable")
        ids, real = np.take_along_axis(ids, places, 1), np.take_along_axis(real, places, 1)
        steps = min(steps, int(real.sum(1).min()) // 2)
        late = real & (real[:, ::-1].cumsum(1)[:, ::-1] <= steps)
        early = real & ~late
        width = ids.shape[1] - int(early[:, ::-1].argmax(1).min())
        state = Decoding(self.graphs, run_graph).after(ids[:, :width], early[:, :width])
        logits = np.zeros((*ids.shape, state.logits.shape[-1]), np.float32)
        rows = np.arange(len(ids))
        logits[rows[:, None], places[:, :width]] = state.logits
        logits[~_real(batch)] = 0
        for columns in np.nonzero(late)[1].reshape(len(ids), steps).T:
            state = state.after(ids[rows, columns, None])
            logits[rows, places[rows, columns]] = state.logits[:, 0]
        return {LOGITS: logits}


def _real(batch: Batch) -> Array:
    given = batch.feed.get(MASK, batch.real_tokens)
    shape = batch.feed[TOKENS].shape
    return np.ones(shape, bool) if given is None else np.asarray(given[:, -shape[1] :] != 0)


def _texts(batch: Batch) -> list[Array]:
    return [row[real] for row, real in zip(batch.feed[TOKENS], _real(batch), strict=True)]
