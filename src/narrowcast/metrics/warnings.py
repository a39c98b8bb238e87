"""Signs that a metric does not measure what the user thinks it does."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from narrowcast.errors import DataError, SpecError
from narrowcast.metrics.agreement import Agreement
from narrowcast.metrics.base import Array, Pair
from narrowcast.metrics.classes import read_decisions
from narrowcast.metrics.mean_ap import MeanAveragePrecision
from narrowcast.metrics.requirements import Requirement
from narrowcast.metrics.retrieval import Ranking
from narrowcast.metrics.scales import SmallPart, find_small_parts
from narrowcast.metrics.selection import parse_selection
from narrowcast.wording import MOST_LISTED, quoted

CLEAR_OF_CHANCE = 0.2
"""The share of the way from guessing to a perfect score that any working model covers."""
_SCALE_BLIND = {"cosine", "relative_l2", "mae", "rmse"}
_LARGEST_SCORE = 100
"""A detector's scores are at most percentages. What is larger counts pixels."""


def blind_spots(
    requirement: Requirement, output: str, pairs: Sequence[Pair], everything: Sequence[Requirement]
) -> list[str]:
    """Say what the metric does not see of one output, judging by fp32's pairs in a few batches."""
    metric = requirement.metric
    if not (pairs := [pair for pair in pairs if pair.fp32.dtype.kind == "f" and pair.fp32.size]):
        return []
    if isinstance(metric, Agreement):
        return _single_score(output, pairs[0])
    if isinstance(metric, MeanAveragePrecision):
        return _pixels_as_scores(metric.name, output, pairs)
    parts = find_small_parts(pairs) if metric.name in _SCALE_BLIND else ()
    unseen = (part for part in parts if not _is_guarded(part, output, everything))
    return [_mixed_scales(requirement, output, part) for part in unseen]


def _single_score(output: str, example: Pair) -> list[str]:
    threshold = read_decisions(example).threshold
    # A lone probability is a classifier's, unless the data holds queries.
    if threshold is None or (threshold and example.batch.group_ids is None):
        return []
    seen = f"which side of {threshold:g} it is on" if threshold else "its sign"
    return [
        f'Output "{output}" is a single score, so agreement scores only {seen}. If you rank '
        "by it, choose ndcg, mrr or recall with --group-column, or spearman."
    ]


def _pixels_as_scores(metric: str, output: str, pairs: Sequence[Pair]) -> list[str]:
    if (largest := max(pair.fp32[..., 4].max() for pair in pairs)) <= _LARGEST_SCORE:
        return []
    return [
        f'Output "{output}" mixes scales: {metric} reads values up to {largest:.0f} as class '
        "scores, but they look like pixels, as key points are. Choose relative_l2, and add a "
        "requirement on each part that its warning names."
    ]


def _mixed_scales(requirement: Requirement, output: str, part: SmallPart) -> str:
    metric, slices = requirement.metric.name, part.slices()
    places, remedy = ", ".join(slices[:MOST_LISTED]), quoted(output + each for each in slices)
    if len(slices) > MOST_LISTED:
        places, remedy = f"{places} and more", "the whole output"
    elif output == requirement.output and "[" in output:
        remedy = "a slice that holds only those"
    return (
        f'Output "{output}" mixes scales: the values in {places} are about {part.ratio:.0f} times '
        f"smaller than others, so {metric} hardly sees them. Beside --metric {metric}, add a "
        f"requirement on {remedy}: allclose bounds each value's error."
    )


def _is_guarded(part: SmallPart, output: str, requirements: Sequence[Requirement]) -> bool:
    """Return whether other requirements read all of the part, each on a slice within it."""
    channels = np.broadcast_to(np.indices(part.shape, sparse=True)[part.axis], part.shape)
    unread = set(part.channels)
    for each in requirements:
        if each.metric.name == "allclose" and each.output in (None, output):
            return True
        if each.output is not None and each.output.startswith(f"{output}["):
            with suppress(SpecError):  # a slice of the batch axis need not fit this batch
                read = set(np.unique(parse_selection(each.output, [output]).take(channels)))
                unread -= read if read <= set(part.channels) else set()
    return not unread


def preprocessing_warning(requirement: Requirement, fp32_terms: Array, example: Pair) -> str | None:
    """Warn if the original model does little better than guessing on this data."""
    name, fp32_score = requirement.metric.name, requirement.metric.score(fp32_terms)
    if np.isnan(fp32_score):
        lacking = "only one class" if name == "auc" else "no object to detect"
        return f"These samples hold {lacking}, so {name} cannot judge any plan: give other data."
    if name == "perplexity":
        vocabulary = example.fp32.shape[-1]
        if fp32_score < vocabulary / 10 or fp32_score < 100:
            return None
        finding, advice = f"among {vocabulary:,} tokens", "that the tokenizer is the model's own"
    elif requirement.metric.reads_text:
        if fp32_score < 1 - CLEAR_OF_CHANCE:
            return None
        finding = "and writing nothing scores 1"
        advice = "the references, their language, and the preprocessing"
    elif isinstance(requirement.metric, Ranking):
        worst, shuffled, best = requirement.metric.score_range(fp32_terms)
        if worst == best:
            raise DataError(
                f"every order of the candidates has the same {name} ({best:.3g}) on this data, so "
                "it cannot judge any plan: check --group-column, give each query candidates of "
                f"different relevance, or choose a cutoff below {requirement.metric.k}"
            )
        # Among a whole catalogue's items, even a good model scores little.
        is_catalogue = example.batch.group_ids is None
        if is_catalogue or fp32_score >= shuffled + CLEAR_OF_CHANCE * (best - shuffled):
            return None
        finding = f"and a random order scores {shuffled:.3g}"
        advice = "the tokenizer, that the query comes first, and that a higher label is better"
    else:
        chance = _chance_score(requirement, example)
        if chance is None or fp32_score >= chance + CLEAR_OF_CHANCE * (1 - chance):
            return None
        finding = f"and guessing scores {chance:.3g}"
        advice = "the preprocessing (scaling, channel order, tokenizer) and the labels' numbering"
    poor = "only" if requirement.metric.higher_is_better else "as high as"
    return (
        f"The original model's {name} is {poor} {fp32_score:.4g} on this data, {finding}. "
        f"Check {advice}: a plan tuned on wrong inputs may not hold on right ones."
    )


def _chance_score(requirement: Requirement, example: Pair) -> float | None:
    metric = requirement.metric
    if metric.name in ("auc", "spearman"):
        return 0.5 if metric.name == "auc" else 0.0
    if not (metric.needs_labels and metric.counts_labels):
        return None
    if isinstance(metric, MeanAveragePrecision):
        return 0.0
    decisions = read_decisions(example, labelled=True)
    return getattr(metric, "k", 1) / decisions.fp32.shape[-1] if decisions.has_scores else None
