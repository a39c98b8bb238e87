"""The metrics by name. A new one is a file and a line in `METRICS`."""

from narrowcast.errors import SpecError
from narrowcast.metrics.accuracy import Accuracy
from narrowcast.metrics.agreement import Agreement
from narrowcast.metrics.base import Metric
from narrowcast.metrics.cosine import Cosine
from narrowcast.metrics.perplexity import Perplexity
from narrowcast.metrics.relative_l2 import RelativeL2
from narrowcast.wording import did_you_mean

METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        Cosine(),
        RelativeL2(),
        Agreement(),
        Accuracy(),
        Perplexity(),
    )
}


def get_metric(name: str) -> Metric:
    if name in METRICS:
        return METRICS[name]
    raise SpecError(
        f'there is no metric "{name}"{did_you_mean(name, METRICS)}: '
        f"choose from {', '.join(METRICS)}"
    )
