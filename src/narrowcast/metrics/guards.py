"""Add requirements for what a metric cannot see of an output, judging by fp32's own values."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from narrowcast.errors import SpecError
from narrowcast.graph.signature import ModelInfo
from narrowcast.metrics import get_metric
from narrowcast.metrics.base import Array, Pair
from narrowcast.metrics.choice import EMBEDDING_NAMES, scores_tokens
from narrowcast.metrics.classes import OfLogits, are_probabilities, read_decisions, read_labelled
from narrowcast.metrics.detections import end_of_scores
from narrowcast.metrics.overlap import RareIou
from narrowcast.metrics.parts import Part, find_hidden_parts, split_channels
from narrowcast.metrics.requirements import Requirement, output_names
from narrowcast.metrics.selection import parse_selection
from narrowcast.metrics.tags import read_tags

Finder = Callable[[Requirement, str, Sequence[Pair]], Iterator[Requirement]]
"""A finder takes a requirement, the name of an output that it reads, and fp32's pairs of that."""
_RARER, _MOST_RARE, _FEWEST_COMMON = 5, 0.25, 20
"""A class is rare if it is so many times rarer than the commonest, and all such classes hold no
more than this share of the rows. The commonest needs so many rows to tell."""
_STRAYS = 2
"""A class that fp32 chooses no more often than this may be only its mistake."""


def reader_for(requirement: Requirement) -> Requirement | None:
    """Return the requirement whose pairs show this one's blind spots, if it can have any."""
    finders = _FINDERS.get(requirement.metric.name, ())
    if _beyond_boxes not in finders:
        return requirement if finders else None
    # A detector's own pairs hold only the detections that it read from the output.
    members = requirement.model.members if requirement.model else ()
    heads = {name for member in members for name in requirement.reads(member)}
    return (
        requirement.guard(get_metric("relative_l2"), output=min(heads)) if len(heads) == 1 else None
    )


def find_guards(
    requirement: Requirement,
    examples: Mapping[str, Sequence[Pair]],
    others: Sequence[Requirement],
    waived: Collection[str],
) -> Iterator[Requirement]:
    """`examples` holds fp32's pairs of each output or slice that `reader_for` reads."""
    names = output_names(requirement.model)
    for output, pairs in examples.items():
        if requirement.output and parse_selection(requirement.output, names).name in waived:
            continue  # the user named it for the metric, and waived the rest
        pairs = [pair for pair in pairs if pair.fp32.size]
        for find in _FINDERS[requirement.metric.name] if pairs else ():
            guards = find(requirement, output, pairs)
            yield from (guard for guard in guards if not _is_asked_for(guard, others))


def _hidden_parts(parent: Requirement, output: str, pairs: Sequence[Pair]) -> Iterator[Requirement]:
    if pairs[0].fp32.dtype.kind != "f":
        return
    name, declared = parent.metric.name, pairs[0].declared
    is_joined = declared and declared.producer == "Concat" and not EMBEDDING_NAMES.search(output)
    for part in find_hidden_parts(
        pairs,
        _free_sizes(parent.model),
        sees_offsets=name in ("mae", "rmse"),
        has_levels=name == "relative_l2",  # the mean of an embedding's tokens is its meaning
    ):
        guard = parent.guard(get_metric("relative_l2"), output=output, part=part)
        if name == "cosine" and (part.channels is None or not is_joined):
            # Noise of this relative size costs a vector that much of its cosine.
            tolerance = float(f"{math.sqrt(2 * guard.tolerance):.2g}")
            guard = guard.guard(guard.metric, tolerance=tolerance)
        yield guard


def _beyond_boxes(parent: Requirement, output: str, pairs: Sequence[Pair]) -> Iterator[Requirement]:
    """Guard the key points or mask coefficients that follow the scores of a YOLO head."""
    if pairs[0].fp32.ndim > 2:
        ends = [end_of_scores(pair.fp32) for pair in pairs]
        for part in split_channels(pairs, _free_sizes(parent.model), *min(ends)):
            yield parent.guard(get_metric("relative_l2"), output=output, part=part)


def _rare_classes(parent: Requirement, output: str, pairs: Sequence[Pair]) -> Iterator[Requirement]:
    metric = parent.metric
    assert isinstance(metric, OfLogits)
    rows = chosen = _choices(metric, pairs)
    if metric.needs_labels:
        rows = np.concatenate([labels[each.counted] for each, labels in map(read_labelled, pairs)])
    classes, counts = np.unique(rows, return_counts=True)
    is_rare = _RARER * counts <= (most := counts.max(initial=0))
    if most >= _FEWEST_COMMON and counts[is_rare].sum() <= _MOST_RARE * counts.sum():
        rare = classes[is_rare & (metric.needs_labels | (counts > _STRAYS))]
        if np.isin(chosen, rare).sum() > _STRAYS:
            yield parent.guard(RareIou(rare.tolist(), metric.decisions), output=output)


def _values(parent: Requirement, output: str, pairs: Sequence[Pair]) -> Iterator[Requirement]:
    """Guard the scores themselves where the best class says little of them.

    It may be nearly always the same, as for a rare event, or the best of several joined heads.
    """
    assert isinstance(parent.metric, OfLogits)
    if (first := pairs[0]).fp32.dtype.kind != "f":
        return
    most = np.bincount(chosen := _choices(parent.metric, pairs)).max(initial=0)
    is_constant = most >= _FEWEST_COMMON and len(chosen) - most <= _STRAYS
    is_joined = first.declared is not None and first.declared.producer == "Concat"
    if is_constant or (is_joined and not are_probabilities(np.atleast_2d(first.fp32))):
        yield (guard := parent.guard(get_metric("relative_l2"), output=output))
        yield from _hidden_parts(guard, output, pairs)


def _choices(metric: OfLogits, pairs: Sequence[Pair]) -> Array:
    """Return fp32's class for each row that counts."""
    decisions = map(metric.decisions, pairs)
    return np.concatenate([each.choices(each.fp32)[each.counted] for each in decisions])


def _token_classes(
    parent: Requirement, output: str, pairs: Sequence[Pair]
) -> Iterator[Requirement]:
    """A tagger's scores are mostly those of the tokens that have no tag."""
    declared = pairs[0].declared
    if declared and declared.name == output and scores_tokens(declared):
        yield from _rare_classes(parent.guard(get_metric("agreement")), output, pairs)


def _order(parent: Requirement, output: str, pairs: Sequence[Pair]) -> Iterator[Requirement]:
    """Guard the order of a lone score. A lone probability is a classifier's, except in groups."""
    threshold = read_decisions(pairs[0]).threshold
    if threshold == 0 or (threshold and pairs[0].batch.group_ids is not None):
        metric = get_metric("spearman").against_fp32()
        assert metric is not None
        yield parent.guard(metric, output=output)


def _best_tag(parent: Requirement, output: str, pairs: Sequence[Pair]) -> Iterator[Requirement]:
    """Where a sample seldom has several tags, its user may take the best one, however weak."""
    if pairs[0].as_run(pairs[0].fp32).ndim == 2:
        tags = (read_tags(pair).fp32.argmax(-1).reshape(-1, pair.fp32.shape[-1]) for pair in pairs)
        if np.concatenate([each.sum(1) for each in tags]).mean() <= 1:
            yield parent.guard(get_metric("agreement"), output=output)


_FINDERS: dict[str, Sequence[Finder]] = {
    **dict.fromkeys(["cosine", "mae", "rmse"], (_hidden_parts,)),
    "relative_l2": (_hidden_parts, _token_classes),
    **dict.fromkeys(["map", "map50"], (_beyond_boxes,)),
    "accuracy": (_rare_classes, _values),
    "agreement": (_rare_classes, _values, _order),
    "tag_iou": (_best_tag,),
}


def _free_sizes(model: ModelInfo | None) -> set[str]:
    inputs = (value for member in (model.members if model else ()) for value in member.inputs)
    return {dim for value in inputs for dim in value.shape or () if isinstance(dim, str)}


def _is_asked_for(guard: Requirement, others: Sequence[Requirement]) -> bool:
    """Return whether the user's own requirements read a guard's channels, and those alone."""
    part, output = guard.part, guard.output or ""
    if part is None or part.channels is None:
        return False
    unread = set(part.channels)
    for each in others:
        if each.output is not None and each.output.startswith(f"{output}["):
            with suppress(SpecError):  # a slice of the batch axis need not fit the part's layout
                read = _channels_in(each.output, output, part)
                unread -= read if read <= set(part.channels) else set()
    return not unread


def _channels_in(text: str, output: str, part: Part) -> set[int]:
    shape = part.offset.shape
    channels: Array = np.broadcast_to(np.indices(shape, sparse=True)[part.axis], shape)
    return set(np.unique(parse_selection(text, [output]).take(channels)).tolist())
