"""How raw files (images, text, audio, tables) become a model's inputs."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from narrowcast.spec.options import option

Side = Annotated[int, Field(ge=1, le=16384)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
_LONGEST_SETTING = 1000
_NESTED_SETTINGS = ("image_processor", "feature_extractor", "audio_processor")


class Preprocessing(BaseModel):
    """Options for datasets that are not already arrays. They win over a dataset's own settings."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    columns: tuple[str, ...] | None = option(
        None,
        "Input columns",
        "A table's text or feature columns, by name or by number from 1, with commas.",
        min_length=1,
    )
    label_column: str | None = option(
        None, "Label column", "A table's labels: a name, a number or none."
    )
    classes: tuple[str, ...] | None = option(
        None, "Classes", "The classes' names, in the order of the model's scores.", min_length=1
    )
    max_length: int | None = option(
        None, "Tokens per text", "The tokens that are kept of each text.", ge=2, le=2**20
    )
    resize: Side | tuple[Side, Side] | None = option(
        None, "Resize", "An image's shorter side, or both, such as 480x640.", syntax="N|HxW"
    )
    max_side: Side | None = option(
        None, "Longest side", "A limit on an image's longer side after resizing."
    )
    crop: Side | tuple[Side, Side] | None = option(
        None, "Centre crop", "The centre of an image that is kept.", syntax="N|HxW"
    )
    letterbox: bool | None = option(
        None, "Letterbox", "Fit each image in whole, and pad with grey."
    )
    interpolation: Interpolation | None = option(
        None, "Interpolation", "How images are resized: bilinear, unless the data says otherwise."
    )
    scale: Positive | None = option(
        None, "Pixel scale", "Multiplies the 0..255 pixels: 1/255, unless the data says otherwise."
    )
    mean: tuple[Finite, ...] | None = option(
        None, "Mean", "Subtracted from the scaled pixels. Per channel, with commas.", syntax="R,G,B"
    )
    std: tuple[Positive, ...] | None = option(
        None, "Standard deviation", "Divides the pixels after that.", syntax="R,G,B"
    )
    bgr: bool | None = option(
        None, "Blue first (BGR)", "Blue comes first, also in the mean and the standard deviation."
    )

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


def processor_settings(*configs: Mapping[str, Any]) -> dict[str, Any]:
    """Return an image or audio processor's settings, without the tables that follow from the rest.

    Transformers 5 nests them in `processor_config.json`, which then wins. Earlier releases keep
    them in `preprocessor_config.json`, which comes last in `configs`.
    """
    nested = (config.get(key) for config in configs for key in _NESTED_SETTINGS)
    settings = next((each for each in nested if isinstance(each, dict)), configs[-1])
    return {key: value for key, value in settings.items() if len(str(value)) <= _LONGEST_SETTING}
