"""The service's own errors. Each carries its HTTP status."""

from collections.abc import Mapping
from typing import ClassVar

from narrowcast.errors import InputError, NarrowcastError, ServerError


class HttpError(NarrowcastError):
    status: ClassVar[int]

    def __init__(self, detail: str, *, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.headers = headers


class BadRequestError(HttpError, InputError):
    status = 400


class UnauthorizedError(HttpError, InputError):
    status = 401


class ForbiddenError(HttpError, InputError):
    status = 403


class NotFoundError(HttpError, InputError):
    status = 404


class ConflictError(HttpError, InputError):
    status = 409


class RangeError(HttpError, InputError):
    status = 416


class QueueFullError(HttpError, InputError):
    status = 429


class DamagedBlobError(HttpError, ServerError):
    """Stored bytes are missing, or do not match their hash."""

    status = 500


class StorageUnavailableError(HttpError, ServerError):
    """The database or the blob store is out of reach. Trying again may work."""

    status = 503


class StorageFullError(HttpError, ServerError):
    status = 507
