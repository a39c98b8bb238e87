"""Streams the files of a multipart request to disk.

Starlette's own parser would take a body of any size, and leave it in a file without a name.
"""

import hashlib
import re
import unicodedata
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from narrowcast.client.resources import MAX_TAGS
from narrowcast.errors import InputError, LimitError
from narrowcast.errors.wording import did_you_mean
from narrowcast.files.limits import Limits
from narrowcast.service.errors import BadRequestError
from narrowcast.service.storage.blobs import HashedFile

_FIELDS = {
    "stored": "The id of a stored upload, which the files join in a new one",
    "address": "A model's `hf://` address, if the server allows it",
    "name": "As in the query",
    "tag": "As in the query",
}
BASE_FIELDS = {"stored", "address"}
"""Each of these names what the files join."""
_FILE = {
    "type": "string",
    "format": "binary",
    "description": "May be repeated, with paths for names. Several files are stored as one zip",
}
REQUEST_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "properties": {"file": _FILE}
                | {name: {"type": "string", "description": text} for name, text in _FIELDS.items()},
            }
        }
    },
}
_HOW = "send multipart/form-data with a field named `file`, as `curl -F file=@PATH` does"
_ENVELOPE_BYTES = 16 * 2**10
_BATCH_BYTES = 2**20
_FIELD_BYTES = 1000
_NAME_LENGTH = 200
_DISK_NAME_LENGTH = 50  # characters, of up to four bytes each


@dataclass
class Form:
    files: dict[PurePosixPath, HashedFile] = field(default_factory=dict)
    """By the paths that the client gave, made harmless."""
    fields: dict[str, str] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)


async def receive_form(request: Request, folder: Path, limit: int, limits: Limits) -> Form:
    media_type, options = parse_options_header(request.headers.get("Content-Type"))
    if media_type.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError(f"the request holds no file: {_HOW}")
    check_size(int(request.headers.get("Content-Length", 0)) - _ENVELOPE_BYTES, limit)
    try:
        with closing(_Reader(options[b"boundary"], folder, limits)) as reader:
            received, batch = 0, bytearray()
            async for data in request.stream():
                received += len(data)
                check_size(received - _ENVELOPE_BYTES, limit)
                batch += data
                if len(batch) >= _BATCH_BYTES:
                    await run_in_threadpool(reader.parser.write, bytes(batch))
                    batch.clear()
            await run_in_threadpool(reader.parser.write, bytes(batch))
    except FormParserError as error:
        raise BadRequestError(f"the body is malformed ({error}): {_HOW}") from None
    if not reader.ended:
        raise BadRequestError("the upload ended before its closing boundary: send it again")
    if not reader.form.files and not reader.form.fields.keys() & BASE_FIELDS:
        raise InputError(f"the request holds no file: {_HOW}")
    check_size(sum(file.size_bytes for file in reader.form.files.values()), limit)
    return reader.form


def disk_name(name: str) -> str:
    """All of an upload's name that ever reaches the file system, where messages pick it up."""
    return re.sub(r"[^\w.-]", "_", name)[-_DISK_NAME_LENGTH:].strip(".") or "upload"


class _Reader:
    def __init__(self, boundary: bytes, folder: Path, limits: Limits) -> None:
        self.form, self.ended = Form(), False
        self._folder, self._limits = folder, limits
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        self._field, self._file_name = "", b""
        self._file: BinaryIO | None = None
        self._digest, self._text = hashlib.sha256(), b""
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": self._write,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _begin_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._field = _visible(options.get(b"name", b""))
        self._file_name = options.get(b"filename", b"")
        self._disposition, self._digest, self._text = b"", hashlib.sha256(), b""
        if self._field == "file":
            self._limits.check_members(count := len(self.form.files) + 1, "the upload")
            self._file = (self._folder / f"part {count}").open("wb")
        elif self._field not in _FIELDS:
            guess = did_you_mean(self._field[:_NAME_LENGTH], ["file", *_FIELDS])
            raise InputError(f"an upload has no field {self._field!r:.100}{guess}: {_HOW}")

    def _write(self, data: bytes, start: int, end: int) -> None:
        if self._file is None:
            self._text = (self._text + data[start:end])[:_FIELD_BYTES]
        else:
            self._digest.update(part := memoryview(data)[start:end])
            self._file.write(part)

    def _end_part(self) -> None:
        if self._file is None:
            self._keep_field(_visible(self._text).strip())
            return
        self._file.close()
        path, self._file = Path(self._file.name), None
        given = _clean_path(self._file_name)
        if given in self.form.files:
            raise InputError(f'the request holds two files named "{given}": rename one')
        self.form.files[given] = HashedFile(path, self._digest.hexdigest(), path.stat().st_size)

    def _keep_field(self, text: str) -> None:
        if self._field in self.form.fields:
            raise InputError(f"the field {self._field!r} is repeated: give it once")
        if self._field == "tag":
            self.form.tags = [*self.form.tags[:MAX_TAGS], text]  # enough to be refused
        else:
            self.form.fields[self._field] = text

    def _end(self) -> None:
        self.ended = True


def _clean_path(sent: bytes) -> PurePosixPath:
    """Browsers send a quotation mark as `%22`."""
    parts = re.split(r"[/\\]", _visible(sent).replace("%22", '"'))
    kept = [part.strip()[-_NAME_LENGTH:] for part in parts]
    return PurePosixPath(*[part for part in kept if part not in ("", ".", "..")] or ["upload"])


def _visible(sent: bytes) -> str:
    text = sent.decode(errors="replace")
    return "".join(char for char in text if unicodedata.category(char) not in ("Cc", "Cf"))


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise LimitError(
            f"the upload is over the limit of {limit:,} bytes: send a smaller file, "
            "or raise NARROWCAST_MAX_UPLOAD_BYTES"
        )
