"""Finds the table among a dataset's files."""

from collections.abc import Iterator, Sequence

from narrowcast.data.files import File, Files
from narrowcast.data.settings import is_companion
from narrowcast.data.tables.delimited import read_delimited
from narrowcast.data.tables.json_records import read_json_table
from narrowcast.data.tables.lines import TextFile
from narrowcast.data.tables.table import Row, Table
from narrowcast.errors import DataError
from narrowcast.wording import quoted

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES)
_NOT_CLASSES = {"train", "training", "val", "valid", "validation", "dev", "test", "images", "data"}


def table_files(files: Files) -> list[File]:
    found = files.ending(*TABLE_SUFFIXES)
    return found if len(files.all) == 1 else [file for file in found if not is_companion(file)]


def read_table(files: Files) -> Table:
    """One table, or many .txt files that are each one text."""
    found = table_files(files)
    if len(found) == 1:
        return read_table_file(found[0])
    if any(file.suffix != ".txt" for file in found):
        raise DataError(
            f"{files.name} holds several tables ({quoted(file.name for file in found)}): "
            "give one, or join them"
        )
    classes = folder_classes(found)

    def rows() -> Iterator[Row]:
        for at, file in enumerate(found):
            text = TextFile(file).read().strip() if file.path.stat().st_size else ""
            yield file.name, [text] if classes is None else [text, classes[at]]

    return Table(files.name, ["text"] if classes is None else ["text", "label"], rows)


def read_table_file(file: File, *, spaced: bool = False) -> Table:
    if file.suffix in JSON_SUFFIXES:
        return read_json_table(TextFile(file))
    return read_delimited(file, spaced=spaced)


def folder_classes(files: Sequence[File]) -> list[str] | None:
    """The folder of each file, if the files are sorted into folders by class."""
    if len({len(file.folders) for file in files}) > 1 or not files[0].folders:
        return None
    names = [file.folders[-1] for file in files]
    distinct = {name.casefold() for name in names}
    return names if len(distinct) > 1 and not distinct <= _NOT_CLASSES else None
