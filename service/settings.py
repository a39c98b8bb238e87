"""Configuration, from `NARROWCAST_*` environment variables."""

from pathlib import Path

from pydantic import ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from narrowcast.errors import InputError
from narrowcast.files.limits import DEFAULT_LIMITS, Limits
from narrowcast.spec import describe_faults

_GIB = 2**30


class Settings(BaseSettings):
    """docs/deployment.md describes each of these."""

    model_config = SettingsConfigDict(env_prefix="NARROWCAST_", env_ignore_empty=True, frozen=True)

    home: Path
    database_url: str | None = None
    blob_url: str | None = None
    require_keys: bool = False

    max_upload_bytes: ByteSize = Field(ByteSize(32 * _GIB), gt=0)
    max_unpacked_bytes: ByteSize = Field(ByteSize(64 * _GIB), gt=0)
    max_members: int = Field(DEFAULT_LIMITS.members, gt=0)
    max_graph_depth: int = Field(DEFAULT_LIMITS.graph_depth, gt=0)
    max_queued_jobs: int = Field(1000, gt=0)
    max_inspection_seconds: float = Field(600, gt=0)
    max_inspection_memory_bytes: ByteSize = Field(ByteSize(768 * 2**20), gt=0)

    max_job_seconds: float = Field(24 * 3600, gt=0)
    max_job_memory_bytes: ByteSize | None = Field(None, gt=0)
    max_lost_workers: int = Field(5, gt=0)
    worker_grace_seconds: float = Field(30, ge=1)
    cache_bytes: ByteSize = ByteSize(8 * _GIB)

    @property
    def limits(self) -> Limits:
        return Limits(
            unpacked_bytes=int(self.max_unpacked_bytes),
            members=self.max_members,
            graph_depth=self.max_graph_depth,
        )


def load_settings(home: Path) -> Settings:
    try:
        return Settings(home=home)
    except ValidationError as error:
        names = (f"NARROWCAST_{str(fault['loc'][0]).upper()}" for fault in error.errors())
        raise InputError(f"correct {' and '.join(names)}: {describe_faults(error)}") from None
