"""Puts a dataset and the files that explain it into one folder, which can then travel whole."""

import json
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from narrowcast.data.files import AUDIO_SUFFIXES, IMAGE_SUFFIXES, lone_suffix
from narrowcast.data.settings import CLASS_LIST, MODEL_SETTINGS, PREPROCESSOR, PROCESSOR, TOKENIZER
from narrowcast.data.tables.sources import TABLE_SUFFIXES
from narrowcast.errors import DataError
from narrowcast.files import sniff
from narrowcast.files.archive import is_clutter, link_or_copy, walk
from narrowcast.files.limits import DEFAULT_LIMITS


class Bundle:
    """A dataset, and its attachments under the names that the readers know."""

    def __init__(self, data: Path) -> None:
        self._data = data
        self._suffix, names = _survey(data)
        self._held = {name.name.casefold() for name in names}
        suffixes = [name.suffix.lower() for name in names]
        self._is_arrays = bool({".npz", ".npy", ".pb"} & set(suffixes))
        self._is_media = (
            sum(suffix in (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES) for suffix in suffixes) > 1
        )
        self._files: dict[str, Path] = {}

    @property
    def files(self) -> list[Path]:
        return list(self._files.values())

    def attach(self, name: str, file: Path) -> None:
        """A folder stands for the file of that name in it."""
        if file.is_dir():
            is_nested = name == PREPROCESSOR and not (file / name).exists()
            file /= PROCESSOR if is_nested and (file / PROCESSOR).exists() else name
        sniff.read_head(file, file.name, DataError)
        self._files[name] = file

    def attach_labels(self, file: Path) -> None:
        suffix = lone_suffix(file, file.name, DEFAULT_LIMITS)
        if self._is_arrays and suffix == ".npy":
            self.attach("label.npy", file)
        elif self._is_media and suffix in TABLE_SUFFIXES:
            self.attach(f"labels{_table_suffix(file, suffix)}", file)
        else:
            raise DataError(
                f"{file.name} cannot label {self._data.name}: images and clips take a table of "
                "file names and labels, arrays take a .npy file, and a table has its labels in a "
                "column"
            )

    def lacking(self, but: Collection[str] = ()) -> list[str]:
        """The attachments that such data can use, and that it does not have yet."""
        if self._is_arrays:
            return []
        roles = [(PREPROCESSOR, PROCESSOR) if self._is_media else (TOKENIZER,)]
        roles += [] if CLASS_LIST in self._held else [(MODEL_SETTINGS,)]
        taken = {*self._held, *self._files, *but}
        return [name for names in roles if taken.isdisjoint(names) for name in names]

    def look_in(self, folder: Path, but: Collection[str] = ()) -> None:
        for name in self.lacking(but):
            if (folder / name).is_file() and (name != MODEL_SETTINGS or _classes(folder / name)):
                self._files[name] = folder / name

    def assemble(self, scratch: Path) -> Path:
        """The data itself if nothing is attached; else a folder of links in `scratch`."""
        if not self._files:
            return self._data
        name = self._data.resolve().name if self._data.is_dir() else self._data.name
        folder = scratch / "bundle" / (PurePosixPath(name).stem.lstrip(".") or "data")
        folder.mkdir(parents=True)
        link_or_copy(self._data, folder / f"{folder.name}{self._suffix}")
        for role, file in self._files.items():
            if role == MODEL_SETTINGS:  # the rest of it need not leave this machine
                (folder / role).write_text(json.dumps({"id2label": _classes(file)}))
            elif not (folder / role).exists():
                link_or_copy(file, folder / role)
        return folder


def _survey(data: Path) -> tuple[str, list[PurePosixPath]]:
    """The suffix that the data needs, and the names of its files."""
    if data.is_dir():
        return "", walk(data)
    suffix = lone_suffix(data, data.name, DEFAULT_LIMITS)
    if suffix is None:
        with zipfile.ZipFile(data) as archive:
            names = map(PurePosixPath, archive.namelist())
        return ".zip", [name for name in names if not is_clutter(name)]
    suffix = _table_suffix(data, suffix) if suffix in TABLE_SUFFIXES else suffix
    return suffix, [PurePosixPath(f"data{suffix}")]


def _table_suffix(file: Path, by_content: str) -> str:
    """A name says more than the content does, such as that commas are only punctuation."""
    return file.suffix.lower() if file.suffix.lower() in TABLE_SUFFIXES else by_content


def _classes(config: Path) -> Mapping[str, str] | None:
    try:
        content = json.loads(config.read_bytes())
    except (OSError, ValueError):  # a file of that name may belong to anything
        return None
    return content.get("id2label") if isinstance(content, dict) else None
