"""Replaces a folder's files so that whoever looks, even after a kill, finds the old or the new."""

import ctypes
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

STAGING_PREFIX = ".narrowcast-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def can_swap(folder: Path) -> bool:
    """A mount point cannot move, and a shell in a folder that moved would be left in the old."""
    folder = folder.resolve()
    is_fixed = os.path.ismount(folder) or Path.cwd().is_relative_to(folder)
    return not is_fixed and os.access(folder.parent, os.W_OK | os.X_OK)


def replace_folder(
    folder: Path, new: Path, names: Sequence[PurePosixPath], dropped: Sequence[PurePosixPath]
) -> None:
    """Give `folder` the files `names` from `new` in place of `dropped`, and keep its others.

    Where the system cannot swap two folders, the files move one by one, in the given orders.
    """
    folder = folder.resolve()
    for name in names:
        with (new / name).open("r+b") as file:  # or a power cut could leave new names empty
            os.fsync(file.fileno())
    if not folder.exists():
        new.rename(folder)
        return
    if can_swap(folder):
        with suppress(OSError):
            _link_files(folder, new, but={*dropped, *names})
            _swap(new, folder)
            return
    _move_files(folder, new, names, dropped)


def _link_files(
    folder: Path, new: Path, but: Collection[PurePosixPath], inner: PurePosixPath | None = None
) -> None:
    """A hard link costs no space, and a program that is writing to the file goes on doing so."""
    inner = inner or PurePosixPath()
    entries = [inner / file.name for file in (folder / inner).iterdir()]
    if entries and all(name in but for name in entries) and not (new / inner).exists():
        return
    (new / inner).mkdir(exist_ok=True)
    for name in (name for name in entries if name not in but):
        if (folder / name).is_dir() and not (folder / name).is_symlink():
            _link_files(folder, new, but, name)
        else:
            os.link(folder / name, new / name, follow_symlinks=False)
    shutil.copymode(folder / inner, new / inner)


def _swap(one: Path, other: Path) -> None:
    libc = None if sys.platform == "win32" else ctypes.CDLL(None, use_errno=True)
    first, second = os.fsencode(one), os.fsencode(other)
    if rename := getattr(libc, "renameat2", None):  # Linux
        failed = rename(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE)
    elif rename := getattr(libc, "renamex_np", None):  # macOS
        failed = rename(first, second, _RENAME_EXCHANGE)
    else:
        raise OSError(errno.ENOSYS, "folders cannot be swapped")
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _move_files(
    folder: Path, new: Path, names: Sequence[PurePosixPath], dropped: Sequence[PurePosixPath]
) -> None:
    """An error or Ctrl-C undoes the moves. After a kill the old files lie in a hidden folder."""
    aside = Path(tempfile.mkdtemp(prefix=f"{STAGING_PREFIX}old-", dir=folder))
    moves = [(folder / name, aside / name) for name in dropped if os.path.lexists(folder / name)]
    moves += [(new / name, folder / name) for name in names]
    begun = []
    try:
        for source, place in moves:
            place.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, place))
            shutil.move(source, place)
    except BaseException:
        for source, place in reversed(begun):
            if not os.path.lexists(source):
                shutil.move(place, source)
        shutil.rmtree(aside)
        raise
    shutil.rmtree(aside)
