"""Tell tokenizers apart without their files."""

import heapq
import zlib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

_SAMPLED_TOKENS = 200


class Vocabulary(BaseModel):
    """A summary of a `tokenizer.json`: a bottom-k sketch (Cohen and Kaplan) of its tokens."""

    model_config = ConfigDict(frozen=True)

    size: int = Field(description="One more than the largest id, without added tokens")
    sample: list[int] = Field(description="The least checksums of a token with its id")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self | None:
        """Return None if the settings list no tokens."""
        try:
            ids = settings["model"]["vocab"]
            if not isinstance(ids, dict):  # Unigram's is a list, with scores
                ids = {token: index for index, (token, _) in enumerate(ids)}
            sums = {zlib.crc32(ascii(pair).encode()) for pair in ids.items()}
            return cls(size=max(ids.values()) + 1, sample=heapq.nsmallest(_SAMPLED_TOKENS, sums))
        except (KeyError, TypeError, ValueError):
            return None

    def overlap(self, other: "Vocabulary") -> float:
        """Estimate the share of the smaller one's tokens that have the same id in both."""
        reach = min(self.sample[-1], other.sample[-1])
        ours, theirs = ({each for each in one.sample if each <= reach} for one in (self, other))
        return len(ours & theirs) / max(min(len(ours), len(theirs)), 1)
