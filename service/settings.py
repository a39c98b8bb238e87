"""Configuration, from `NARROWCAST_*` environment variables."""

import base64
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    HttpUrl,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from narrowcast.errors import InputError
from narrowcast.files.limits import DEFAULT_LIMITS, Limits
from narrowcast.spec.faults import describe_faults

_GIB = 2**30
_HOUR = 3600
_PRIVATE = ("webhook_urls", "webhook_secrets")
_WORDS = BeforeValidator(lambda given: given.split() if isinstance(given, str) else given)
_Pause = Annotated[float, Field(gt=0, le=30 * 24 * _HOUR)]
# The example schedule of Standard Webhooks: ten tries in three days.
_RETRY_SECONDS = (5, 300, 1800, *(hours * _HOUR for hours in (2, 5, 10, 14, 20, 24)))


class Settings(BaseSettings):
    """docs/deployment.md describes each of these."""

    model_config = SettingsConfigDict(env_prefix="NARROWCAST_", env_ignore_empty=True, frozen=True)

    home: Path
    database_url: str | None = None
    blob_url: str | None = None
    require_keys: bool = False
    allow_hub: bool = False

    max_upload_bytes: ByteSize = Field(ByteSize(32 * _GIB), gt=0)
    max_unpacked_bytes: ByteSize = Field(ByteSize(64 * _GIB), gt=0)
    max_members: int = Field(DEFAULT_LIMITS.members, gt=0)
    max_graph_depth: int = Field(DEFAULT_LIMITS.graph_depth, gt=0)
    max_queued_jobs: int = Field(1000, gt=0)
    max_inspection_seconds: float = Field(600, gt=0)
    max_inspection_memory_bytes: ByteSize = Field(ByteSize(768 * 2**20), gt=0)

    max_job_seconds: float = Field(24 * 3600, gt=0)
    max_job_memory_bytes: ByteSize | None = Field(None, gt=0)
    job_variables: Annotated[tuple[str, ...], NoDecode, _WORDS] = ()
    max_lost_workers: int = Field(5, gt=0)
    worker_grace_seconds: float = Field(30, ge=1)
    cache_bytes: ByteSize = ByteSize(8 * _GIB)
    retention_days: float | None = Field(None, gt=0, le=36500)

    webhook_urls: Annotated[tuple[HttpUrl, ...], NoDecode, _WORDS] = ()
    webhook_secrets: Annotated[tuple[SecretStr, ...], NoDecode, _WORDS] = ()
    webhook_retry_seconds: Annotated[tuple[_Pause, ...], NoDecode, _WORDS] = _RETRY_SECONDS

    @field_validator("webhook_secrets")
    @classmethod
    def _check_secrets(
        cls, secrets: tuple[SecretStr, ...], known: ValidationInfo
    ) -> tuple[SecretStr, ...]:
        urls = known.data.get("webhook_urls", secrets)
        keys = [key for each in secrets for key in signing_keys(each)]
        if len(secrets) != len(urls) or not all(map(_is_signing_key, keys)):
            raise ValueError(
                f"each of the {len(urls)} addresses in NARROWCAST_WEBHOOK_URLS needs a secret, "
                "such as `echo whsec_$(openssl rand -base64 32)` prints, or several with "
                "commas between them"
            )
        return secrets

    @property
    def limits(self) -> Limits:
        return Limits(
            unpacked_bytes=int(self.max_unpacked_bytes),
            members=self.max_members,
            graph_depth=self.max_graph_depth,
        )


def signing_keys(secrets: SecretStr) -> list[str]:
    """A receiver has both its old secret and its new one while it changes over."""
    return secrets.get_secret_value().split(",")


def _is_signing_key(secret: str) -> bool:
    with suppress(ValueError):
        key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
        return 24 <= len(key) <= 64
    return False


def load_settings(home: Path) -> Settings:
    try:
        return Settings(home=home)
    except ValidationError as error:
        names = (f"NARROWCAST_{str(fault['loc'][0]).upper()}" for fault in error.errors())
        # The value of such a setting must not reach a log.
        private = [fault for fault in error.errors() if fault["loc"][0] in _PRIVATE]
        what = (
            private[0]["msg"].removeprefix("Value error, ") if private else describe_faults(error)
        )
        raise InputError(f"correct {' and '.join(names)}: {what}") from None
