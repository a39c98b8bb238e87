"""Lists folders, and unpacks strangers' zips within limits and inside the destination."""

import errno
import lzma
import os
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

from narrowcast.errors import InputError
from narrowcast.files.bounded_zip import BoundedZip
from narrowcast.files.limits import Limits

COPY_BYTES = 2**20
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "#recycle", "$recycle.bin"}
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeDecodeError)
_BAD_NAMES = {errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG}


def is_clutter(name: PurePosixPath) -> bool:
    """Hidden files, and what file managers and network drives leave behind."""
    return any(part.startswith(".") or part.casefold() in _CLUTTER for part in name.parts)


def walk(folder: Path) -> list[PurePosixPath]:
    """The files under a folder, through links, without the clutter."""
    members = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        above = {ancestor.resolve() for ancestor in (here, *here.parents)}
        folders[:] = [
            name
            for name in folders
            if not is_clutter(PurePosixPath(name)) and (here / name).resolve() not in above
        ]
        members += [PurePosixPath((here / name).relative_to(folder).as_posix()) for name in names]
    return sorted(member for member in members if not is_clutter(member))


def clutter_in(path: Path) -> list[PurePosixPath]:
    """The files of a folder, or of a zip that has been unpacked, that were passed over."""
    if path.is_dir():
        # Data that came with attachments lies behind a link.
        linked = [each for each in path.iterdir() if each.is_symlink()]
        walked = (step for root in (path, *linked) for step in os.walk(root))
        found = (Path(top, name) for top, _, names in walked for name in names)
        names = [file.relative_to(path).as_posix() for file in found]
    else:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not name.endswith(("/", "\\"))]
    printable = (inside(name.encode(errors="replace").decode()) for name in names)
    return sorted(name for name in printable if name and is_clutter(name))


def inside(name: str) -> PurePosixPath | None:
    """A relative path with forward slashes, or None if `name` could leave its folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    escapes = path.is_absolute() or ".." in path.parts or PureWindowsPath(name).drive
    return None if escapes or "\0" in name or not path.parts else path


@contextmanager
def open_zip(
    path: Path, name: str, limits: Limits, error: type[InputError]
) -> Iterator[zipfile.ZipFile]:
    """Open a zip whose declared contents are within `limits`; damage raises `error`.

    The declared sizes can be trusted, because `BoundedZip` unpacks no more than they say.
    """
    try:
        with BoundedZip(path) as archive:
            members = archive.infolist()
            limits.check_members(len(members), name)
            limits.check_unpacked(sum(member.file_size for member in members), name)
            if any(member.flag_bits & 1 for member in members):
                raise error(f"{name} is protected by a password: zip it again without one")
            if any(member.header_offset < 0 for member in members):
                raise zipfile.BadZipFile("a member starts before the file does")
            yield archive
    except _DAMAGE as cause:
        raise error(f"{name} is truncated or damaged ({cause}): copy or write it again") from None
    except NotImplementedError as cause:
        raise error(f"{name} cannot be unpacked ({cause}): zip it again with Deflate") from None


def unpack_zip(
    path: Path, destination: Path, *, name: str, limits: Limits, error: type[InputError]
) -> list[PurePosixPath]:
    """Write the zip's regular files under `destination`, and list them without the clutter."""
    with open_zip(path, name, limits, error) as archive:
        wanted = {}
        for member in archive.infolist():
            if member.filename.endswith(("/", "\\")):
                continue
            relative = inside(member.filename)
            if relative is None or stat.S_ISLNK(member.external_attr >> 16):
                raise error(
                    f"{name} holds {member.filename!r}, a link or a path that leaves the archive: "
                    "zip plain files under relative names"
                )
            if relative in wanted:
                raise error(f"{name} holds {member.filename!r} twice: zip the files again")
            if not is_clutter(relative):
                wanted[relative] = member
        for relative, member in wanted.items():
            try:
                extract(archive, member, destination / relative)
            except OSError as cause:
                if cause.errno not in _BAD_NAMES:
                    raise
                raise error(
                    f"{name} holds {member.filename!r}, which cannot be a file's name here "
                    f"({cause.strerror}): rename it"
                ) from None
    return sorted(wanted)


def extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with archive.open(member) as source, target.open("xb") as copy:
        shutil.copyfileobj(source, copy, COPY_BYTES)


def link_or_copy(source: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        link.symlink_to(source.absolute(), target_is_directory=source.is_dir())
    except OSError:  # Windows allows links only to some users
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, link)
