"""Sends a blob, or one range of it (RFC 9110, section 14)."""

import base64
import itertools
import re
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from narrowcast.service.errors import RangeError
from narrowcast.service.storage.blobs import BlobStore


def attachment(name: str) -> dict[str, str]:
    """A header that names the download, whatever characters the name has (RFC 6266)."""
    plain, exact = re.sub(r"[^A-Za-z0-9._-]", "_", name), quote(name, safe="")
    return {"Content-Disposition": f"attachment; filename=\"{plain}\"; filename*=UTF-8''{exact}"}


def send_blob(
    blobs: BlobStore, request: Request, *, sha256: str, size: int, name: str, media_type: str
) -> Response:
    etag = f'"{sha256}"'
    wanted = None
    if request.headers.get("If-Range", etag) == etag:
        wanted = _parse_range(request.headers.get("Range", ""), size)
    start, stop = wanted or (0, size)
    headers = attachment(name) | {
        "ETag": etag,
        "Repr-Digest": f"sha-256=:{base64.b64encode(bytes.fromhex(sha256)).decode()}:",
        "Accept-Ranges": "bytes",
        "Content-Length": str(stop - start),
    }
    if wanted:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    status = 206 if wanted else 200
    if request.method == "HEAD":
        return Response(None, status, headers, media_type)
    chunks = blobs.stream(sha256, start, stop)
    first = next(chunks)  # a fault here can still be answered with a status
    return StreamingResponse(itertools.chain([first], chunks), status, headers, media_type)


def _parse_range(header: str, size: int) -> tuple[int, int] | None:
    """None means the whole file, which is the answer to malformed and multiple ranges too."""
    match = re.fullmatch(r"bytes=([0-9]{0,19})-([0-9]{0,19})", header.strip())
    if match is None or not any(match.groups()):
        return None
    first, last = match.groups()
    if first and last and int(last) < int(first):
        return None
    if first:
        start, stop = int(first), min(int(last) + 1, size) if last else size
    else:
        start, stop = max(size - int(last), 0), size
    if start >= stop:
        raise RangeError(
            f"the range lies outside the file's {size} bytes",
            headers={"Content-Range": f"bytes */{size}"},
        )
    return start, stop
