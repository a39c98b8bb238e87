"""Serves a folder as the repository `ann/tiny`, as far as the Hub's own library needs."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c" * 40


@contextmanager
def mock_hub(folder):
    """Yields the Hub's URL, and the list of the files that it has sent."""
    files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
    sent = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path, body = urlsplit(self.path).path, None
            name = path.removeprefix("/ann/tiny/resolve/").partition("/")[2]
            if path.startswith("/api/models/ann/tiny/tree/"):
                entries = [{"type": "file", "path": n, "size": 1, "oid": COMMIT} for n in files]
                body = json.dumps(entries).encode()
            elif name in files:
                body = files[name]
                sent.extend([name] if self.command == "GET" else [])
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()
