"""SHA-256 of files, alone or together."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(files: Mapping[str, Path]) -> str:
    """One digest over names and contents, wherever the files lie."""
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(os.fsencode(f"{hash_file(files[name])} {name}\0"))
    return digest.hexdigest()
