"""Decodes text files, whichever program saved them."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from narrowcast.data.files import File
from narrowcast.errors import DataError
from narrowcast.files import sniff

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_WESTERN = "cp1252"
_BLOCK_BYTES = 2**20
_CODE_FENCE = re.compile(r"```[a-z]*\s*")


class TextFile:
    def __init__(self, file: File) -> None:
        self.file, self.name = file, file.name
        head = sniff.read_head(file.path, file.name, DataError)
        if not sniff.is_text(head):
            kind = sniff.looks_like(head) or "binary data"
            raise DataError(f"{file.name} is not text but {kind}: save it as UTF-8 text")
        marked = next((name for mark, name in _MARKS if head.startswith(mark)), None)
        self._encoding = marked or sniff.unmarked_utf16(head) or self._guess_encoding()
        self.notes = []
        if self._encoding == _WESTERN:
            self.notes.append(f"{file.name} is not UTF-8, and was read as Windows-1252.")

    def lines(self) -> Iterator[str]:
        """Each ends in one newline. A Markdown fence around the content reads as blank lines."""
        try:
            with self.file.path.open(encoding=self._encoding) as stream:
                first = stream.readline().lstrip("\ufeff")
                fenced = _CODE_FENCE.fullmatch(first)
                yield "\n" if fenced else first
                for line in stream:
                    # Files that were joined keep their marks, and DOS ends a file with Ctrl-Z.
                    line = line.lstrip("\ufeff").removesuffix("\x1a")
                    yield "\n" if fenced and line.strip() == "```" else line
        except UnicodeError:
            raise self._encoding_error() from None

    def read(self) -> str:
        return "".join(self.lines())

    def json(self) -> Any:
        try:
            return json.loads(self.read())
        except (ValueError, RecursionError) as error:
            raise DataError(f"{self.name} is not valid JSON ({error}): correct it") from None

    def _guess_encoding(self) -> str:
        """Accented letters stand alone; the letters of other scripts' code pages come in runs."""
        decoder, is_utf8, has_runs = codecs.getincrementaldecoder("utf-8")(), True, False
        with self.file.path.open("rb") as stream:
            for block in iter(partial(stream.read, _BLOCK_BYTES), b""):
                has_runs = has_runs or bool(re.search(rb"[\x80-\xff]{4}|\xc3[\x80-\xbf]", block))
                try:
                    decoder.decode(block)
                except UnicodeDecodeError:
                    is_utf8 = False
        if not is_utf8 and has_runs:
            raise self._encoding_error()
        return "utf-8" if is_utf8 else _WESTERN

    def _encoding_error(self) -> DataError:
        return DataError(f"{self.name} is in an unknown or mixed encoding: save it as UTF-8")
