"""Reads .npy and .npz files without pickles, and large ones without loading them."""

import math
import struct
import tokenize
import warnings
import zipfile
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from narrowcast.data.files import File, Files
from narrowcast.data.summary import ArrayInfo
from narrowcast.errors import DataError
from narrowcast.files import sniff
from narrowcast.files.archive import extract, open_zip

_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class _Header:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool
    offset: int

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def describe_array(dtype: np.dtype[Any], shape: tuple[int, ...]) -> ArrayInfo:
    return ArrayInfo(dtype="string" if dtype.kind in "USO" else dtype.name, shape=shape)


def describe_arrays(arrays: dict[str, NDArray[Any]]) -> dict[str, ArrayInfo]:
    return {name: describe_array(array.dtype, array.shape) for name, array in arrays.items()}


def map_npy(file: File) -> NDArray[Any]:
    sniff.read_head(file.path, file.name, DataError)
    with file.path.open("rb") as stream:
        header = _read_header(stream, file.path.stat().st_size, file.name)
    return _map(file, header, 0)


def map_npz(file: File, files: Files) -> dict[str, NDArray[Any]]:
    """Memory-map each array: in place if it is stored, from scratch space if compressed."""
    arrays = {}
    with open_zip(file.path, file.name, files.limits, DataError) as archive:
        for name, (member, header) in _members(archive, file).items():
            if member.compress_type == zipfile.ZIP_STORED:
                with archive.open(member) as stream:  # reading to the end verifies the checksum
                    while stream.read(2**20):
                        pass
                arrays[name] = _map(file, header, _data_start(file, member))
            else:
                copy = File(files.scratch() / "array.npy", file.name, ".npy")
                extract(archive, member, copy.path)
                arrays[name] = _map(copy, header, 0)
    return arrays


def describe_npz(file: File, files: Files) -> tuple[dict[str, ArrayInfo], int]:
    """The arrays, from their headers alone, and their total bytes."""
    sniff.read_head(file.path, file.name, DataError)
    with open_zip(file.path, file.name, files.limits, DataError) as archive:
        headers = {name: header for name, (_, header) in _members(archive, file).items()}
    arrays = {name: describe_array(each.dtype, each.shape) for name, each in headers.items()}
    return arrays, sum(header.data_bytes for header in headers.values())


def load_npz(file: File, files: Files) -> dict[str, NDArray[Any]]:
    arrays = {}
    with open_zip(file.path, file.name, files.limits, DataError) as archive:
        for name, (member, header) in _members(archive, file).items():
            arrays[name] = np.ndarray(
                header.shape,
                header.dtype,
                archive.read(member),
                header.offset,
                order="F" if header.fortran_order else "C",
            )
    return arrays


def _members(archive: zipfile.ZipFile, file: File) -> dict[str, tuple[zipfile.ZipInfo, _Header]]:
    members = {}
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        with archive.open(member) as stream:
            header = _read_header(stream, member.file_size, f'array "{name}" in {file.name}')
        members[name] = member, header
    if not members:
        raise DataError(f"{file.name} holds no arrays: save one for each of the model's inputs")
    return members


def _read_header(stream: IO[bytes], size: int, name: str) -> _Header:
    try:
        with warnings.catch_warnings(action="ignore"):  # about files from Python 2
            is_first_version = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, fortran_order, dtype = read(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise DataError(f"{name} is not a NumPy array ({error}): save it again") from None
    if dtype.hasobject:
        raise DataError(
            f"{name} holds pickled Python objects, which are never loaded: save plain arrays; "
            "for samples of different shapes, save one .npz file for each"
        )
    if dtype.kind not in "biufcUS" or not dtype.itemsize:
        raise DataError(f"{name} has the type {dtype}: save it as plain numbers or strings")
    header = _Header(dtype, shape, fortran_order, stream.tell())
    if min(shape, default=0) < 0 or max(shape, default=0) >= 2**48:
        raise DataError(f"{name} is damaged: its shape is {list(shape)}; save it again")
    if header.offset + header.data_bytes > size:
        raise DataError(f"{name} is truncated: it lacks part of its {list(shape)}; save it again")
    return header


def _data_start(file: File, member: zipfile.ZipInfo) -> int:
    with file.path.open("rb") as stream:
        stream.seek(member.header_offset)
        lengths: tuple[int, int] = _ZIP_LOCAL_HEADER.unpack(stream.read(_ZIP_LOCAL_HEADER.size))
    return member.header_offset + _ZIP_LOCAL_HEADER.size + sum(lengths)


def _map(file: File, header: _Header, start: int) -> NDArray[Any]:
    if not header.data_bytes:
        return np.empty(header.shape, header.dtype)
    return np.memmap(
        file.path,
        header.dtype,
        "r",
        start + header.offset,
        header.shape,
        "F" if header.fortran_order else "C",
    )
