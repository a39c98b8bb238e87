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

_FEWEST_SAMPLES, _MOST_VALUES = 8, 2 * 10**6
"""The survey ends once it has seen both so many samples and so many values."""
Examples = dict[str, list[Pair]]


def with_guards(
    harness: Harness, reference: Reference, waived: Collection[str], *, only_judges: bool = False
) -> Harness:
    """Return the harness with further requirements.

    A job that `only_judges` a model must run the held-out samples anyway. It looks at those, and
    runs the steering samples only if it has not seen enough.
    """
    given = harness.requirements
    blind = [(each, reader) for each in given if (reader := reader_for(each))]
    if not blind or harness.split.dataset.generated:
        return harness
    subsets, readers = harness.split.subsets, [reader for _, reader in blind]
    held_out, steering = [each.held_out for each in subsets], [each.steering for each in subsets]
    for samples in filter(any, [held_out, steering] if only_judges else [steering]):
        examples, is_enough = _examples(harness, reference, readers, samples)
        if is_enough:
            break
    found = zip(blind, examples, strict=True)
    guards = [g for (each, _), seen in found for g in find_guards(each, seen, given, waived)]
    return replace(harness, requirements=[*given, *{str(g.key): g for g in guards}.values()])


def _examples(
    harness: Harness,
    reference: Reference,
    requirements: Sequence[Requirement],
    subsets: Sequence[Sequence[int]],
) -> tuple[list[Examples], bool]:
    """Return each requirement's pairs, and whether they were enough before the samples ran out."""

    def look(batch: Batch) -> tuple[int, list[dict[str, Pair]]]:
        outputs, whole = reference.outputs(batch), replace(batch, late_share=Fraction(0))
        pairs = [each.pairs(outputs, outputs, whole) for each in requirements]
        return len(batch.samples), pairs

    split, found = harness.split, [Examples() for _ in requirements]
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
        is_enough = values > _MOST_VALUES or harness.clock.is_past(0.2)
        if is_enough and samples >= _FEWEST_SAMPLES and number >= len(subsets):
            return found, True
    return found, False
