"""Look at fp32's own scores for signs that the data or the metric does not suit the model."""

from collections.abc import Sequence
from itertools import islice

from narrowcast.measure.scoring import Scorer
from narrowcast.metrics.requirements import Requirement
from narrowcast.metrics.warnings import mixed_scale_warning, preprocessing_warning

_EXAMPLES = 4


def review_baseline(
    requirements: Sequence[Requirement], scorer: Scorer
) -> tuple[list[str], list[str]]:
    """Return warnings, and those of fp32's scores that mean something by themselves."""
    warnings, scores = [], []
    for index, requirement in enumerate(requirements):
        examples, metric = islice(scorer.examples(), _EXAMPLES), requirement.metric
        pairs = [requirement.pairs(outputs, outputs, batch) for batch, outputs in examples]
        warnings.append(mixed_scale_warning(requirement, pairs))
        for output, pair in list(pairs[0].items())[:1]:
            if pair is not None:
                score = metric.score(scorer.fp32[index, output].terms)
                warnings.append(preprocessing_warning(requirement, score, pair))
                if metric.needs_labels or metric.name == "perplexity":
                    scores.append(f"{metric.name} {score:.4g}")
    return list(filter(None, warnings)), scores
