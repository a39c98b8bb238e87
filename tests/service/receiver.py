"""A receiver of notices, on loopback."""

import base64
import hmac
import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

KEY = b"thirty-two bytes, only for tests"
SECRET = f"whsec_{base64.b64encode(KEY).decode()}"


@contextmanager
def deaf_address() -> Iterator[str]:
    """Yield an address that refuses connections, and that no other test can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


class Notice(NamedTuple):
    id: str
    event: dict
    is_signed: bool
    answer: int


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        """The signature is checked by the standard's words, not by the library that made it."""
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), self.server.answer
        message_id, time = self.headers["webhook-id"], self.headers["webhook-timestamp"]
        digest = hmac.digest(KEY, f"{message_id}.{time}.".encode() + body, "sha256")
        signatures = self.headers["webhook-signature"].split(" ")
        is_signed = f"v1,{base64.b64encode(digest).decode()}" in signatures
        self.server.notices.append(Notice(message_id, json.loads(body), is_signed, answer))
        self.send_response(answer)
        for header in self.server.headers.items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_) -> None:
        pass


class Receiver(HTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.notices: list[Notice] = []
        self.answer, self.headers = 204, {}
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/private-token"
        self.settings = {"webhook_urls": self.url, "webhook_secrets": SECRET}
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()

    def about(self, job_id: str) -> list[Notice]:
        return [notice for notice in self.notices if notice.event["data"]["id"] == job_id]

    def __exit__(self, *_) -> None:
        self.shutdown()
        self.server_close()
