"""Finds the table among a dataset's files."""

import re
from collections.abc import Sequence

from narrowcast.data.files import File, Files
from narrowcast.data.folders import sort_by_folder
from narrowcast.data.settings import is_companion
from narrowcast.data.summary import Caveat
from narrowcast.data.tables.delimited import read_delimited
from narrowcast.data.tables.lines import read_text
from narrowcast.data.tables.records import RECORD_SUFFIXES, read_record_table
from narrowcast.data.tables.table import Table, text_table
from narrowcast.errors import DataError
from narrowcast.errors.wording import MOST_LISTED, aside, quoted

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *RECORD_SUFFIXES)


def table_files(files: Files) -> list[File]:
    found = files.ending(*TABLE_SUFFIXES)
    return found if len(files.all) == 1 else [file for file in found if not is_companion(file)]


def holds_records(found: Sequence[File]) -> bool:
    """Tell whether these are one file of records, or the numbered shards of one Parquet table."""
    if len(found) == 1:
        return found[0].suffix in RECORD_SUFFIXES
    names = {(file.folders, re.sub("[0-9].*", "", file.stem), file.suffix) for file in found}
    return len(names) == 1 and found[0].suffix == ".parquet"


def read_table(files: Files) -> Table:
    """Read one table, or many .txt files that are each one text."""
    found = table_files(files)
    if holds_records(found):
        return read_record_table(found, keeps_lists=True)
    if len(found) == 1:
        return read_delimited(found[0])
    if any(file.suffix != ".txt" for file in found):
        names = quoted(file.name for file in found)
        raise DataError(f"{files.name} holds several tables ({names}): give one, or join them")
    texts, classes, notes = sort_by_folder(found)
    rows = ((f.name, [read_text(f), classes.get(f, "")][: 1 + bool(classes)]) for f in texts)
    each = f"Each .txt file is one text, whatever its lines{aside([f.name for f in texts])}."
    notes.append(Caveat(each) if len(texts) <= MOST_LISTED else each)
    return text_table(files.name, ["text", "label"] if classes else ["text"], rows, notes)
