"""Measure how much each tensor's error matters, by adding noise to it.

A run for each tensor takes time that grows with the square of the depth. A deep model is therefore
probed block by block: one run disturbs a tensor in every block, and reads the errors at the
blocks' ends. A bounded number of further runs tells what such an error does to the outputs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from narrowcast.data.batch import Batch
from narrowcast.graph.blocks import Block, find_blocks
from narrowcast.graph.expose import visible_graphs
from narrowcast.graph.network import Network
from narrowcast.graph.walk import name_of
from narrowcast.graph.weights import Array
from narrowcast.measure.harness import Harness
from narrowcast.measure.probe_model import ProbeModel
from narrowcast.measure.probe_samples import ProbeBatch, further_probe_batches
from narrowcast.measure.sites import Site
from narrowcast.metrics.base import TINY
from narrowcast.recipes.context import Context
from narrowcast.runtime.threads import parallel_map

_BLOCK_SITES = 8
_MOST_TRACED_BLOCKS = 16
"""So many of a graph's blocks are followed to the outputs. The others lie between them."""
_FURTHER_RUNS = 256
"""So many runs may look for rows that reach the sites which the first batches missed."""


class _Probe(NamedTuple):
    """A probe reads the outputs or, if it names blocks, the ends of those blocks."""

    sites: tuple[str, ...]
    blocks: tuple[Block, ...] = ()


class NoiseProbe(NamedTuple):
    sizes: dict[str, float]
    blocks: tuple[Block, ...]
    samples: tuple[int, ...]


class Reach(NamedTuple):
    sites: list[str]
    samples: tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    """A schedule lists the probes that one batch takes, and works out each site's drift."""

    sites: Mapping[str, Site]
    chains: Sequence[tuple[Block, ...]] = ()
    """These are the blocks of each graph or branch, in order."""

    @classmethod
    def by_blocks(cls, sites: Mapping[str, Site], network: Network) -> "Schedule":
        chains = []
        for graph in (g for model in network.models.values() for g in visible_graphs(model.graph)):
            makers = {name_of(value): node for node in graph for value in node.outputs}
            marked = {name: makers[s.tensor] for name, s in sites.items() if s.tensor in makers}
            chains.append(tuple(find_blocks(graph, marked, _BLOCK_SITES)))
        return cls(sites, list(filter(None, chains)))

    @property
    def probes(self) -> list[_Probe]:
        probes = [_Probe((name,)) for name in self._loose]
        for chain in self.chains:
            probes += [*_rounds(chain), *(_Probe(chain[n].members) for n in _traced(chain))]
        return probes

    def drifts(self, found: Mapping[_Probe, Array]) -> dict[str, Array]:
        """Return each site's drifts, and last the share of rows that changed."""
        drifts = {name: found[_Probe((name,))] for name in self._loose}
        for chain in self.chains:
            by_round = np.array([found[probe] for probe in _rounds(chain)]).T
            errors = [own[: len(block.members)] for block, own in zip(chain, by_round, strict=True)]
            traced = _traced(chain)
            whole = np.array([found[_Probe(chain[n].members)] for n in traced]).T
            logs = np.log(whole[:-1] / [errors[n].sum() + TINY for n in traced] + TINY)
            for number, block in enumerate(chain):
                gain = np.exp([np.interp(number, traced, own) for own in logs])
                own = np.nan_to_num(np.outer(errors[number], gain), nan=np.inf, posinf=np.inf)
                changed = np.full(len(own), np.interp(number, traced, whole[-1]))
                drifts |= zip(block.members, np.c_[own, changed], strict=True)
        return drifts

    @property
    def _loose(self) -> list[str]:
        placed = {name for chain in self.chains for block in chain for name in block.members}
        return [name for name in self.sites if name not in placed]


class Gain(NamedTuple):
    drifts: Array
    """These are for each constraint, per unit of the site's size, as if every row reached it."""
    reach: float
    """This share of the rows does."""


def probe_sites(
    harness: Harness, context: Context, schedule: Schedule, batches: Sequence[ProbeBatch]
) -> dict[str, Gain]:
    """Probe each site on the batches, and on further ones while no row has reached it."""
    store, clock, sites = harness.store_for(context).anywhere, harness.clock, schedule.sites
    exits = [tensor for chain in schedule.chains for block in chain for tensor in block.exits]
    model = cache(partial(ProbeModel, harness, context.network, sites, exits))
    covered, ones = np.zeros(len(harness.constraints)), np.ones(len(harness.requirements))
    totals = {name: np.zeros_like(covered) for name in sites}
    reached = {name: np.zeros_like(covered) for name in sites}

    def task(batch: Batch, probe: _Probe) -> NoiseProbe:
        return NoiseProbe({n: sites[n].size for n in probe.sites}, probe.blocks, batch.samples)

    def run(batch: Batch, probe: _Probe) -> Array:
        def measure() -> Array:
            if probe.blocks:
                return model().exit_errors(batch, *probe)
            return model().drifts(batch, probe.sites)

        return np.array(store.result(task(batch, probe), measure))

    def add(each: ProbeBatch, own: Schedule, advance: Callable[[float], None]) -> None:
        probes, reach = own.probes, Reach(sorted(own.sites), each.batch.samples)
        if reach not in store or not all(task(each.batch, probe) in store for probe in probes):
            model().run_silently(each.batch)
        shares = store.result(reach, lambda: {name: model().reach(name) for name in own.sites})
        found: dict[_Probe, Array] = {}
        results = parallel_map(partial(run, each.batch), probes)
        for probe, result in zip(probes, results, strict=True):
            clock.check()
            if len(found) % 16 == 0:
                advance(len(found) / len(probes))
            found[probe] = result
        for name, (*drifts, changed) in own.drifts(found).items():
            totals[name] += each.weigh(np.array(drifts))
            reached[name] += each.weigh(ones * min(shares[name], changed))
        covered[:] += each.weigh(ones)

    def advance(number: int, done: float) -> None:
        clock.advance(0.9 * (number + done) / len(batches), f"probing {len(sites)} tensors")

    for number, each in enumerate(batches):
        if number >= len(harness.split.subsets) and clock.is_past(0.5):
            break
        add(each, schedule, partial(advance, number))
    runs_left = _FURTHER_RUNS
    for each in further_probe_batches(harness.split):
        missed = {name: site for name, site in sites.items() if not reached[name].any()}
        if not missed or runs_left <= 0 or clock.is_past(0.5):
            break
        add(each, Schedule(missed), lambda done: None)
        runs_left -= 1 + len(missed)

    def gain(name: str) -> Gain:
        seen = reached[name]
        drifts = np.divide(totals[name], seen, out=np.zeros_like(seen), where=seen > 0)
        return Gain(drifts / sites[name].size, float(np.max(seen / covered.clip(min=TINY))))

    return {name: gain(name) for name in sites}


def _rounds(chain: tuple[Block, ...]) -> list[_Probe]:
    turns = zip_longest(*(block.members for block in chain))
    return [_Probe(tuple(filter(None, names)), chain) for names in turns]


def _traced(chain: Sequence[Block]) -> list[int]:
    count = min(len(chain), _MOST_TRACED_BLOCKS)
    return [round(place) for place in np.linspace(0, len(chain) - 1, count)]
