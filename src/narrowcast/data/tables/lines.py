"""Decodes text files, whichever program saved them."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from narrowcast.data.files import File
from narrowcast.errors import DataError
from narrowcast.files import sniff

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_CONTROLS = re.compile(rb"(?<!\0)[\x01-\x08\x0e-\x1f](?!\0)")  # beside a NUL, it may be UTF-32
_GARBLED = re.compile(rb"[\x80-\xff]{4}|\xc3[\x80-\xbf]")
"""Accented letters stand alone. Runs of them are another script, or UTF-8 that was mixed in."""
_FENCED = re.compile(r"```[a-z]* *(\n.*?)(^ *``` *$|\Z)", re.DOTALL | re.MULTILINE)


class TextFile:
    def __init__(self, file: File) -> None:
        import chardet

        self.file, self.name = file, file.name
        head = sniff.read_head(file.path, file.name, DataError)
        if not sniff.is_text(head):
            kind = sniff.looks_like(head) or "binary data"
            raise DataError(f"{file.name} is not text but {kind}: save it as UTF-8 text")
        stored = _CONTROLS.sub(b" ", file.path.read_bytes())  # they would pass for binary data
        found = chardet.detect(stored, max_bytes=len(stored), include_encodings=_ENCODINGS)
        encoding = (found["encoding"] or "utf-8").lower()
        is_western = not encoding.startswith(("utf", "ascii"))
        try:
            text = file.path.read_text(encoding)
        except UnicodeError:
            text = None
        if text is None or (is_western and _GARBLED.search(stored)):
            raise DataError(f"{file.name} is in an unknown or mixed encoding: save it as UTF-8")
        # Files that were joined keep their marks, and DOS ends a file with Ctrl-Z.
        text = re.sub("(?m)^\ufeff+", "", text).removesuffix("\x1a")
        self.text = fenced[1] + text[fenced.end() :] if (fenced := _FENCED.match(text)) else text
        self.notes = [f"{file.name} is not UTF-8, and was read as Windows-1252."] * is_western

    def lines(self) -> Iterator[str]:
        return (line[0] for line in re.finditer(".*\n|.+", self.text))

    @classmethod
    def content(cls, file: File) -> str:
        """Return the whole text of a file, which may be empty, without the space around it."""
        return cls(file).text.strip() if file.path.stat().st_size else ""

    def json(self, make_object: Callable[[Any], Any] | None = None) -> Any:
        try:
            return json.loads(self.text, object_pairs_hook=make_object)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{self.name} is not valid JSON ({error}): correct it") from None
