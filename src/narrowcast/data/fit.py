"""Tells from summaries alone whether a dataset can feed a model."""

from narrowcast.data import generated
from narrowcast.data.formats import FORMATS
from narrowcast.data.formats.base import Fit
from narrowcast.data.summary import DatasetInfo
from narrowcast.data.text.limits import check_index_arrays
from narrowcast.errors import DataError
from narrowcast.graph.signature import ModelInfo
from narrowcast.spec import Spec

FEWEST_SAMPLES = 2


def fit_dataset(
    info: DatasetInfo | None, model: ModelInfo, spec: Spec, *, needs_labels: bool
) -> Fit:
    """Raise `DataError` unless the data fits. None stands for generated inputs."""
    if info is None:
        generated.check_generable(model)
        return Fit(generated.SAMPLES_PER_MEMBER * len(model.members), False, [generated.NOTE])
    fit = FORMATS[info.format].fit(info, model, spec)
    check_sample_count(fit.samples)
    check_index_arrays(info, model)
    if fit.label_obstacle and needs_labels:
        raise DataError(fit.label_obstacle)
    return fit


def check_sample_count(samples: int) -> None:
    if samples < FEWEST_SAMPLES:
        raise DataError(
            f"the data has too few samples ({samples}): give at least {FEWEST_SAMPLES}, one to "
            "steer the search and one to hold out, and a few hundred for a verdict to rely on"
        )
