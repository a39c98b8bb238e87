"""Picks a metric for a user who named none."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from narrowcast.graph.signature import TOKENS, MemberInfo, ValueInfo
from narrowcast.metrics.base import Array
from narrowcast.metrics.detections import looks_like_detector
from narrowcast.metrics.log_mel import looks_like_wave

_SMALLEST_VOCABULARY = 1000
_CLASS_NAMES = re.compile(r"logit|prob|class|label|softmax|tags", re.IGNORECASE)
_SCORE_NAMES = re.compile(r"logit|score|similarity", re.IGNORECASE)
_MASK_NAMES = re.compile(r"logit|seg|class", re.IGNORECASE)
EMBEDDING_NAMES = re.compile(r"embed|hidden|pool|feature", re.IGNORECASE)
_QUERY_NAMES = re.compile(r"query|question|^qid$", re.IGNORECASE)

_DISCRETE = ("int32", "int64", "bool", "string")


@dataclass(frozen=True)
class LabelForm:
    """This says enough about a dataset's labels to choose a metric. The default is a class."""

    shape: tuple[int, ...] = ()
    """This is the shape of one batch's labels."""
    are_binary: bool = False
    sum_to_one: bool = False
    """Each row is one-hot, or a distribution over the classes."""
    has_fractions: bool = False

    @classmethod
    def of(cls, batches: list[Array]) -> Self:
        if any(labels.dtype.kind not in "biuf" for labels in batches):
            return cls()
        values = np.concatenate([labels[np.isfinite(labels)] for labels in batches])
        sums = np.concatenate([labels.sum(-1).ravel() for labels in batches])
        return cls(
            batches[0].shape,
            are_binary=bool(np.isin(values, (0, 1)).all()),
            sum_to_one=bool(values.min(initial=0) >= 0 and np.allclose(sums, 1, atol=1e-3)),
            has_fractions=bool((values != values.astype(np.int64)).any()),
        )

    def are_per_value(self, output: ValueInfo) -> bool:
        """Return whether each of a sample's several values has a label of its own."""
        if not output.is_float or len(self.shape) != len(output.shape or ()) or self.sum_to_one:
            return False
        sizes = list(zip(self.shape[1:], (output.shape or ())[1:], strict=True))
        fits = all(own == dim or (own > 1 and not isinstance(dim, int)) for own, dim in sizes)
        return fits and any(own > 1 for own, _ in sizes)


def choose_metric(
    model: MemberInfo, output: ValueInfo, labels: LabelForm | None, group_column: str | None = None
) -> tuple[str, str]:
    """A metric's name, and the reason for it."""
    about = f'"{output.name}"'
    if model.writes_text:
        return "wer", "the model writes text"
    if _predicts_tokens(model, output):
        return "perplexity", f"{about} looks like a language model's logits"
    if looks_like_detector(model):
        return "map", "the outputs look like a detector's boxes and scores"
    unlabelled = _without_labels(model, output)
    if unlabelled[0] in ("log_mel", "cosine"):
        return unlabelled
    if _QUERY_NAMES.search(group_column or "") and _is_one_number(output):
        return "ndcg", f"the data is grouped by query and {about} is one score to rank by"
    if labels is None:
        return unlabelled
    is_one_mask = unlabelled[0] == "miou" and labels.shape[1:2] == (1,)
    if labels.are_per_value(output) and not is_one_mask:
        if labels.are_binary:
            return "tag_f1", f"the labels are 0 or 1 for each value of {about}"
        return "rmse", f"the labels hold a number for each value of {about}"
    if _may_classify(output) and not (labels.has_fractions and _is_one_number(output)):
        return "accuracy", f"the data has labels and {about} looks like class scores"
    if _is_one_number(output):
        if _SCORE_NAMES.search(output.name):
            return "spearman", f"the data has labels and {about} looks like a score to rank by"
        return "rmse", f"the data has labels and {about} is one number"
    if len(output.shape or ()) == 3 and _CLASS_NAMES.search(output.name):
        return "accuracy", f"the data has labels and {about} looks like class scores for each token"
    return unlabelled


def choose_guard(model: MemberInfo, output: ValueInfo) -> str:
    """Name the metric that holds one output to fp32's."""
    return "kl" if _predicts_tokens(model, output) else _without_labels(model, output)[0]


def scores_tokens(output: ValueInfo) -> bool:
    """Return whether an output looks like a tagger's: scores of a few classes for each token."""
    shape = output.shape or ()
    has_classes = len(shape) == 3 and shape[2] in range(2, _SMALLEST_VOCABULARY)
    return has_classes and output.is_float and _is_named_as_classes(output)


def _is_named_as_classes(output: ValueInfo) -> bool:
    return bool(_CLASS_NAMES.search(output.name)) or output.producer in ("Softmax", "LogSoftmax")


def _without_labels(model: MemberInfo, output: ValueInfo) -> tuple[str, str]:
    about = f'"{output.name}"'
    if looks_like_wave(model, output):
        return "log_mel", f"{about} looks like a waveform"
    if EMBEDDING_NAMES.search(output.name):
        return "cosine", f"{about} looks like an embedding"
    if len(output.shape or ()) == 4 and _MASK_NAMES.search(output.name):
        return "miou", f"{about} looks like class scores for each pixel"
    if output.dtype in _DISCRETE:
        return "agreement", f"{about} holds decisions and the data has no labels"
    named_so = _is_named_as_classes(output)
    if named_so and output.producer == "Sigmoid" and not _is_one_number(output):
        return "tag_iou", f"{about} looks like a probability for each tag"
    if named_so and _may_classify(output):
        return "agreement", f"{about} looks like class scores and the data has no labels"
    return "relative_l2", "nothing more is known about the outputs"


def _predicts_tokens(model: MemberInfo, output: ValueInfo) -> bool:
    inputs = {value.name for value in model.inputs}
    if TOKENS not in inputs or "logits" not in output.name or len(output.shape or ()) != 3:
        return False
    if inputs & {"token_type_ids", "decoder_input_ids"}:  # a masked or an encoder-decoder model
        return False
    classes = (output.shape or [None])[-1]
    return model.is_causal or not isinstance(classes, int) or classes >= _SMALLEST_VOCABULARY


def _is_one_number(output: ValueInfo) -> bool:
    return output.is_float and output.shape is not None and set(output.shape[1:]) <= {1}


def _may_classify(output: ValueInfo) -> bool:
    if output.kind != "tensor" or not output.is_float or output.shape is None:
        return True
    dims = [dim for dim in output.shape[1:] if dim != 1]
    return len(dims) == 1 or (not dims and output.producer == "Sigmoid")
