"""How raw files (images, text, audio, tables) become a model's inputs."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

Side = Annotated[int, Field(ge=1, le=16384)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
_LONGEST_SETTING = 1000


class Preprocessing(BaseModel):
    """Options for datasets that are not already arrays. They win over a dataset's own settings."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    columns: tuple[str, ...] | None = Field(
        None, min_length=1, description="A table's text or feature columns: names, or 1, 2, ..."
    )
    label_column: str | None = Field(None, description="A name or a number; `none` for no labels")
    classes: tuple[str, ...] | None = Field(
        None, min_length=1, description="The classes' names, in the order of the model's scores"
    )
    max_length: int | None = Field(None, ge=2, le=2**20, description="Tokens kept of each text")
    resize: Side | tuple[Side, Side] | None = Field(
        None, description="An image's shorter side, or its height and width"
    )
    max_side: Side | None = Field(None, description="A limit on the longer side after resizing")
    crop: Side | tuple[Side, Side] | None = Field(None, description="The centre that is kept")
    letterbox: bool | None = Field(None, description="Fit the whole image in, and pad with grey")
    interpolation: Interpolation | None = Field(None, description="Default: bilinear")
    scale: Positive | None = Field(None, description="Multiplies 0..255 pixels; default 1/255")
    mean: tuple[Finite, ...] | None = Field(None, description="Subtracted after scaling")
    std: tuple[Positive, ...] | None = Field(None, description="Divides after that")
    bgr: bool | None = Field(None, description="Blue comes first, also in `mean` and `std`")

    @field_validator("columns", "classes", "mean", "std", mode="before")
    @classmethod
    def _split_commas(cls, value: object) -> object:
        if isinstance(value, str | int | float):
            value = str(value).split(",")
        if isinstance(value, list | tuple):
            return [str(part).strip() for part in value]
        return value

    @field_validator("label_column", mode="before")
    @classmethod
    def _accept_number(cls, value: object) -> object:
        return str(value) if isinstance(value, int) else value

    @field_validator("resize", "crop", mode="before")
    @classmethod
    def _split_sides(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        if not re.fullmatch(r"\s*[0-9]{1,9}\s*([x×,]\s*[0-9]{1,9}\s*)?", value):
            raise ValueError("write one side, such as 256, or height and width, such as 480x640")
        sides = [int(side) for side in re.findall("[0-9]+", value)]
        return sides if len(sides) == 2 else sides[0]

    def over(self, defaults: "Preprocessing") -> Self:
        """These options, and `defaults` for the others. A geometry is taken whole or not at all."""
        inherited = defaults.model_dump(exclude_none=True)
        if self.resize is not None or self.letterbox:
            for name in ("resize", "crop", "max_side"):
                inherited.pop(name, None)
        return self.model_validate(inherited | self.model_dump(exclude_none=True))


def class_names(config: Mapping[str, Any]) -> list[str]:
    """Return the classes that a `config.json` names, in the order of the model's scores."""
    by_index = config.get("id2label")
    if not isinstance(by_index, dict):
        return []
    return [str(by_index.get(str(index), index)) for index in range(len(by_index))]


def short_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the long tables of a `preprocessor_config.json`, which follow from the rest."""
    return {key: value for key, value in config.items() if len(str(value)) <= _LONGEST_SETTING}
