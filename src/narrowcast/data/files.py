"""Lists a dataset's files, whether it came as one file, a folder or a zip."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from narrowcast.errors import DataError
from narrowcast.files import sniff
from narrowcast.files.archive import clutter_in, open_zip, unpack_zip, walk
from narrowcast.files.limits import Limits

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".pjp", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)
AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".sph"),
    *(".m4a", ".aac", ".wma", ".amr"),  # these do not decode, which the user must hear of
)
_JSON_START = re.compile(r'(```\w*\s+|(//|#).*\s+)*(\{\s*["\']|\[\s*[-0-9\[{"])')


@dataclass(frozen=True)
class File:
    path: Path
    name: str
    """Its path inside the dataset, with forward slashes."""
    suffix: str
    """In lower case. A lone file's comes from its content, since uploads lose their names."""
    is_lone: bool = False

    @property
    def folders(self) -> tuple[str, ...]:
        return PurePosixPath(self.name).parts[:-1]

    @property
    def base_name(self) -> str:
        return PurePosixPath(self.name).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem


@dataclass(frozen=True)
class Files:
    name: str
    """What errors call the whole dataset."""
    all: tuple[File, ...]
    work_dir: Path
    limits: Limits
    hidden: Sequence[PurePosixPath] = ()
    """These were passed over."""

    def ending(self, *suffixes: str) -> list[File]:
        return [file for file in self.all if file.suffix in suffixes]

    def named(self, *names: str) -> File | None:
        """The shallowest file with one of these names, in any case."""
        found = [file for file in self.all if file.base_name.casefold() in names]
        return min(found, key=lambda file: len(file.folders), default=None)

    def scratch(self) -> Path:
        """A new empty folder."""
        return Path(tempfile.mkdtemp(prefix="data-", dir=self.work_dir))


def list_files(path: Path, name: str, work_dir: Path, limits: Limits) -> Files:
    work_dir.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        root, members = path, walk(path)
    elif suffix := lone_suffix(path, name, limits):
        return Files(name, (File(path, name, suffix, is_lone=True),), work_dir, limits)
    else:
        root = Path(tempfile.mkdtemp(prefix="data-", dir=work_dir))
        members = unpack_zip(path, root, name=name, limits=limits, error=DataError)
    files = [_file(root / member, member) for member in members]
    hidden = clutter_in(path)
    if len(inner := [file for file in files if file.suffix == ".zip"]) == 1:
        # Samples that were zipped already, with the files that belong to them beside the zip.
        files.remove(inner[0])
        files += _unpack_beside(inner[0], files, work_dir, limits)
        hidden += clutter_in(inner[0].path)
    files.sort(key=lambda file: natural_order(file.name))
    return Files(name, tuple(files), work_dir, limits, hidden)


def is_hidden_image(clutter: PurePosixPath) -> bool:
    """A Mac's `._photo.jpg` holds a photo's attributes, and is no image."""
    return clutter.suffix.lower() in IMAGE_SUFFIXES and not clutter.name.startswith("._")


def _file(path: Path, member: PurePosixPath) -> File:
    # A name that is not UTF-8 must still be fit for messages and reports.
    return File(path, str(member).encode(errors="replace").decode(), member.suffix.lower())


def _unpack_beside(archive: File, others: list[File], work_dir: Path, limits: Limits) -> list[File]:
    """The files of a zip, under its own name. It shares the limits with the `others`."""
    spent = sum(file.path.stat().st_size for file in others if file.path.exists())
    left = replace(
        limits, unpacked_bytes=limits.unpacked_bytes - spent, members=limits.members - len(others)
    )
    root = Path(tempfile.mkdtemp(prefix="data-", dir=work_dir))
    sniff.read_head(archive.path, archive.name, DataError)
    members = unpack_zip(archive.path, root, name=archive.name, limits=left, error=DataError)
    return [_file(root / member, archive.stem / member) for member in members]


def lone_suffix(path: Path, name: str, limits: Limits) -> str | None:
    """The suffix that a file's content calls for; None for a zip of other files."""
    head = sniff.read_head(path, name, DataError)
    if head.startswith(b"\x93NUMPY"):
        return ".npy"
    if head.startswith(b"PAR1") and not sniff.is_text(head):
        return ".parquet"
    if sniff.is_zip(head):
        with open_zip(path, name, limits, DataError) as archive:
            members = archive.namelist()
        if "[Content_Types].xml" in members:
            raise DataError(f"{name} is an Excel or Word document: save the table as CSV")
        if any(member.endswith("/data.pkl") for member in members):
            raise DataError(f"{name} is a PyTorch pickle: save the tensors with `numpy.savez`")
        return ".npz" if members and all(_is_npz_member(member) for member in members) else None
    kind = sniff.looks_like(head)
    if kind == sniff.IMAGE:
        raise DataError(f"{name} is a single image: give a folder or a zip of images")
    if kind == sniff.AUDIO:
        raise DataError(f"{name} is a single clip: give a folder or a zip of clips")
    if kind is None and sniff.is_text(head):
        start = head.replace(b"\0", b"").decode("ascii", errors="ignore").lstrip()
        return ".jsonl" if _JSON_START.match(start) else ".csv"
    raise DataError(
        f"{name} is not a dataset{f'; it looks like {kind}' if kind else ''}: "
        "give a .npz, .npy, CSV, JSON Lines or Parquet file, or a folder or zip of files"
    )


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2` before `10`."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _is_npz_member(member: str) -> bool:
    return member.endswith(".npy") and not member.startswith("__MACOSX/")
