"""Decodes text files, whichever program saved them."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from narrowcast.data.files import File
from narrowcast.errors import DataError
from narrowcast.files import sniff

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_CONTROLS = re.compile(rb"(?<!\0)[\x01-\x08\x0e-\x1f](?!\0)")  # beside a NUL, it may be UTF-32
_GARBLED = re.compile(rb"[\x80-\xff]{4}|\xc3[\x80-\xbf]")
"""Accented letters stand alone. Runs of them are another script, or UTF-8 that was mixed in."""
_SAMPLED_BLOCKS = 256


class TextFile:
    def __init__(self, file: File) -> None:
        import chardet

        self.file, self.name = file, file.name
        head = sniff.read_head(file.path, file.name, DataError)
        if not sniff.is_text(head):
            kind = sniff.looks_like(head) or "binary data"
            raise DataError(f"{file.name} is not text but {kind}: save it as UTF-8 text")
        with file.path.open("rb") as stream:
            blocks = iter(lambda: stream.read(sniff.HEAD_BYTES), b"")
            telling = (block for at, block in enumerate(blocks) if not (at and block.isascii()))
            # Control characters would pass for binary data.
            sample = _CONTROLS.sub(b" ", b"".join(islice(telling, _SAMPLED_BLOCKS)))
        found = chardet.detect(sample, max_bytes=len(sample), include_encodings=_ENCODINGS)
        self._encoding = (found["encoding"] or "utf-8").lower()
        is_western = not self._encoding.startswith(("utf", "ascii"))
        if is_western and _GARBLED.search(sample):
            self._encoding, is_western = "utf-8", False  # which `lines` will confirm or refuse
        self.notes = [f"{file.name} is not UTF-8, and was read as Windows-1252."] * is_western

    def lines(self) -> Iterator[str]:
        """A Markdown fence around the content reads as blank lines."""
        is_fenced = False
        try:
            with self.file.path.open(encoding=self._encoding) as stream:
                for at, stored in enumerate(stream):
                    # Files that were joined keep their marks, and DOS ends a file with Ctrl-Z.
                    line = stored.lstrip("\ufeff").removesuffix("\x1a")
                    is_fenced = is_fenced if at else line.startswith("```")
                    yield "\n" if is_fenced and re.fullmatch(r" *```[a-z]*\s*", line) else line
        except UnicodeError:
            found = f"{self.name} is in an unknown or mixed encoding"
            raise DataError(f"{found}: save it as UTF-8") from None

    @classmethod
    def content(cls, file: File) -> str:
        """Return the whole text of a file, which may be empty, without the space around it."""
        return "".join(cls(file).lines()).strip() if file.path.stat().st_size else ""

    def json(self, make_object: Callable[[Any], Any] | None = None) -> Any:
        try:
            return json.loads("".join(self.lines()), object_pairs_hook=make_object)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{self.name} is not valid JSON ({error}): correct it") from None
