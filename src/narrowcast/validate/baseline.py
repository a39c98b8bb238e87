"""Look at fp32's own scores for signs that the data or the metric does not suit the model."""

from dataclasses import replace
from fractions import Fraction
from itertools import islice

from narrowcast.measure.harness import Harness
from narrowcast.measure.scoring import Scorer
from narrowcast.metrics.base import Pair
from narrowcast.metrics.requirements import Requirement
from narrowcast.metrics.warnings import blind_spots, preprocessing_warning

_MOST_BATCHES, _MOST_VALUES = 32, 10**7


def review_baseline(harness: Harness, scorer: Scorer) -> tuple[list[str], list[str]]:
    """Return warnings, and those of fp32's scores that mean something by themselves."""
    if harness.split.dataset.generated:
        return [], []
    warnings: list[str | None] = []
    requirements, scores = harness.requirements, []
    for index, requirement in enumerate(requirements):
        examples, metric = _examples(requirement, scorer), requirement.metric
        for output, pairs in examples.items():
            warnings += blind_spots(requirement, output, pairs, requirements)
        for output, pairs in islice(examples.items(), 1):
            terms = scorer.fp32[index, output].terms
            warnings.append(preprocessing_warning(requirement, terms, pairs[0]))
            if metric.needs_labels or metric.name == "perplexity":
                scores.append(f"{metric.name} {metric.score(terms):.4g}")
    return list(filter(None, warnings)), scores


def _examples(requirement: Requirement, scorer: Scorer) -> dict[str, list[Pair]]:
    """Return, for each output that the requirement reads, fp32's pairs in the first batches."""
    examples: dict[str, list[Pair]] = {}
    values = 0
    for batch, outputs in islice(scorer.examples(), _MOST_BATCHES):
        whole = replace(batch, late_share=Fraction(0))
        for output, pair in requirement.pairs(outputs, outputs, whole).items():
            examples.setdefault(output, []).append(pair)
            values += pair.fp32.size
        if values > _MOST_VALUES:
            break
    return examples
