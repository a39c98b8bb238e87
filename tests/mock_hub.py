"""Serves a folder as the repository `ann/tiny`, as far as the Hub's own library needs."""

import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
_API = "/api/models/ann/tiny"


@dataclass
class Hub:
    url: str = ""
    sent: list = field(default_factory=list)
    revisions: set = field(default_factory=lambda: {"main"})
    """These name the one commit. Its files are served only under its own hash."""
    refusals: dict = field(default_factory=dict)
    """A path that ends so gets this status and these headers."""


@contextmanager
def mock_hub(folder):
    hub = Hub()

    def answer(path, is_sent):
        files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
        name = path.removeprefix(f"/ann/tiny/resolve/{COMMIT}/")
        if refusal := next((r for end, r in hub.refusals.items() if path.endswith(end)), None):
            return *refusal, b""
        if path == f"{_API}/tree/{COMMIT}":
            entries = [{"type": "file", "path": n, "size": 1, "oid": COMMIT} for n in files]
            return 200, {}, json.dumps(entries).encode()
        if path.startswith(_API):
            if (path.removeprefix(_API).removeprefix("/revision/") or "main") not in hub.revisions:
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            return 200, {}, json.dumps({"id": "ann/tiny", "sha": COMMIT}).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        hub.sent += [name] * is_sent
        return 200, {}, files[name].read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, body = answer(unquote(urlsplit(self.path).path), self.command == "GET")
            self.send_response(status)
            headers |= {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
            for header in (*headers.items(), ("Content-Length", str(len(body)))):
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield hub
        finally:
            server.shutdown()
