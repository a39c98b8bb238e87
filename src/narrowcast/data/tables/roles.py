"""Decides which columns of a table hold the labels and the text."""

import re
from collections.abc import Sequence

from narrowcast.data.summary import ColumnInfo
from narrowcast.errors import DataError
from narrowcast.errors.wording import did_you_mean, quoted
from narrowcast.spec.preprocessing import Preprocessing

NO_COLUMN = "none"
INDEX = "index"
_LABELS = (
    *("label", "labels", "goldlabel", "target", "class", "classid", "category", "sentiment"),
    *("y", "relevance"),
)
_TEXTS = ("text", "sentence", "review", "content", "document", "comment", "prompt", "question")
_PAIRS = (
    ("text", "textpair"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "context"),
    ("question", "sentence"),
    ("question", "passage"),
    *(("query", name) for name in ("passage", "document", "doc", "candidate", "answer", *_TEXTS)),
)
_SOURCES = ("source", "src", "sourcetext", "input", "inputtext", "article", "dialogue", *_TEXTS)
_REFERENCES = (
    *("target", "tgt", "targettext", "reference", "translation", "summary", "highlights"),
    *("output", "answer", "label", "labels"),
)
_SERIALS = ("id", "idx", "index", "rowid", "indexlevel0", "unnamed:0", "...1")
_FILES = ("file", "filename", "image", "path")
_KNOWN = {*_LABELS, *_TEXTS, *_SERIALS, *_FILES, *(name for pair in _PAIRS for name in pair)}
_KNOWN |= {"tokens", "words", "tags", "nertags", "messages", "answers"}
_KNOWN |= {"source", "reference", "transcription", "transcript"}


def is_known_name(name: str) -> bool:
    return _plain(name) in _KNOWN


def is_label_name(name: str) -> bool:
    return _plain(name) in _LABELS


def is_serial(column: ColumnInfo) -> bool:
    return _plain(column.name) in _SERIALS


def find_column(columns: Sequence[ColumnInfo], wanted: str) -> ColumnInfo:
    """By name in any case, or else by number from 1."""
    for column in columns:
        if column.name.casefold() == wanted.strip().casefold():
            return column
    if re.fullmatch("[0-9]{1,9}", wanted) and 1 <= int(wanted) <= len(columns):
        return columns[int(wanted) - 1]
    names = [column.name for column in columns]
    raise DataError(
        f'the data has no column "{wanted}"{did_you_mean(wanted, names)}: '
        f"choose from {quoted(names)}"
    )


def named_label(
    columns: Sequence[ColumnInfo],
    options: Preprocessing,
    *,
    taken: Sequence[ColumnInfo] = (),
    names: Sequence[str] = _LABELS,
) -> ColumnInfo | None:
    """The column that the options name, or else one with a usual name for labels."""
    if options.label_column is not None:
        is_none = options.label_column.casefold() == NO_COLUMN
        return None if is_none else find_column(columns, options.label_column)
    return first_named([column for column in columns if column not in taken], names)


def first_named(columns: Sequence[ColumnInfo], names: Sequence[str]) -> ColumnInfo | None:
    """The column with the earliest of these names, whatever its case and separators."""
    by_name = {_plain(column.name): column for column in columns}
    return next((by_name[name] for name in map(_plain, names) if name in by_name), None)


def text_roles(
    columns: Sequence[ColumnInfo], options: Preprocessing, *, has_header: bool
) -> tuple[list[ColumnInfo], ColumnInfo | None]:
    """The column of text or the two of a pair, and the labels."""
    given = _given_columns(columns, options)
    label = named_label(columns, options, taken=given)
    if label is None and options.label_column is None and len(columns) > 1 and not has_header:
        label = _evident_label([c for c in columns if c not in given])
    return given or _text_columns([c for c in columns if c is not label], has_header), label


def reference_roles(
    columns: Sequence[ColumnInfo], options: Preprocessing, *, has_header: bool
) -> tuple[list[ColumnInfo], ColumnInfo | None]:
    """For a model that writes text: the columns that it reads, and that of the references."""
    given = _given_columns(columns, options)
    if len(columns) == 1:
        return list(columns), None
    reference = named_label(columns, options, taken=given, names=_REFERENCES)
    others = [column for column in columns if column is not reference]
    if not given and (source := first_named(others, _SOURCES)) is not None:
        given = [source]
    texts = free_texts(others)
    if reference is None and options.label_column is None and len(texts) == 2:
        given = given or texts[:1]  # such as `en` and `de`
        reference = next((column for column in texts if column not in given), None)
    return given or _text_columns(others, has_header), reference


def free_texts(columns: Sequence[ColumnInfo]) -> list[ColumnInfo]:
    return [c for c in columns if not (c.numeric or c.categorical or is_serial(c))]


def _given_columns(columns: Sequence[ColumnInfo], options: Preprocessing) -> list[ColumnInfo]:
    given = [find_column(columns, name) for name in options.columns or ()]
    if len(given) > 2:
        raise DataError(f"{len(given)} text columns were named: name one, or the two of a pair")
    return given


def _evident_label(columns: Sequence[ColumnInfo]) -> ColumnInfo | None:
    """Without a header: the only column of classes, or the only one of numbers."""
    kinds = [c for c in columns if c.categorical], [c for c in columns if c.numeric]
    return next((found[0] for found in kinds if len(found) == 1), None)


def _text_columns(columns: Sequence[ColumnInfo], has_header: bool) -> list[ColumnInfo]:
    by_name = {_plain(column.name): column for column in columns}
    for names in (*_PAIRS, *zip(_TEXTS)):
        if all(name in by_name for name in names):
            return [by_name[name] for name in names]
    texts = [column for column in columns if not column.numeric and not is_serial(column)]
    texts = [column for column in texts if not column.categorical] or texts
    if len(texts) == 1 or (len(texts) == 2 and not has_header):
        return texts
    if not texts:
        found = f"the numbers in {quoted(c.name for c in columns)}" if columns else "labels"
        raise DataError(f"the model takes text, but the table has {found}: add a column of text")
    raise DataError(
        f"the columns {quoted(c.name for c in texts)} all hold text: name the one to read, or the "
        "two of a pair, with --columns"
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())
