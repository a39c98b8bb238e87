"""The client's HTTP: keys, retries, and problem documents as exceptions."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx

from narrowcast.errors import InputError, LimitError, ServerError

_PASSING_STATUSES = {429, 502, 503, 504}
_MAX_PAUSE_SECONDS = 5

Result = TypeVar("Result")


class _PassingError(ServerError):
    """A fault that may be gone at the next try."""


class _AbsentError(InputError):
    """The server has no such record."""


class Connection:
    def __init__(self, url: str, api_key: str | None, retry_seconds: float) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError(f"the server's address must start with http:// or https://: {url!r}")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key holds characters that no key has: copy it again")
        try:
            self._http = httpx.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
                timeout=httpx.Timeout(60, connect=10),
            )
        except httpx.InvalidURL as error:
            raise InputError(f"the server's address {url!r} is invalid: {error}") from None
        self._retry_seconds = retry_seconds
        self._has_answered = False

    def call(self, method: str, path: str, **options: Any) -> bytes:
        """Every request of the client is safe to repeat, so this retries them all."""
        tries = 0

        def call() -> bytes:
            nonlocal tries
            tries += 1
            with self.open(method, path, **options) as response:
                return response.read()

        try:
            return self.retrying(call)
        except _AbsentError:
            if method == "DELETE" and tries > 1:  # an earlier try did it, and lost its answer
                return b""
            raise

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """One try, whose body has not been read."""
        try:
            with self._http.stream(method, path, **options) as response:
                self._has_answered = True
                if not response.is_success:
                    raise _as_error(response)
                yield response
        except httpx.TransportError as error:
            address = self._http.base_url.copy_with(userinfo=b"")
            raise _PassingError(
                f"no answer from {address} ({error}): check the address and that "
                "`narrowcast serve` is running"
            ) from error

    def retrying(self, action: Callable[[], Result]) -> Result:
        first_failure, pause = None, 0.1
        while True:
            try:
                return action()
            except _PassingError as error:
                first_failure = first_failure or time.monotonic()
                # A server that has never answered is more likely mistyped than restarting.
                patience = self._retry_seconds / (1 if self._has_answered else 30)
                if time.monotonic() + pause - first_failure > patience:
                    raise ServerError(str(error)) from error.__cause__
            time.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    def close(self) -> None:
        self._http.close()


def _as_error(response: httpx.Response) -> Exception:
    response.read()
    try:
        detail = str(response.json()["detail"])
    except (ValueError, KeyError, TypeError):  # a proxy's own page
        detail = f"{response.url.path} answered {response.status_code} {response.reason_phrase}"
    if response.status_code in _PASSING_STATUSES:
        return _PassingError(detail)
    if response.status_code == 404:
        return _AbsentError(detail)
    if response.status_code == 413:
        return LimitError(detail)
    return InputError(detail) if response.is_client_error else ServerError(detail)
