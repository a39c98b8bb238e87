"""How raw files (images, text, tables) become a model's inputs."""

from pydantic import BaseModel, ConfigDict


class Preprocessing(BaseModel):
    """Options for datasets that are not already arrays."""

    model_config = ConfigDict(frozen=True, extra="forbid")
