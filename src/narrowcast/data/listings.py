"""Reads a table that lists images or clips, and finds the column that names them."""

from collections.abc import Callable, Sequence

from narrowcast.data.files import AUDIO_SUFFIXES, IMAGE_SUFFIXES, File
from narrowcast.data.tables.delimited import read_delimited
from narrowcast.data.tables.lines import read_lines
from narrowcast.data.tables.roles import INDEX, first_named, is_label_name
from narrowcast.data.tables.table import Table
from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted

Find = Callable[[str], int | None]
"""It returns the position of the file that a cell names."""

FILE_NAMES = ("filename", "file", "path", "audiofilepath", "wavfilename")
_MOST_WORDS = 16
_SUFFIXES = (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES)


def split_name(line: str, find: Find, files: Sequence[File]) -> tuple[str, str]:
    """Split a line after the file's name that starts it, which may itself hold spaces."""
    words = line.split()
    for count in range(min(len(words) - 1, _MOST_WORDS), 1, -1):
        rest = line.strip().split(None, count)[-1]
        name = line.strip().removesuffix(rest).strip()
        # Any path ends in a name, so in `cat img/1.jpg` the first word must belong to the path.
        at, is_path = find(name), "/" in words[0].replace("\\", "/")
        if at is not None and (is_path or words[0].casefold() in _words(files[at])):
            return name, " ".join(words[count:])
    return " ".join(words[:1]), " ".join(words[1:])


def _words(file: File) -> list[str]:
    return file.name.casefold().replace("/", " ").split()


def read_listing(file: File, find: Find, files: Sequence[File]) -> Table:
    """Lines of `name label` get a tab between the two, if either one holds spaces."""
    lines = list(read_lines(file))
    pairs = [split_name(line, find, files) for line in lines]
    named = [(name, rest) for name, rest in pairs if rest and find(name) is not None]
    is_uneven = len({len(rest.split()) for _, rest in named}) > 1
    has_spaces = is_uneven or any(" " in name for name, _ in named)
    filled = [line for line in lines if line.strip()]
    delimited = [line for line in filled if set(line) & set(",;|\t")]
    if has_spaces and 2 * len(named) > len(filled) > 2 * len(delimited):
        lines = [f"{name}\t{rest}\n" for name, rest in pairs]
    return read_delimited(file, names_file=lambda cell: _names(cell, find), lines=lambda: lines)


def _names(cell: str, find: Find) -> bool:
    """A number in a header, as pandas writes it, does not name a numbered image."""
    return not cell.isdigit() and find(cell) is not None


def find_file_column(table: Table, find: Find) -> str | None:
    """Return the column that names the files, or refuse a table in which two could.

    Where files are numbered, any column of numbers seems to name them: pandas' index, above all.
    """
    found = {column.name: list(map(find, table.cells(column.name))) for column in table.columns}
    hits = {name: len(set(each) - {None}) for name, each in found.items()}
    usual = first_named(table.columns, FILE_NAMES)
    spelled = [name for name in hits if table.cells(name)[0].lower().endswith(_SUFFIXES)]
    if usual or spelled:
        hits = {name: hits[name] for name in hits if name in spelled or _could_be_key(name)}
    ranks = {
        name: (name == (usual and usual.name), name in spelled, _could_be_key(name), count)
        for name, count in hits.items()
        if 2 * count > max(hits.values()) or (count and name in spelled)
    }
    best = [name for name, rank in ranks.items() if rank == max(ranks.values())]
    if any(found[name] != found[best[0]] for name in best):
        raise DataError(
            f"the columns {quoted(best)} of {table.name} could each name the files, and they "
            'disagree: call the right one "file_name"'
        )
    return best[0] if best else None


def _could_be_key(name: str) -> bool:
    return name != INDEX and not is_label_name(name)
