"""The metrics by name. A new one is a file and a line in `METRICS`."""

import re

from narrowcast.errors import SpecError
from narrowcast.errors.wording import did_you_mean
from narrowcast.metrics.accuracy import Accuracy
from narrowcast.metrics.agreement import Agreement
from narrowcast.metrics.allclose import AllClose
from narrowcast.metrics.answers import AnswerMatch
from narrowcast.metrics.base import Metric
from narrowcast.metrics.cosine import Cosine
from narrowcast.metrics.entities import EntityF1
from narrowcast.metrics.error_rate import ErrorRate, characters, words
from narrowcast.metrics.installed import installed_names, load_installed, may_be_installed
from narrowcast.metrics.kl import KlDivergence
from narrowcast.metrics.log_mel import LogMelDistance
from narrowcast.metrics.mean_ap import MeanAveragePrecision
from narrowcast.metrics.neighbours import Neighbours
from narrowcast.metrics.overlap import F1, MeanIou
from narrowcast.metrics.perplexity import Perplexity
from narrowcast.metrics.ranks import Auc, Spearman
from narrowcast.metrics.regression import MeanError
from narrowcast.metrics.relative_l2 import RelativeL2
from narrowcast.metrics.retrieval import MEASURES, Ranking
from narrowcast.metrics.tags import TagF1, TagIou

METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        Cosine(),
        Neighbours(),
        RelativeL2(),
        AllClose(),
        KlDivergence(),
        LogMelDistance(),
        Agreement(),
        Accuracy(),
        Accuracy(k=5),
        F1(),
        EntityF1(),
        AnswerMatch(),
        TagF1(),
        TagIou(),
        Auc(),
        MeanError("mae", power=1),
        MeanError("rmse", power=2),
        Spearman(),
        *map(Ranking, MEASURES),
        Perplexity(),
        ErrorRate("wer", words),
        ErrorRate("cer", characters),
        MeanIou(),
        MeanAveragePrecision("map", overlaps=tuple(step / 20 for step in range(10, 20))),
        MeanAveragePrecision("map50", overlaps=(0.5,)),
    )
}


def get_metric(name: str) -> Metric:
    """Find a metric by name: one of `METRICS` in any case, `topK`, `ndcg@K` or an installed one."""
    plain = name.strip().casefold().replace("-", "_")
    if plain in METRICS:
        return METRICS[plain]
    if match := re.fullmatch(r"top_?([1-9][0-9]{0,5})", plain):
        return Accuracy(k=int(match[1]))
    if match := re.fullmatch(f"({'|'.join(MEASURES)})@([1-9][0-9]{{0,5}})", plain):
        return Ranking(match[1], int(match[2]))
    if may_be_installed(name.strip()):
        return load_installed(name.strip())
    known = [*METRICS, *installed_names()]
    raise SpecError(
        f'there is no metric "{name}"{did_you_mean(name, known)}: choose from {", ".join(known)}'
    )
