"""F1 over whole entities, as CoNLL's evaluation counts them (Tjong Kim Sang, 2002)."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.metrics.base import Array, Metric, Pair, uneven_terms
from narrowcast.metrics.classes import Decisions, read_decisions, read_labelled, text_positions
from narrowcast.metrics.overlap import F1

_TAG = re.compile(r"([BIESLU])[-_](.+)|([BI])")


class _TokenF1(F1):
    """This counts the tokens of entities, which move more smoothly than whole ones."""

    def __init__(self, outside: int, *, labelled: bool) -> None:
        self._outside, self.needs_labels = outside, labelled

    def decisions(self, pair: Pair) -> Decisions:
        decisions = read_decisions(pair)
        return replace(decisions, counted=text_positions(pair.batch, decisions.counted))

    def weights(self, classes: Array, unions: Array, is_binary: bool) -> Array:
        return np.where(classes == self._outside, 0, unions)


class EntityF1(Metric):
    """An entity is right if its kind, its first token and its last all are.

    Without the classes' names, class 0 is no entity, and each run of another class is one.
    """

    name = "entity_f1"
    counts_labels = True

    def __init__(self, classes: Sequence[str] = (), *, labelled: bool = True) -> None:
        self._classes, self.needs_labels = classes, labelled
        self.drift_power = 1.0 if labelled else 0.5
        is_unnamed = all(name.startswith("LABEL_") for name in classes)
        self._outside = classes.index("O") if "O" in classes else 0 if is_unnamed else -1
        self._tokens = _TokenF1(self._outside, labelled=labelled)

    def against_fp32(self) -> Metric:
        return EntityF1(self._classes, labelled=False)

    def with_classes(self, classes: Sequence[str]) -> Metric:
        return EntityF1(classes, labelled=self.needs_labels)

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        fits = output.shape is None or len(output.shape) == 2 + output.is_float
        return None if fits else "it needs a tag, or the tags' scores, for each token"

    def terms(self, pair: Pair) -> Array:
        """A sample's terms are twice its hits, both counts of entities, and its tokens' terms."""
        if self.needs_labels:
            decisions, truth = read_labelled(pair)
        else:
            decisions = self._tokens.decisions(pair)
            truth = decisions.choices(decisions.fp32)
        chosen, rows = decisions.choices(decisions.tuned), []
        shape = pair.as_run(pair.fp32).shape
        length = shape[-2] if decisions.has_scores else shape[-1]
        for at, tokens in enumerate(self._tokens.terms(pair)):
            places = np.flatnonzero(decisions.counted[at])
            found, true = (self._entities(tags[at], places, length) for tags in (chosen, truth))
            tagged = np.count_nonzero(truth[at][places] != self._outside)
            rows.append((2 * len(found & true), len(found) + len(true), tagged, tokens))
        return uneven_terms(rows)

    def score(self, terms: Array) -> float:
        total = sum(row[1] for row in terms)
        return sum(row[0] for row in terms) / total if total else 1.0

    def drift(self, pair: Pair) -> Array:
        return self._tokens.drift(pair)

    def stand_in(self, terms: Array, fp32_terms: Array, drifts: Array) -> Array:
        """One wrong token spoils its whole entity, so the tokens' loss grows by their length."""
        tuned, fp32 = (uneven_terms([row[3] for row in each]) for each in (terms, fp32_terms))
        length = 2 * sum(row[2] for row in fp32_terms) / max(sum(row[1] for row in fp32_terms), 1)
        return np.asarray(self._tokens.stand_in(tuned, fp32, drifts) * length)

    def witnesses(self, fp32_terms: Array) -> Array:
        return np.array([row[1] > 0 for row in fp32_terms], bool)

    def _entities(self, tags: Array, places: Array, length: int) -> set[tuple[str, int, int]]:
        """Return each entity's kind and ends. A sample may hold several texts of this length."""
        entities: list[tuple[str, int, int]] = []
        open_kind = None
        for place, tag in zip(places.tolist(), tags[places].tolist(), strict=True):
            prefix, kind = self._parts(tag)
            goes_on = kind == open_kind and entities[-1][1] // length == place // length
            if goes_on and prefix in "IEL":
                entities[-1] = kind, entities[-1][1], place
            elif tag != self._outside:
                entities.append((kind, place, place))
            open_kind = None if tag == self._outside or prefix in "ESLU" else kind
        return set(entities)

    def _parts(self, tag: int) -> tuple[str, str]:
        name = self._classes[tag] if 0 <= tag < len(self._classes) else str(tag)
        found = _TAG.fullmatch(name)
        return (found[1] or found[3], found[2] or "") if found else ("I", name)
