"""Tell from their signatures whether one model can stand in for another."""

import re
from pathlib import PurePath

from narrowcast.errors import ModelError
from narrowcast.errors.wording import quoted
from narrowcast.graph.signature import MemberInfo, ModelInfo


def pair_members(original: ModelInfo, tuned: ModelInfo) -> dict[str, str]:
    """Return the tuned model's graph for each of the original's, or raise `ModelError`."""
    if tuned.is_checkpoint:
        raise ModelError(
            "the tuned model is a checkpoint: give the ONNX model that is to be judged"
        )
    pairs = {}
    for member in original.members:
        # Other tools add a suffix, as in `encoder_model_quantized.onnx`.
        suffixed = re.compile(rf"{re.escape(PurePath(member.name).stem)}[\W_]")
        only = len(original.members) == len(tuned.members) == 1
        found = [each for each in tuned.members if each.name == member.name] or [
            each for each in tuned.members if only or suffixed.match(each.name)
        ]
        if len(found) != 1:
            raise ModelError(
                f'the original has the graph "{member.name}" but the tuned model has '
                f"{quoted(each.name for each in tuned.members)}: give both the same graphs"
            )
        _check_interface(member, found[0])
        pairs[member.name] = found[0].name
    return pairs


def _check_interface(original: MemberInfo, tuned: MemberInfo) -> None:
    for side in ("inputs", "outputs"):
        wanted, found = ([v.name for v in getattr(each, side)] for each in (original, tuned))
        if {*wanted} - {*found} or (side == "inputs" and {*found} - {*wanted}):
            raise ModelError(
                f"the original has the {side} {quoted(wanted)} but the tuned model has "
                f"{quoted(found)}: give two versions of one model, with the same names"
            )
