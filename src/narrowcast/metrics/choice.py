"""Picks a metric for a user who named none."""

import re

from narrowcast.batch import TOKENS
from narrowcast.graph.signature import MemberInfo, ValueInfo
from narrowcast.metrics.detections import looks_like_detector
from narrowcast.metrics.log_mel import looks_like_wave

_SMALLEST_VOCABULARY = 1000
_CLASS_NAMES = re.compile(r"logit|prob|class|label|softmax", re.IGNORECASE)
_SCORE_NAMES = re.compile(r"logit|score|similarity", re.IGNORECASE)
_MASK_NAMES = re.compile(r"logit|seg|class", re.IGNORECASE)
EMBEDDING_NAMES = re.compile(r"embed|hidden|pool|feature", re.IGNORECASE)
_QUERY_NAMES = re.compile(r"query|question|^qid$", re.IGNORECASE)


def choose_metric(
    model: MemberInfo, output: ValueInfo, *, has_labels: bool, group_column: str | None = None
) -> tuple[str, str]:
    """A metric's name, and the reason for it."""
    about = f'"{output.name}"'
    if model.writes_text:
        return "wer", "the model writes text"
    if _predicts_tokens(model, output):
        return "perplexity", f"{about} looks like a language model's logits"
    if looks_like_detector(model):
        return "map", "the outputs look like a detector's boxes and scores"
    if looks_like_wave(model, output):
        return "log_mel", f"{about} looks like a waveform"
    if EMBEDDING_NAMES.search(output.name):
        return "cosine", f"{about} looks like an embedding"
    if _QUERY_NAMES.search(group_column or "") and _is_one_number(output):
        return "ndcg", f"the data is grouped by query and {about} is one score to rank by"
    if has_labels and _may_classify(output):
        return "accuracy", f"the data has labels and {about} looks like class scores"
    if has_labels and _is_one_number(output):
        if _SCORE_NAMES.search(output.name):
            return "spearman", f"the data has labels and {about} looks like a score to rank by"
        return "rmse", f"the data has labels and {about} is one number"
    if len(output.shape or ()) == 4 and _MASK_NAMES.search(output.name):
        return "miou", f"{about} looks like class scores for each pixel"
    if has_labels and len(output.shape or ()) == 3 and _CLASS_NAMES.search(output.name):
        return "accuracy", f"the data has labels and {about} looks like class scores for each token"
    named_so = _CLASS_NAMES.search(output.name) or output.producer in ("Softmax", "LogSoftmax")
    if named_so and _may_classify(output) and len(model.outputs) == 1:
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
