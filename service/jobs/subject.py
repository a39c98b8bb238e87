"""Says which model, data, job and date a report or a download is of."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Self

from narrowcast.client.resources import SHORT_ID_LENGTH, JobState

if TYPE_CHECKING:
    from narrowcast.service.storage.tables import JobRow

_NAME_BYTES = 80  # two of them and the rest must fit a file system's 255


@dataclass(frozen=True, kw_only=True)
class Subject:
    model: str
    data: str | None
    time: datetime
    version: int | None = None
    tuned_model: str | None = None
    """A check judges this model."""
    job_id: str | None = None

    @classmethod
    def of(cls, job: "JobRow | JobState") -> Self:
        return cls(
            model=job.model_name,
            data=job.dataset_name,
            time=job.created_at,
            version=job.model_version,
            tuned_model=job.tuned_model_name,
            job_id=job.id,
        )

    @property
    def title(self) -> str:
        return f"{self.model} v{self.version}" if self.version else self.model

    @property
    def details(self) -> list[str]:
        parts = [
            self.tuned_model and f"Check of {self.tuned_model}",
            self.data or "Generated inputs",
            self.job_id and f"job {self.job_id}",
            f"{self.time.astimezone(UTC):%Y-%m-%d %H:%M} UTC",
        ]
        return list(filter(None, parts))

    @property
    def stem(self) -> str:
        """Return the start of a file's name, such as `sentiment_v3_reviews_2026-01-31_4f2a9c`."""
        parts = [
            _plain(self.model),
            self.version and f"v{self.version}",
            self.data and _plain(self.data),
            f"{self.time.astimezone(UTC):%Y-%m-%d}",
            self.job_id and self.job_id[-SHORT_ID_LENGTH:],
        ]
        return "_".join(part for part in parts if part)


def _plain(name: str) -> str:
    """Drop a file's ending, but not that of `bert-1.5`, and what a file system would refuse."""
    stem = re.sub(r"(?<=.)\.[A-Za-z]{2,7}$", "", name)
    return re.sub(r"[^\w.-]+", "-", stem).encode()[:_NAME_BYTES].decode(errors="ignore").strip(".-")
