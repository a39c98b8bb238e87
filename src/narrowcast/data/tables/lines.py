"""Reads a text file in the encoding that chardet finds."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from narrowcast.data.files import File
from narrowcast.errors import DataError
from narrowcast.files import sniff

_WESTERN, _OTHER_SCRIPT = "cp1252", "cp1253"
"""Text in any script but Latin looks more like Greek than Western, which is cause to refuse it."""
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SAMPLED_BYTES = 2**25


def read_lines(file: File) -> Iterator[str]:
    try:
        with file.path.open(encoding=_encoding(file)) as stream:
            yield from stream
    except UnicodeError:
        raise _unknown(file) from None


def read_text(file: File) -> str:
    """Return the whole text of a file, which may be empty, without the space around it."""
    return "".join(read_lines(file)).strip() if file.path.stat().st_size else ""


def read_json(file: File, make_object: Callable[[Any], Any] | None = None) -> Any:
    try:
        return json.loads("".join(read_lines(file)), object_pairs_hook=make_object)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.name} is not valid JSON ({error}): correct it") from None


def note_encoding(file: File) -> list[str]:
    note = f"{file.name} is not UTF-8, and was read as Windows-1252."
    return [note] if _encoding(file) == _WESTERN else []


def _encoding(file: File) -> str:
    import chardet

    if not sniff.is_text(head := sniff.read_head(file.path, file.name, DataError)):
        kind = sniff.looks_like(head) or "binary data"
        raise DataError(f"{file.name} is not text but {kind}: save it as UTF-8 text")
    with file.path.open("rb") as stream:
        found = chardet.detect(
            stream.read(_SAMPLED_BYTES + 1),
            max_bytes=_SAMPLED_BYTES,
            include_encodings=(*_UNICODE, _WESTERN, _OTHER_SCRIPT),
            compat_names=False,
        )["encoding"]
    if found == _OTHER_SCRIPT:
        raise _unknown(file)
    return found if found and found != "ascii" else "utf-8"


def _unknown(file: File) -> DataError:
    return DataError(f"{file.name} is in an unknown or mixed encoding: save it as UTF-8")
