"""Look at fp32's own scores for signs that the data does not suit the model."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction

from narrowcast.data.summary import Guess
from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted
from narrowcast.measure.harness import Harness
from narrowcast.measure.scoring import Scorer
from narrowcast.metrics import get_metric
from narrowcast.metrics.base import Array, Metric, Pair
from narrowcast.metrics.classes import OfLogits
from narrowcast.metrics.custom import CustomMetric
from narrowcast.metrics.requirements import Requirement
from narrowcast.metrics.retrieval import Ranking
from narrowcast.validate.chance import CLEAR_OF_CHANCE, Skill, measure_skill

_MOST_SAMPLES, _MOST_VALUES = 512, 10**7
_BORNE_OUT = 0.5
"""Labels bear out a guess if fp32 covers this share of the way from chance to a perfect score."""
_UNREAD_TEXT, _LEAST_UNREAD_PERPLEXITY = 0.1, 100
"""A model cannot read a text whose perplexity is this share of its vocabulary, and so large."""
_CHECK = "the preprocessing (scaling, channel order, tokenizer) and the labels' order and numbering"


@dataclass(frozen=True)
class Baseline:
    doubt: str | None = None
    """This says why the samples may not be like real inputs, which leaves a verdict unverified."""
    warnings: list[str] = field(default_factory=list)
    scores: list[str] = field(default_factory=list)
    """These are those of fp32's scores that mean something by themselves."""
    nan_sample: int | None = None
    """The original gives only NaN for this sample."""
    providers: Mapping[str, str] = field(default_factory=dict)
    """On a real GPU, this says where each node of the original runs."""


def review_baseline(harness: Harness, scorer: Scorer) -> Baseline:
    """Raise `DataError` for data that is plainly wrong."""
    dataset = harness.split.dataset
    if dataset.generated:
        return Baseline("no data was given")
    nan_sample = min(scorer.nan_samples, default=None)
    if nan_sample is not None and len(scorer.nan_samples) == scorer.samples:
        raise DataError(
            f"the original model gives only NaN, for {dataset.name(nan_sample)} and every other "
            "sample: check the samples for a NaN or an infinity, their scaling, and the model's "
            "weights"
        )
    doubts = [note.doubt for note in dataset.notes if isinstance(note, Guess)]
    warnings, scores, unread, skills = [], [], [*_unjudged(harness)], []
    reads_well = False
    for index, requirement in enumerate(harness.requirements):
        metric = requirement.metric
        output = next((output for own, output in scorer.fp32 if own == index), None)
        if output is None:
            continue
        score = _checked_score(requirement, scorer.fp32[index, output].terms)
        if metric.name == "perplexity":
            vocabulary = _examples(requirement, output, scorer, most=1)[0].fp32.shape[-1]
            if score >= max(_UNREAD_TEXT * vocabulary, _LEAST_UNREAD_PERPLEXITY):
                unread.append(
                    f"the original's perplexity is {score:,.0f} among {vocabulary:,} tokens, so "
                    "the tokenizer may not be the model's own"
                )
            reads_well = True
        elif not metric.needs_labels:
            continue
        elif metric.reads_text:
            reads_well |= score <= 1 - _BORNE_OUT
        elif not isinstance(metric, CustomMetric):
            pairs = _examples(requirement, output, scorer)
            skill = measure_skill(metric, pairs)
            if skill is not None and skill.share < CLEAR_OF_CHANCE:
                skill = _skill_at_ranking(metric, pairs) or skill
            warnings += _judge_skill(requirement, skill)
            skills.append(skill)
        scores.append(f"{metric.name} {score:.4g}")
    if doubts and dataset.has_labels and not skills:
        skills.append(_skill_as_classifier(harness, scorer))
    if reads_well or any(skill is not None and skill.share >= _BORNE_OUT for skill in skills):
        doubts = []
    return Baseline(next(iter([*unread, *doubts]), None), warnings, scores, nan_sample)


def _unjudged(harness: Harness) -> Iterator[str]:
    """A search leaves as it is a model that no sample reaches. A checked one may be anything."""
    split, members = harness.split, harness.workload.interface.members
    steered = {split.dataset.member(each.steering[0]) for each in split.subsets if each.steering}
    judged = {split.dataset.member(each.held_out[0]) for each in split.subsets if each.held_out}
    changed = steered or {each.name for each in members}
    if len(members) > 1 and (left := changed - judged):
        yield f"no judged sample goes to {quoted(sorted(map(str, left)))}: give samples for it"


def _skill_as_classifier(harness: Harness, scorer: Scorer) -> Skill | None:
    """Labels that no metric reads can still bear out a guess, if they are the output's classes."""
    model = harness.workload.interface
    accuracy = Requirement(get_metric("accuracy"), 0, absolute=False, model=model)
    with suppress(DataError):
        pairs = _examples(accuracy, model.members[0].outputs[0].name, scorer)
        return measure_skill(accuracy.metric, pairs)
    return None


def _skill_at_ranking(metric: Metric, pairs: list[Pair]) -> Skill | None:
    """A good model of a rare event may never choose it, and still rank its samples first."""
    if not isinstance(metric, OfLogits) or metric.decisions(pairs[0]).fp32.shape[2:] != (2,):
        return None
    skill = measure_skill(get_metric("auc"), pairs)
    return skill if skill and skill.share >= CLEAR_OF_CHANCE else None


def _checked_score(requirement: Requirement, terms: Array) -> float:
    metric = requirement.metric
    if math.isnan(score := metric.score(terms)):
        lacking = "only one class" if metric.name == "auc" else "no object to detect"
        raise DataError(
            f"the samples hold {lacking}, so {metric.name} cannot judge any plan: give other data, "
            "or choose another metric"
        )
    if metric.reads_text and score >= 1 - CLEAR_OF_CHANCE:
        raise DataError(
            f"the original model's {metric.name} is {score:.3g} on this data, and writing nothing "
            "scores 1: check the references, their language and the preprocessing, or leave the "
            "references out to compare with fp32's text"
        )
    if isinstance(metric, Ranking) and len({*metric.score_range(terms)}) == 1:
        raise DataError(
            f"every order of the candidates has the same {metric.name} ({score:.3g}) on this data, "
            "so it cannot judge any plan: check --group-column, give each query candidates of "
            f"different relevance, or choose a cutoff below {metric.k}"
        )
    return score


def _judge_skill(requirement: Requirement, skill: Skill | None) -> list[str]:
    """Refuse labels that have nothing to do with the outputs. A weak model may be a real one."""
    if skill is None or skill.share >= CLEAR_OF_CHANCE:
        return []
    found = (
        f"original model's {requirement.metric.name} is {skill.score:.3g} on this data, and "
        f"{skill.chance:.3g} with the labels shuffled"
    )
    if skill.is_luck:
        raise DataError(
            f"the {found}, so it does no better than chance: check {_CHECK}, or choose a metric "
            "that compares with fp32, such as agreement"
        )
    return [f"The {found}. Unless it is that weak, check {_CHECK}."]


def _examples(
    requirement: Requirement, output: str, scorer: Scorer, most: int = _MOST_SAMPLES
) -> list[Pair]:
    """Return fp32's pairs of one output in the first batches."""
    pairs, samples, values = [], 0, 0
    for batch, outputs in scorer.examples():
        whole = replace(batch, late_share=Fraction(0))
        if (pair := requirement.pairs(outputs, outputs, whole).get(output)) is not None:
            pairs.append(replace(pair, batch=replace(pair.batch, feed={})))
            samples, values = samples + len(batch.samples), values + pair.fp32.size
        if samples >= most or values > _MOST_VALUES:
            break
    return pairs
