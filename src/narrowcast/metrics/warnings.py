"""Signs that a metric does not measure what the user thinks it does."""

from collections.abc import Iterable, Mapping

import numpy as np

from narrowcast.metrics.base import Array, Pair
from narrowcast.metrics.classes import read_decisions
from narrowcast.metrics.mean_ap import MeanAveragePrecision
from narrowcast.metrics.requirements import Requirement

SCALE_GAP = 30.0
"""At this ratio a tolerance of 0.02 lets the small values be more than half wrong."""
CLEAR_OF_CHANCE = 0.2
"""The share of the way from guessing to a perfect score that any working model covers."""
_FEWEST_ROWS = 2
_SCALE_BLIND = {"cosine", "relative_l2", "mae", "rmse"}


def mixed_scale_warning(
    requirement: Requirement, pairs: Iterable[Mapping[str, Pair | None]]
) -> str | None:
    """Warn if an output joins large and small values, such as box corners and scores."""
    if requirement.metric.name not in _SCALE_BLIND:
        return None
    outputs: dict[str, list[Array]] = {}
    for batch in pairs:
        for name, pair in batch.items():
            if pair is not None and pair.fp32.dtype.kind == "f" and pair.fp32.size:
                outputs.setdefault(name, []).append(pair.as_run(pair.fp32))
    for name, arrays in outputs.items():
        for axis, prefix in ((-1, "..., "), (1, ":, ")):
            if found := _small_block(arrays, axis):
                block, ratio = found
                return (
                    f'Output "{name}" mixes scales: the values in [{prefix}{block}] are about '
                    f"{ratio:.0f} times smaller than the rest, so {requirement.metric.name} hardly "
                    f'sees them. Add a requirement on the output "{name}[{prefix}{block}]".'
                )
    return None


def _small_block(arrays: list[Array], axis: int) -> tuple[str, float] | None:
    """A run at one end of `axis` whose values are all far below all the others."""
    if any(array.ndim < 2 for array in arrays) or len({a.shape[axis] for a in arrays}) > 1:
        return None
    rows = [np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis]) for array in arrays]
    count = sum(map(len, rows))
    if count < _FEWEST_ROWS:
        return None
    scales = np.sqrt(sum(np.square(part, dtype=np.float64).sum(0) for part in rows) / count)
    width = len(scales)
    for ordered, flipped in ((scales, False), (scales[::-1], True)):
        least_before = np.minimum.accumulate(ordered)[:-1]
        most_after = np.maximum.accumulate(ordered[::-1])[::-1][1:]
        gaps = np.divide(least_before, most_after, out=np.zeros(width - 1), where=most_after > 0)
        if gaps.size and gaps.max() >= SCALE_GAP:
            split = int(gaps.argmax()) + 1
            return f":{width - split}" if flipped else f"{split}:", float(gaps.max())
    return None


def preprocessing_warning(requirement: Requirement, fp32_score: float, example: Pair) -> str | None:
    """Warn if the original model does little better than guessing on this data."""
    name = requirement.metric.name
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
