"""Reads a zip's members without ever unpacking more than is asked for, or than they declare.

`zipfile` does that only for Deflate, and only when it is given a size. For bzip2 and LZMA it
unpacks all that it has read, and a few hundred bytes can stand for gigabytes.
"""

import bz2
import copy
import io
import lzma
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

_PACKED_BYTES = 2**16
_MOST_LZMA_MEMORY = 2**29
_NAMED_IN_UTF8 = 0x800
_UNKNOWN_SIZE = b"\xff" * 8


class BoundedZip(zipfile.ZipFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        for member in self.infolist():  # macOS writes names in UTF-8, but does not say so
            with suppress(UnicodeError):
                code = "utf-8" if member.flag_bits & _NAMED_IN_UTF8 else "cp437"
                member.filename = member.filename.encode(code).decode()
                self.NameToInfo[member.filename] = member

    def open(self, name: str | zipfile.ZipInfo, *given: Any, **named: Any) -> IO[bytes]:
        member = self._member(name)
        if member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return super().open(member, *given, **named)
        if member.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            raise NotImplementedError(f"it uses compression method {member.compress_type}")
        packed = copy.copy(member)
        packed.compress_type, packed.file_size = zipfile.ZIP_STORED, member.compress_size
        del packed.CRC  # it is that of the unpacked bytes
        return io.BufferedReader(_Unpacker(super().open(packed), member))

    def read(self, name: str | zipfile.ZipInfo, pwd: bytes | None = None) -> bytes:
        member = self._member(name)
        with self.open(member) as stream:
            return stream.read(member.file_size)

    def _member(self, name: str | zipfile.ZipInfo) -> zipfile.ZipInfo:
        return self.getinfo(name) if isinstance(name, str) else name


class _Unpacker(io.RawIOBase):
    def __init__(self, packed: IO[bytes], member: zipfile.ZipInfo) -> None:
        self._packed, self._member = packed, member
        self._position = self._checksum = 0
        self._decoder: bz2.BZ2Decompressor | lzma.LZMADecompressor = bz2.BZ2Decompressor()
        if member.compress_type == zipfile.ZIP_LZMA:
            # After a version and a length come the five bytes with which a .lzma file starts.
            self._decoder = lzma.LZMADecompressor(lzma.FORMAT_ALONE, _MOST_LZMA_MEMORY)
            self._decoder.decompress(packed.read(9)[4:] + _UNKNOWN_SIZE)

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        member = self._member
        data = self._unpack(min(len(buffer), member.file_size - self._position))
        self._position += len(data)
        self._checksum = zlib.crc32(data, self._checksum)
        if self._position == member.file_size and self._checksum != member.CRC:
            raise zipfile.BadZipFile(
                f"{member.filename!r} has another size or checksum than stated"
            )
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._packed.close()
        super().close()

    def _unpack(self, most: int) -> bytes:
        data, decoder = b"", self._decoder
        while most and not data:
            packed = self._packed.read(_PACKED_BYTES) if decoder.needs_input else b""
            if decoder.eof or (decoder.needs_input and not packed):
                raise EOFError(f"{self._member.filename!r} is shorter than stated")
            try:
                data = decoder.decompress(packed, most)
            except OSError as error:  # bzip2 has no error of its own
                raise zipfile.BadZipFile(error) from None
        return data
