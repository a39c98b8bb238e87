"""Tells what a file is from its first bytes, so that an error can say what was sent."""

import re
from pathlib import Path

from narrowcast.errors import InputError

HEAD_BYTES = 4096
IMAGE = "an image"
AUDIO = "an audio clip"
PICKLE = "a Python pickle, such as an old PyTorch checkpoint or a scikit-learn model"
SAFETENSORS = "a safetensors file, which holds weights but no graph"
_LFS_POINTER = b"version https://git-lfs"
_SIGNATURES = {
    rb"\x80[\x02-\x05]": PICKLE,
    rb'.{4}\0{4}\{\s*"': SAFETENSORS,
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head)": "an HTML page, not the file it shows",
    rb"GGUF": "a GGUF model",
    rb".{4}TFL3": "a TensorFlow Lite model",
    rb".{4}ORTM": "a model in ONNX Runtime's .ort format",
    rb"\x89HDF": "an HDF5 file, such as a Keras model",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar": "an archive other than zip",
    rb"PAR1": "a Parquet file",
    rb"%PDF": "a PDF document",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word document",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP": IMAGE,
    rb"RIFF.{4}WAVE|fLaC[\0\x80]|OggS\0|ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": AUDIO,
}


def read_head(path: Path, name: str, error: type[InputError]) -> bytes:
    """The start of a file. Raises `error` if it is missing, empty or only a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    except FileNotFoundError:
        raise error(f"{path} does not exist: check the path") from None
    except OSError as cause:
        raise error(f"{path} cannot be read: {cause.strerror}") from None
    if not head:
        raise error(f"{name} is empty (0 bytes): export or download it again")
    if head.startswith(_LFS_POINTER):
        raise error(
            f"{name} is a Git LFS pointer, not the file itself: fetch that with `git lfs pull`"
        )
    return head


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def is_text(head: bytes) -> bool:
    """A stray control character, as old exports leave, does not make a file binary."""
    if head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")) or unmarked_utf16(head):
        return True
    controls = re.findall(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]", head)
    return len(controls) <= len(head) // 32 and head[0] != 0x08


def unmarked_utf16(head: bytes) -> str | None:
    """The encoding of a file that starts with Latin text in UTF-16, without a byte-order mark."""
    if re.match(rb"([\t-\r -~]\0){8}", head):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[\t-\r -~]){8}", head) else None


def looks_like(head: bytes) -> str | None:
    """A well-known kind of file, with its article."""
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    return None
