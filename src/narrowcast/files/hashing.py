"""SHA-256 of files, alone or together."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from narrowcast.files.deadline import check_deadline


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while part := file.read(2**20):
            check_deadline()
            digest.update(part)
    return digest.hexdigest()


def hash_files(files: Mapping[str, Path]) -> str:
    """One digest over names and contents, wherever the files lie."""
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(os.fsencode(f"{hash_file(files[name])} {name}\0"))
    return digest.hexdigest()
