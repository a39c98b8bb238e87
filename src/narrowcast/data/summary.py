"""What a dataset holds, without the samples. This module is light enough for the API process."""

from pydantic import BaseModel, ConfigDict, Field


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class ArrayInfo(_Record):
    dtype: str = Field(description="As NumPy names it, or `string`")
    shape: tuple[int, ...]


class Layout(_Record):
    """The arrays of one file, standing for all files like it."""

    file: str
    arrays: dict[str, ArrayInfo]


class ColumnInfo(_Record):
    name: str
    numeric: bool


class DatasetInfo(_Record):
    """Enough to tell, without the files, whether a dataset fits a model."""

    format: str
    samples: int
    has_labels: bool = Field(description="Under the default options")
    layouts: list[Layout] = Field([], description="Of array data; at most the first few hundred")
    columns: list[ColumnInfo] = Field([], description="Of a table")
    has_header: bool = Field(False, description="The columns' names come from the file")
    attachments: list[str] = Field([], description="Such as `tokenizer.json`")
