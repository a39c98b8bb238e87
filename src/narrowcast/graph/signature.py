"""Describe a model's inputs and outputs. This module is light enough for the API process."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from narrowcast.graph.vocabulary import Vocabulary

Dim = int | str | None
TOKENS = "input_ids"
"""The input that holds a language model's token ids."""
LOGITS, TEXT = "logits", "text"
"""The outputs of a workload that writes text: scores as [rows, steps, vocabulary], with zeros
after each row's last step, and a string for each row. A probe gives no text."""
NOISE = "narrowcast.noise"
"""While a random graph is measured, this input selects its noise. Added nodes are named so too."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class ValueInfo(_Record):
    """Describe one input or output of a model."""

    name: str
    kind: Literal["tensor", "sequence", "map", "sparse", "unknown"] = "tensor"
    dtype: str | None = Field(description="Of the elements, as NumPy names it, or `string`")
    shape: list[Dim] | None = Field(description="Sizes, symbols or nulls; null for any rank")
    optional: bool = Field(False, description="An input that may be left out")
    producer: str | None = Field(None, description="The op type that computes an output")

    @property
    def batch_axis(self) -> int:
        """Return the axis whose name marks it as the batch, or 0 if there is none."""
        named = (axis for axis, dim in enumerate(self.shape or ()) if is_batch_symbol(dim))
        return next(named, 0)

    @property
    def is_float(self) -> bool:
        return "float" in (self.dtype or "")


class MemberInfo(_Record):
    """Describe one ONNX file of a model set."""

    name: str
    inputs: list[ValueInfo] = Field(description="Without weights that are listed as inputs")
    defaults: list[ValueInfo] = Field([], description="Stored values that a feed may override")
    outputs: list[ValueInfo]
    opset: int | None = Field(description="Of the default domain")
    op_counts: dict[str, int]
    parameters: int = Field(0, description="Elements in all initializers")
    table_rows: dict[str, int] = Field({}, description="Of the table that an input indexes")
    positions: int | None = Field(None, description="The tokens that its position table holds")
    is_causal: SkipJsonSchema[bool] = Field(False, exclude=True)
    """A workload sets this where the logits are known to predict each next token."""
    is_random: SkipJsonSchema[bool] = Field(False, exclude=True)
    """Some op draws random numbers. This is known during a job, and never stored or sent."""

    @property
    def writes_text(self) -> bool:
        """Tell whether these are the outputs of a workload that generates or transcribes text."""
        types = {value.name: value.dtype for value in self.outputs}
        return LOGITS in types and types.get(TEXT) == "string"


class ModelConfig(_Record):
    """Describe what a model folder holds beside its graphs."""

    companions: list[str] = Field([], description="Configs, the tokenizer and any other files")
    vocabulary: int | None = None
    positions: int | None = Field(None, description="The most tokens that a text may have")
    tokenizer: Vocabulary | None = None
    head_size: int | None = None
    decoder_prompt: list[int | None] = Field(
        [], description="An encoder-decoder's first tokens; null where it chooses, as a language"
    )
    languages: list[int] = Field([], description="The tokens that it may choose there")
    end_tokens: list[int] = []
    suppressed_tokens: list[int] = Field([], description="These are never written")
    suppressed_first: list[int] = Field([], description="No text starts with these")
    architecture: str | None = Field(None, description="Its class in Transformers")
    modules: list[tuple[str, str]] = Field([], description="`modules.json`'s kinds and folders")
    is_multi_label: bool = False
    provider: str | None = Field(None, description="Where `genai_config.json` runs the model")
    classes: list[str] = Field([], description="Their names, in the order of the model's scores")
    preprocessor: dict[str, Any] = Field(
        {}, description="The settings of its image or audio processor, without long tables"
    )
    paths: SkipJsonSchema[dict[str, Path]] = Field({}, exclude=True, repr=False)
    """This says where each companion lies during a job. It is never stored or sent."""

    @property
    def is_pooled(self) -> bool:
        return any(kind == "Pooling" for kind, _ in self.modules)

    @property
    def has_tokenizer(self) -> bool:
        return not {"tokenizer.json", "tokenizer_config.json"}.isdisjoint(self.companions)


class ModelInfo(_Record):
    """Describe a model, or a set of models that are tuned together."""

    members: list[MemberInfo] = Field(description="None in a checkpoint, which a job exports")
    size_bytes: int = Field(description="With external data")
    sha256: str
    config: ModelConfig = Field(ModelConfig(), description="Empty unless the model is a folder")
    source: str | None = Field(None, description="Its address on the Hub, with the commit")

    @property
    def is_checkpoint(self) -> bool:
        return not self.members

    def member(self, name: str | None) -> MemberInfo:
        """Return the member with this file name, or the first member if `name` is None."""
        return next(member for member in self.members if name in (None, member.name))


def is_batch_symbol(dim: Dim) -> bool:
    return isinstance(dim, str) and "batch" in dim.lower()
