import numpy as np
import pytest

from narrowcast.data.batch import Batch
from narrowcast.errors import DataError, SpecError
from narrowcast.metrics.bounds import estimate
from narrowcast.metrics.choice import LabelForm
from narrowcast.metrics.resolve import resolve_requirements
from narrowcast.spec import Spec
from narrowcast.validate.verdicts import judge
from tests.data.helpers import signature, tokens, writer
from tests.metrics.helpers import normal

MODEL = writer(*tokens("input_ids"))


class Written:
    """Score a model's texts and logits against fp32's, all in one batch."""

    def __init__(self, name, fp32, tuned, references=None, **batch):
        (self.requirement,), _ = resolve_requirements(
            Spec(metric=name), MODEL, labels=LabelForm() if references is not None else None
        )
        self.metric = metric = self.requirement.metric
        labels = None if references is None else np.array(references)
        batch = Batch({}, **{"samples": tuple(range(len(fp32["logits"]))), **batch}, labels=labels)
        (pair,), (own,) = (self.requirement.pairs(x, fp32, batch).values() for x in (tuned, fp32))
        self.drifts = metric.drift(pair)
        if "text" in fp32:
            self.terms, self.fp32_terms = metric.terms(pair), metric.terms(own)
            self.score = metric.score(self.terms)

    @property
    def stand_in(self):
        return self.metric.stand_in(self.terms, self.fp32_terms, self.drifts).mean()


def said(*texts):
    return {"logits": normal(0, len(texts), 3, 6), "text": np.array(texts)}


def as_text(logits):
    words = [" ".join(f"w{token}" for token in row) for row in logits.argmax(-1)]
    return {"logits": logits, "text": np.array(words)}


def test_errors_are_summed_over_the_corpus():
    references = ["It\u2019s a café, OK?", "one two three four five six", ""]
    fp32 = said("it's A cafe\u0301 ok", "one two three four five six", "")
    tuned = said("its a café ok", "one three four five six", "uh")
    assert Written("wer", fp32, fp32, references).score == 0
    assert Written("wer", fp32, tuned, references).score == 3 / 10
    assert Written("cer", fp32, tuned, references).score == (1 + 4 + 2) / (14 + 27)
    assert Written("wer", tuned, fp32).score == 3 / 10
    assert Written("wer", fp32, tuned, references, samples=(0,)).score == 3 / 10
    assert Written("wer", fp32, tuned, samples=(0, 1), filler_rows=1).score == 2 / 10


def test_a_vowel_sign_is_part_of_its_word():
    assert Written("wer", said("किताब है"), said("कताब है")).score == 1 / 2


@pytest.mark.parametrize("name", ["wer", "kl", "agreement"])
def test_padded_steps_do_not_count(name):
    fp32 = normal(0, 4, 5, 6)
    sides = fp32, fp32 + normal(1, 4, 5, 6)
    plain = Written(name, *map(as_text, sides))
    padded = [as_text(x) | {"logits": np.pad(x, [(0, 0), (0, 3), (0, 0)])} for x in sides]
    source = np.arange(8) < np.full((4, 1), 2)  # the padding of the input is not the output's
    longer = Written(name, *padded, real_tokens=source)
    probed = Written(name, *({"logits": each["logits"]} for each in padded))
    assert 0 < longer.score == pytest.approx(plain.score)
    assert longer.drifts == pytest.approx(plain.drifts) == probed.drifts


@pytest.mark.parametrize("labelled", [False, True])
def test_the_stand_in_foresees_the_loss_before_any_text_is_written(labelled):
    logits, rng = 3 * normal(0, 400, 20, 6), np.random.default_rng(1)
    truth = as_text(logits + rng.gumbel(size=logits.shape))["text"] if labelled else None
    fp32, tuned = as_text(logits), as_text(logits + 0.5 * normal(2, *logits.shape))
    real = Written("wer", fp32, tuned, truth)
    loss = real.score - real.metric.score(real.fp32_terms)
    foreseen = Written("wer", fp32, fp32 | {"logits": tuned["logits"]}, truth).stand_in
    assert loss / 3 < foreseen < 3 * loss
    assert 0.8 * loss < real.stand_in < 3 * loss
    harmless = Written("wer", fp32, tuned | {"text": fp32["text"].copy()}, truth)
    assert harmless.stand_in < loss / 20


def test_the_stand_in_does_not_take_a_shift_in_time_for_errors():
    """A CTC model that says each letter a frame later diverges widely, and writes the same."""
    logits, right = 9 * normal(0, 200, 20, 6), ["a b c d"] * 200
    fp32 = {"logits": logits, "text": np.array(right)}
    tuned = {"logits": np.roll(logits, 1, 1), "text": np.array(["a b c x", *right[1:]])}
    assert 1 / 800 < Written("wer", fp32, tuned, right).stand_in < 0.01


@pytest.mark.parametrize(
    ("count", "worse", "better", "verdict"),
    [
        (64, 0, 0, "likely"),
        (640, 1, 0, "confirmed"),
        (64, 3, 4, "likely"),
        (64, 2, 0, "inconclusive"),
        (64, 12, 1, "rejected"),
    ],
)
def test_the_verdict_counts_whole_utterances(count, worse, better, verdict):
    right, wrong = "a b c d e f g h", "a b c d x x x x"
    same = [right] * (count - worse - better)
    fp32 = said(*[right] * worse, *[wrong] * better, *same)
    tuned = said(*[wrong] * worse, *[right] * better, *same)
    written = Written("wer", fp32, tuned, [right] * count)
    measured = estimate(written.requirement, written.terms, written.fp32_terms)
    assert measured.loss == pytest.approx((worse - better) / 2 / count)
    assert judge(measured, 0.01, 0.96, smooth_loss=0.005) == verdict


def test_a_metric_that_cannot_read_the_outputs_says_so():
    for model, options, cause in [
        (signature(*tokens("input_ids")), {"metric": "wer"}, "which writes text"),
        (MODEL, {"metric": "perplexity"}, "do not continue its input"),
        (MODEL, {"metric": "agreement", "output": "text"}, "scored by wer and cer"),
    ]:
        with pytest.raises(SpecError, match=cause):
            resolve_requirements(Spec(**options), model, labels=None)
    with pytest.raises(DataError, match="one reference text for each sample"):
        Written("wer", said("a", "b"), said("a", "b"), [1, 2])
