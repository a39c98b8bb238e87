"""Word and character error rates of the text that a model writes."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Levenshtein

from narrowcast.data.batch import Batch, Outputs
from narrowcast.errors import DataError
from narrowcast.errors.wording import shape_text
from narrowcast.graph.signature import LOGITS, TEXT, MemberInfo, ValueInfo
from narrowcast.metrics.base import TINY, Array, Metric, Pair
from narrowcast.metrics.pairing import make_pair, with_real_steps
from narrowcast.metrics.selection import Selection
from narrowcast.metrics.softmax import divergence, total_variation

_ERRORS, _LENGTH, _EDITS, _STEPS, _FLIPS = range(5)
"""The columns of the terms. Edits are against fp32's text, and flips are expected ones."""
_EDITS_PER_FLIP = 0.5
"""The share of words that change, over the share of steps that flip. Many flips only move a
comma or a letter's frame: this is about what Whisper and wav2vec 2.0 both show in int8."""
_TRUSTED_EDITS = 4
"""With this many, the edits that were counted weigh as much as those that the logits predict."""


def words(text: str) -> list[str]:
    """Split into lowercase runs of letters, digits and apostrophes. Accents are kept."""
    plain = (
        unicodedata.normalize("NFC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    )
    kept = (c if c in "'_" or unicodedata.category(c)[0] in "LNM" else " " for c in plain)
    return "".join(kept).split()


def characters(text: str) -> str:
    return " ".join(words(text))


@dataclass(frozen=True, kw_only=True)
class TextPair(Pair):
    """This pair holds the logits of each step, and beside them the text of each row."""

    tuned_text: Sequence[str] | None
    """This is None if the candidate only scored fp32's tokens and wrote nothing of its own."""
    fp32_text: Sequence[str]


class ErrorRate(Metric):
    """The edits that turn the references into the model's texts, over the references' length."""

    higher_is_better = False
    always_absolute = True
    counts_labels = True
    reads_text = True

    def __init__(
        self, name: str, units: Callable[[str], Sequence[str]], *, labelled: bool = True
    ) -> None:
        self.name, self._units, self.needs_labels = name, units, labelled
        self.drift_power = 1.0 if labelled else 0.5

    def against_fp32(self) -> Metric:
        return ErrorRate(self.name, self._units, labelled=False)

    def misfit(self, model: MemberInfo, output: ValueInfo) -> str | None:
        if model.writes_text:
            return None
        return "it needs the folder of an encoder-decoder or a CTC model, which writes text"

    def reads(self, outputs: Sequence[str], named: str | None) -> Sequence[str]:
        return LOGITS, TEXT

    def own_pairs(
        self, tuned: Outputs, fp32: Outputs, batch: Batch, output: str | None
    ) -> dict[str, Pair]:
        batch, logits = with_real_steps(batch, fp32), Selection(LOGITS, LOGITS)
        pair = make_pair(tuned[LOGITS], fp32[LOGITS], batch, logits, None)
        if TEXT not in fp32:
            return {TEXT: pair}
        # Noise that was added to fp32's logits comes with fp32's very own text.
        wrote = tuned is fp32 or tuned[TEXT] is not fp32[TEXT]
        rows = len(fp32[TEXT]) - batch.filler_rows
        own, original = (list(map(str, each[TEXT][:rows])) for each in (tuned, fp32))
        return {TEXT: TextPair(**vars(pair), tuned_text=own if wrote else None, fp32_text=original)}

    def terms(self, pair: Pair) -> Array:
        assert isinstance(pair, TextPair), "a probe has only a drift"
        references = _references(pair) if self.needs_labels else pair.fp32_text
        texts = zip(references, pair.fp32_text, pair.tuned_text or pair.fp32_text, strict=True)
        terms = np.zeros((len(references), 5))
        for row, each in zip(terms, texts, strict=True):
            reference, fp32, tuned = map(self._units, each)
            row[_ERRORS], row[_LENGTH] = Levenshtein.distance(reference, tuned), len(reference)
            row[_EDITS] = np.nan if pair.tuned_text is None else Levenshtein.distance(fp32, tuned)
        terms = terms.reshape(len(pair.fp32), -1, 5).sum(1)  # a whole feed may have several rows
        terms[:, _FLIPS], terms[:, _STEPS] = _over_steps(total_variation, pair)
        return np.asarray(terms)

    def score(self, terms: Array) -> float:
        return float(terms[:, _ERRORS].sum() / max(terms[:, _LENGTH].sum(), 1))

    def drift(self, pair: Pair) -> Array:
        total, steps = _over_steps(divergence, pair)
        return np.asarray(total / np.maximum(steps, 1))

    def stand_in(self, terms: Array, fp32_terms: Array, drifts: Array) -> Array:
        """Estimate each sample's added errors from the logits, over the mean reference's length.

        Noise flips a step's token about as often as the total variation says. That predicts the
        edits against fp32's text, until enough of them have been counted. Against references,
        slight noise mends nearly as many errors as it makes: what is left grows like the KL
        divergence, and can never exceed the edits.
        """
        flips, steps, length = terms[:, _FLIPS], terms[:, _STEPS], max(terms[:, _LENGTH].sum(), 1)
        errors = _EDITS_PER_FLIP * flips * length / max(steps.sum(), 1)
        if not np.isnan(edits := terms[:, _EDITS]).any():
            evidence = max(errors.sum(), edits.sum())
            errors += (edits - errors) * evidence / (evidence + _TRUSTED_EDITS)
        if self.needs_labels and (divergences := drifts * steps).any():
            harmful = min(divergences.sum() / max(flips.sum(), TINY), 1)
            errors = harmful * errors.sum() * divergences / divergences.sum()
        return np.asarray(errors * len(terms) / length)


def _over_steps(distance: Callable[[Array, Array], Array], pair: Pair) -> tuple[Array, Array]:
    """Return each sample's sum of a distance over its real steps, and their number."""
    fp32, tuned = (a.reshape(len(a), -1, a.shape[-1]) for a in (pair.fp32, pair.tuned))
    real = fp32.any(-1)
    by_step = np.zeros(real.shape)
    by_step[real] = distance(fp32[real], tuned[real])
    return by_step.sum(1), real.sum(1)


def _references(pair: TextPair) -> list[str]:
    labels = np.empty(0) if pair.batch.labels is None else pair.batch.labels
    if labels.dtype.kind not in "USO" or labels.size != len(pair.fp32_text):
        raise DataError(
            f"the labels are {labels.dtype.name} {shape_text(labels.shape)} but an error rate "
            "needs one reference text for each sample: give texts, or leave the labels out"
        )
    return [each.decode() if isinstance(each, bytes) else str(each) for each in labels.flat]
