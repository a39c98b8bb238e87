"""Streams the `file` field of a multipart request to disk.

Starlette's own parser would take a body of any size, and leave it in a file without a name.
"""

import hashlib
import re
import unicodedata
from pathlib import Path
from typing import BinaryIO

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from narrowcast.errors import InputError, LimitError
from narrowcast.service.errors import BadRequestError
from narrowcast.service.storage.blobs import HashedFile

REQUEST_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["file"],
                "properties": {"file": {"type": "string", "format": "binary"}},
            }
        }
    },
}
_HOW = "send multipart/form-data with one field named `file`, as `curl -F file=@PATH` does"
_ENVELOPE_BYTES = 16 * 2**10
_BATCH_BYTES = 2**20
_NAME_LENGTH = 200
_DISK_NAME_LENGTH = 50  # characters, of up to four bytes each


async def receive_file(request: Request, folder: Path, limit: int) -> tuple[str, HashedFile]:
    """The name that the client gave, made harmless, and the file."""
    media_type, options = parse_options_header(request.headers.get("Content-Type"))
    if media_type.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError(f"the request holds no file: {_HOW}")
    _check_size(int(request.headers.get("Content-Length", 0)) - _ENVELOPE_BYTES, limit)
    path = folder / "upload"
    try:
        with path.open("wb") as file:
            form = _Form(options[b"boundary"], file)
            received, batch = 0, bytearray()
            async for data in request.stream():
                received += len(data)
                _check_size(received - _ENVELOPE_BYTES, limit)
                batch += data
                if len(batch) >= _BATCH_BYTES:
                    await run_in_threadpool(form.parser.write, bytes(batch))
                    batch.clear()
            form.parser.write(bytes(batch))
    except FormParserError as error:
        raise BadRequestError(f"the body is malformed ({error}): {_HOW}") from None
    if not form.ended:
        raise BadRequestError("the upload ended before its closing boundary: send it again")
    if form.name is None:
        raise InputError(f"the request holds no file: {_HOW}")
    _check_size(path.stat().st_size, limit)
    return form.name, HashedFile(path, form.digest.hexdigest(), path.stat().st_size)


def disk_name(name: str) -> str:
    """All of an upload's name that ever reaches the file system, where messages pick it up."""
    return re.sub(r"[^\w.-]", "_", name)[-_DISK_NAME_LENGTH:].strip(".") or "upload"


class _Form:
    def __init__(self, boundary: bytes, file: BinaryIO) -> None:
        self.name: str | None = None
        self.digest = hashlib.sha256()
        self.ended = False
        self._file, self._in_file = file, False
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": self._write,
                "on_end": self._end,
            },
        )

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _begin_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition, self._in_file = b"", options.get(b"name") == b"file"
        if self._in_file:
            if self.name is not None:
                raise InputError("the request holds several files: send them as one zip")
            self.name = _clean_name(options.get(b"filename", b"").decode(errors="replace"))

    def _write(self, data: bytes, start: int, end: int) -> None:
        if self._in_file:
            part = memoryview(data)[start:end]
            self.digest.update(part)
            self._file.write(part)

    def _end(self) -> None:
        self.ended = True


def _clean_name(name: str) -> str:
    base = re.split(r"[/\\]", name)[-1]
    visible = "".join(char for char in base if unicodedata.category(char) not in ("Cc", "Cf"))
    return visible.strip()[-_NAME_LENGTH:] or "upload"


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise LimitError(
            f"the upload is over the limit of {limit:,} bytes: send a smaller file, "
            "or raise NARROWCAST_MAX_UPLOAD_BYTES"
        )
