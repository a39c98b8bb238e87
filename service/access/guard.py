"""Keeps other web sites, strangers behind a proxy and oversized bodies away from the routes."""

import ipaddress
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from narrowcast.service.access.requirement import KeyRequirement
from narrowcast.service.errors import ForbiddenError, HttpError
from narrowcast.service.problems import problem

MAX_JSON_BYTES = 4 * 2**20
_UPLOAD_PATHS = ("/v1/models", "/v1/datasets")
_PROXY_HEADER = re.compile(r"forwarded|x-forwarded-.*|x-real-ip|via")
_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache, private",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """Without keys, a foreign `Host` means DNS rebinding, and a foreign `Origin` a forgery."""

    def __init__(self, app: ASGIApp, *, keys: KeyRequirement) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _RESPONSE_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        answer = self._app
        try:
            await self._admit(Headers(scope=scope))
        except HttpError as error:
            answer = problem(error.status, str(error))
        if scope["path"] not in _UPLOAD_PATHS:
            receive = _capped(receive)
        await answer(scope, receive, send_with_headers)

    async def _admit(self, headers: Headers) -> None:
        if (sign := _sign_of_a_stranger(headers)) and not await self._keys.holds():
            raise ForbiddenError(
                f"{sign}, and a server without API keys answers only its own machine: "
                "use 127.0.0.1, or run `narrowcast keys create NAME` there"
            )
        host, origin = headers.get("host", ""), headers.get("origin")
        # A proxy may have rewritten Host. The browser's own word then settles it.
        same_origin = origin in (None, f"http://{host}", f"https://{host}")
        if not same_origin and headers.get("sec-fetch-site") != "same-origin":
            raise ForbiddenError(f'pages from the Origin "{origin}" may not call this server')


def _sign_of_a_stranger(headers: Headers) -> str | None:
    host = headers.get("host", "")
    if not is_loopback(re.sub(r":[0-9]+$", "", host)):
        return f'the Host "{host}" is not this machine'
    added = next(filter(_PROXY_HEADER.fullmatch, headers), None)
    return added and f"the header {added} shows a proxy"


def _capped(receive: Receive) -> Receive:
    """FastAPI reads a JSON body whole, even before it checks the key."""
    received = 0

    async def receive_capped() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > MAX_JSON_BYTES:
            raise HTTPException(413, f"the body is over the limit of {MAX_JSON_BYTES} bytes")
        return message

    return receive_capped
