"""Find each clip's transcript or label: in tables that list the clips, or in a file beside it."""

from collections.abc import Sequence
from functools import partial

from narrowcast.data.files import AUDIO_SUFFIXES, File, Files
from narrowcast.data.finder import Finder
from narrowcast.data.folders import sort_by_folder
from narrowcast.data.listings import FILE_NAMES, find_file_column, split_name
from narrowcast.data.settings import unread_notes
from narrowcast.data.summary import ColumnInfo
from narrowcast.data.tables.delimited import read_delimited
from narrowcast.data.tables.lines import note_encoding, read_lines, read_text
from narrowcast.data.tables.records import RECORD_SUFFIXES, read_record_table
from narrowcast.data.tables.roles import (
    first_named,
    free_texts,
    is_label_name,
    named_label,
)
from narrowcast.data.tables.sources import table_files
from narrowcast.data.tables.table import Row, Table, text_table
from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted
from narrowcast.spec.preprocessing import Preprocessing

LISTING_NAMES = ("metadata", "labels", "transcripts", "transcriptions")
_TEXT_SUFFIXES = (".txt", ".lab")
_TEXT = "text"
_TRANSCRIPTS = ("transcription", "transcript", "text", "sentence", "normalizedtext", "reference")


def read_transcripts(files: Files) -> tuple[list[File], Table | None, list[str]]:
    """Return the clips that are samples, a table with a row for each, and notes."""
    clips = files.ending(*AUDIO_SUFFIXES)
    finder, tables = Finder(clips), table_files(files)
    texts = [f for f in files.ending(*_TEXT_SUFFIXES) if f.stem.casefold() not in LISTING_NAMES]
    beside = {f: at for f in texts if (at := finder.find(f.stem, f)) is not None}
    others = [file for file in tables if file not in beside]
    named = [file for name in LISTING_NAMES for file in others if file.stem.casefold() == name]
    first = min(named, key=lambda file: len(file.folders), default=None)  # such as --labels
    listings = [file for file in named if first and file.stem.casefold() == first.stem.casefold()]
    if not listings and not beside:
        listings = [file for file in others if _lists_clips(file, finder)]
    table, notes, unread = None, list[str](), unread_notes(files, [*clips, *(listings or beside)])
    if listings:
        table, notes = _join_listings(listings, clips, finder)
    elif beside:
        found = [
            (at, (file.name, [" ".join(read_text(file).split())])) for file, at in beside.items()
        ]
        rows = _one_for_each(clips, found, "no .txt file of the same name lies beside")
        table = text_table(files.name, [_TEXT], rows)
    else:
        clips, classes, notes = sort_by_folder(clips)
        if classes:
            table = text_table(files.name, ["label"], ((c.name, [classes[c]]) for c in clips))
    return clips, table, notes + unread


def transcript_column(columns: Sequence[ColumnInfo], options: Preprocessing) -> ColumnInfo | None:
    """The column that the options name, one with a usual name, or the only one of free text."""
    if (named := named_label(columns, options, names=_TRANSCRIPTS)) or options.label_column:
        return named
    if len(columns) == 1 and columns[0].name.isdigit():  # beside the names, without a header
        return columns[0]
    texts = [c for c in free_texts(columns) if not is_label_name(c.name)]
    return texts[0] if len(texts) == 1 else None


def _lists_clips(file: File, finder: Finder) -> bool:
    """Tell whether a table of any name has a clip's name among the first words of a line."""
    if file.suffix == ".parquet" or not file.path.stat().st_size:
        return False
    spaced = str.maketrans(dict.fromkeys(',;|"', " "))
    lines = (line.translate(spaced).split()[:4] for line in read_lines(file))
    return sum(any(finder.find(word, file) is not None for word in each) for each in lines) > 1


def _read_listing(file: File, finder: Finder, clips: Sequence[File]) -> Table:
    """A .txt file may hold a name, a space and the text on each line, as LibriSpeech's do."""
    if file.suffix in RECORD_SUFFIXES:
        return read_record_table([file])
    find = partial(finder.find, where=file)
    if file.suffix == ".txt":
        pairs = (split_name(line, find, clips) for line in read_lines(file))
        rows = [(f"line {at}", pair) for at, pair in enumerate(pairs, 1) if pair[0]]
        if rows and find(rows[0][1][0]) is not None:
            return text_table(file.name, [FILE_NAMES[0], _TEXT], rows, note_encoding(file))
    return read_delimited(file, names_file=lambda cell: find(cell) is not None)


def _join_listings(
    listings: Sequence[File], clips: Sequence[File], finder: Finder
) -> tuple[Table | None, list[str]]:
    found: list[tuple[int, Row]] = []
    header: list[str] | None = None
    notes = []
    for file in listings:
        table = _read_listing(file, finder, clips)
        key = _file_column(table, file, finder, clips)
        own = {each.name.casefold(): each.name for each in table.columns if each.name != key}
        if header is None:
            header = list(own.values())
        if set(own) != set(map(str.casefold, header)):
            raise DataError(
                f"{file.name} has values in {quoted(own)} but {listings[0].name} in "
                f"{quoted(header)}: give both the same columns"
            )
        for place, (name, *values) in table.rows([key, *(own[c.casefold()] for c in header)]):
            if (at := finder.find(name, file)) is None:
                raise DataError(
                    f'{file.name}, {place} lists "{name}", but the data has no such clip, or '
                    "several: add the clip, write its whole path, or remove the row"
                )
            found.append((at, (f"{file.name}, {place}", values)))
        notes += table.notes
    names = quoted(file.name for file in listings)
    rows = _one_for_each(clips, found, f"no row of {names} lists")
    return text_table("the clips' table", header, rows) if header else None, notes


def _file_column(table: Table, file: File, finder: Finder, clips: Sequence[File]) -> str:
    """Return the column with a usual name for files, or else the one that names the most clips."""
    if (named := first_named(table.columns, FILE_NAMES)) is not None:
        return named.name
    if (key := find_file_column(table, partial(finder.find, where=file))) is None:
        raise DataError(
            f'{file.name} has no column of file names, such as "{clips[0].base_name}"; it has '
            f'{quoted(c.name for c in table.columns)}: add one named "file_name"'
        )
    return key


def _one_for_each(
    clips: Sequence[File], found: Sequence[tuple[int, Row]], lacking: str
) -> list[Row]:
    rows: dict[int, Row] = {}
    for at, row in found:
        if rows.setdefault(at, row)[1] != row[1]:
            raise DataError(
                f"{clips[at].name} has one text in {rows[at][0]} and another in {row[0]}: keep one"
            )
    if missing := [clip.name for at, clip in enumerate(clips) if at not in rows]:
        raise DataError(
            f"{lacking} {quoted(missing)}: give every clip a transcript or a label, or remove it"
        )
    return [rows[at] for at in range(len(clips))]
