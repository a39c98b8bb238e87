"""Checks, from summaries alone, that tokens stay within a model's tables."""

from collections.abc import Iterator

from narrowcast.data.settings import TOKENIZER
from narrowcast.data.summary import Caveat, DatasetInfo, Guess
from narrowcast.data.text.inputs import TokenInputs, find_ids
from narrowcast.errors import DataError
from narrowcast.graph.signature import MemberInfo, ModelConfig, ModelInfo

_SAME_VOCABULARY = 0.95
"""Two tokenizers of one model give this share of their tokens the same id, or more."""
_PADDED_TABLE = 0.97
"""A tokenizer fills this share of its model's table, or more. Added tokens take the rest."""


def most_tokens(member: MemberInfo, config: ModelConfig) -> int | None:
    """An encoder without a table of positions runs on longer texts than its config names."""
    limits = member.positions, config.positions if member.is_causal else None
    return min(filter(None, limits), default=None)


def vocabulary_size(inputs: TokenInputs, config: ModelConfig) -> int | None:
    return inputs.member.table_rows.get(inputs.ids.name, config.vocabulary)


def check_tokenizer(info: DatasetInfo, inputs: TokenInputs, config: ModelConfig) -> list[str]:
    """Raise `DataError` for what is plainly another model's tokenizer, and note a doubtful one."""
    given, own, size = info.tokenizer, config.tokenizer, vocabulary_size(inputs, config)
    if given and own and (overlap := given.overlap(own)) < _SAME_VOCABULARY:
        raise DataError(
            f"the data's {TOKENIZER} is the tokenizer of another model: only about {overlap:.0%} "
            "of its tokens have the id that the model folder's own gives them. Leave it out, and "
            "the folder's is used"
        )
    if (used := given or own) is None or size is None:
        return []
    found = f"{TOKENIZER} has {used.size:,} tokens but the model's vocabulary has {size:,}"
    if used.size > size:  # the texts may yet hold none of the others
        risk = "a text with one of the last would stop the job"
        return [Caveat(f"The {found}, and {risk}: check that it is this model's own.")]
    if own is None and used.size < _PADDED_TABLE * size:
        return [Guess(f"The data's {found}: put the model's own in its folder.")]
    return []


def check_index_arrays(info: DatasetInfo, model: ModelInfo) -> None:
    """Raise `DataError` if an array of ids is longer, or holds larger ones, than tables allow."""
    if len(model.members) == 1 and (fault := next(_index_faults(info, model), None)):
        raise DataError(fault)


def _index_faults(info: DatasetInfo, model: ModelInfo) -> Iterator[str]:
    (member,) = model.members
    for name, rows in member.table_rows.items():
        if name in info.spans and (greatest := info.spans[name][1]) >= rows:
            yield (
                f'"{name}" holds the id {greatest:,.0f} but the model\'s table for it has {rows:,} '
                "rows: make the ids with this model's own tokenizer or vocabulary"
            )
    ids, most = find_ids(member, by_name_only=True), most_tokens(member, model.config)
    if ids is None or ids.batch_axis or most is None:
        return
    for layout in info.layouts:
        shape = layout.arrays[ids.name].shape if ids.name in layout.arrays else ()
        if len(shape) > 1 and shape[-1] > most:
            yield (
                f'"{ids.name}" in {layout.file} has {shape[-1]:,} tokens, past the model\'s '
                f"{most:,} positions: shorten the samples"
            )
