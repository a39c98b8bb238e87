"""Agreement with fp32's own choice of class."""

import numpy as np

from narrowcast.metrics.base import Array, Pair
from narrowcast.metrics.classes import (
    HitRate,
    hit_terms,
    kept_margins,
    near_width,
    per_sample,
    read_decisions,
)


class Agreement(HitRate):
    """Share of rows whose arg-max equals fp32's."""

    name = "agreement"
    reads_every_output = True
    drift_power = 0.5

    def terms(self, pair: Pair) -> Array:
        decisions = read_decisions(pair)
        chosen = decisions.choices(decisions.fp32)
        hits = decisions.choices(decisions.tuned) == chosen
        return hit_terms(hits, decisions.margins(chosen), decisions.counted)

    def stand_in(self, terms: Array, fp32_terms: Array, drifts: Array) -> Array:
        tuned, fp32 = kept_margins(terms), kept_margins(fp32_terms)
        return per_sample(flip_chances(tuned, fp32, near_width(fp32)), terms[:, 1])


def flip_chances(tuned: Array, fp32: Array, width: float) -> Array:
    """From margins of fp32's class: how likely each row was to flip.

    Close margins are spread about evenly, so one that falls by a tenth of their `width` stands
    for a tenth of a flip.
    """
    chances = np.where(fp32 < width, np.clip((fp32 - tuned) / width, 0, 1), tuned < 0)
    return np.where(np.isnan(fp32), np.nan, chances)
