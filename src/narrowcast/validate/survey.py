"""Look at fp32's outputs before the search, and guard what the job's metrics cannot see."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction

from narrowcast.data.batch import Batch
from narrowcast.measure.harness import Harness
from narrowcast.measure.reference import Reference
from narrowcast.metrics.base import Pair
from narrowcast.metrics.guards import find_guards, reader_for
from narrowcast.metrics.requirements import Requirement
from narrowcast.runtime.threads import parallel_map

_ENOUGH = ((8, 2 * 10**6), (64, 5 * 10**5))
"""The survey ends once it has seen the samples and the values of either pair."""
Examples = dict[str, list[Pair]]


def with_guards(harness: Harness, reference: Reference, waived: Collection[str]) -> Harness:
    """Return the harness with further requirements. Only a check looks at held-out samples."""
    given = harness.requirements
    blind = [(each, reader) for each in given if (reader := reader_for(each))]
    if not blind or harness.split.dataset.generated:
        return harness
    found = zip(blind, _examples(harness, reference, [reader for _, reader in blind]), strict=True)
    guards = [g for (each, _), seen in found for g in find_guards(each, seen, given, waived)]
    return replace(harness, requirements=[*given, *{str(g.key): g for g in guards}.values()])


def _examples(
    harness: Harness, reference: Reference, requirements: Sequence[Requirement]
) -> list[Examples]:
    def look(batch: Batch) -> tuple[int, list[dict[str, Pair]]]:
        outputs, whole = reference.outputs(batch), replace(batch, late_share=Fraction(0))
        pairs = [each.pairs(outputs, outputs, whole) for each in requirements]
        return len(batch.samples), pairs

    split, found = harness.split, [Examples() for _ in requirements]
    is_check = not any(subset.steering for subset in split.subsets)
    subsets = [subset.held_out if is_check else subset.steering for subset in split.subsets]
    samples = values = 0
    reference.load()
    for number, (count, pairs) in enumerate(parallel_map(look, split.in_turns(subsets)), 1):
        for examples, own in zip(found, pairs, strict=True):
            for output, pair in own.items():
                # Without the feed, which may be far larger than the output.
                light = replace(pair, batch=replace(pair.batch, feed={}))
                examples.setdefault(output, []).append(light)
                values += pair.fp32.size
        samples += count
        harness.clock.advance(0.4 * samples / split.size, "running the original")
        is_late = harness.clock.is_past(0.2)
        is_enough = any(samples >= few and (values > many or is_late) for few, many in _ENOUGH)
        if is_enough and number >= len(subsets):
            break
    return found
