"""Keeps other web sites and oversized bodies away from the routes."""

import ipaddress
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from narrowcast.service.problems import problem

MAX_JSON_BYTES = 4 * 2**20
_UPLOAD_PATHS = ("/v1/models", "/v1/datasets")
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

    def __init__(self, app: ASGIApp, *, loopback_only: bool) -> None:
        self._app, self._loopback_only = app, loopback_only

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

        refusal = self._refusal(Headers(scope=scope))
        if scope["path"] not in _UPLOAD_PATHS:
            receive = _capped(receive)
        await (problem(403, refusal) if refusal else self._app)(scope, receive, send_with_headers)

    def _refusal(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if self._loopback_only and not is_loopback(re.sub(r":[0-9]+$", "", host)):
            return (
                f'the Host "{host}" is not this machine: use 127.0.0.1, '
                "or set NARROWCAST_REQUIRE_KEYS=true behind a proxy"
            )
        # A proxy may have rewritten Host. The browser's own word then settles it.
        same_origin = origin in (None, f"http://{host}", f"https://{host}")
        if not same_origin and headers.get("sec-fetch-site") != "same-origin":
            return f'pages from the Origin "{origin}" may not call this server'
        return None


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
