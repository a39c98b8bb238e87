"""What a dataset holds, without the samples. This module is light enough for the API process."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from narrowcast.graph.vocabulary import Vocabulary
from narrowcast.spec.preprocessing import Preprocessing

Span = tuple[float, float]
"""The least value and the greatest."""
ROW_SUMS = " (row sums)"
"""With this after its name, an array of labels has a second span, which shows if it is one-hot."""


class Caveat(str):
    """A note that says why a job may fail, or measure something else than was meant."""


class Guess(Caveat):
    """A caveat that the inputs may not be made as the model's real ones are.

    The verdict is then unverified, unless labels bear the guess out.
    """

    @property
    def doubt(self) -> str:
        return self[:1].lower() + self[1:].removesuffix(".")


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class ArrayInfo(_Record):
    dtype: str = Field(description="As NumPy names it, or `string`")
    shape: tuple[int, ...]
    position: int | None = Field(None, description="The input it feeds if its name matches none")


class Layout(_Record):
    """The arrays of one file, standing for all files like it."""

    file: str
    arrays: dict[str, ArrayInfo]


class ColumnInfo(_Record):
    name: str = Field(description="From the header; else its number, from 1")
    numeric: bool
    whole: bool = Field(False, description="Every value is a whole number")
    categorical: bool = Field(False, description="A few values, repeated")
    values: list[str] | None = Field(None, description="The distinct texts, if they are few")
    span: Span | None = Field(None, description="The least and the greatest of its numbers")
    fault: str | None = Field(None, description="Why it cannot serve as numbers or as labels")
    names: list[str] | None = Field(None, description="What its numbers stand for, from 0")


class ClipInfo(_Record):
    name: str
    frames: int
    rate: int

    @property
    def seconds(self) -> float:
        return self.frames / self.rate


class AudioInfo(_Record):
    longest: ClipInfo
    rates: list[int] = Field(description="The sampling rates that occur")
    preprocessor: dict[str, Any] = Field({}, description="From `preprocessor_config.json`")


class DatasetInfo(_Record):
    """Enough to tell, without the files, whether a dataset fits a model."""

    format: str
    samples: int
    has_labels: bool = Field(description="Under the default options")
    layouts: list[Layout] = Field([], description="Of array data; at most the first few hundred")
    columns: list[ColumnInfo] = Field([], description="Of a table, or of the files' labels")
    list_columns: list[str] = Field([], description="Such as a text's words, or an image's boxes")
    has_header: bool = Field(False, description="The columns' names come from the file")
    attachments: list[str] = Field([], description="Such as `tokenizer.json`")
    defaults: Preprocessing = Field(Preprocessing(), description="What the attachments say")
    notes: list[str] = Field([], description="Choices made while reading")
    warnings: list[str] = Field([], description="Those of the notes that say what was left out")
    spans: dict[str, Span] = Field({}, description="Of an upload's arrays of labels or indexes")
    tokenizer: Vocabulary | None = None
    audio: AudioInfo | None = None
    image_settings: dict[str, Any] = Field({}, description="From `preprocessor_config.json`")

    @model_validator(mode="before")
    @classmethod
    def _list_caveats(cls, given: Any) -> Any:
        """A stored note is plain text, so those that are caveats are listed apart."""
        notes = given.get("notes", ()) if isinstance(given, dict) else ()
        caveats = [note for note in notes if isinstance(note, Caveat)]
        return given | {"warnings": caveats} if caveats else given
