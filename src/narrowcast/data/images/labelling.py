"""Finds each image's label: in a labels file, or in the name of its folder."""

from collections.abc import Sequence
from functools import partial

from narrowcast.data.files import IMAGE_SUFFIXES, File, Files, is_hidden_image
from narrowcast.data.finder import Finder
from narrowcast.data.folders import sort_by_folder
from narrowcast.data.listings import Find, find_file_column, read_listing
from narrowcast.data.settings import unread_notes
from narrowcast.data.summary import Caveat
from narrowcast.data.tables.lines import read_json, read_text
from narrowcast.data.tables.records import RECORD_SUFFIXES, read_record_table
from narrowcast.data.tables.roles import INDEX
from narrowcast.data.tables.sources import table_files
from narrowcast.data.tables.table import Row, Table, text_table
from narrowcast.errors import DataError
from narrowcast.errors.wording import aside, listed, quoted

_MASK_FOLDERS = {"masks", "labels", "annotations", "segmentations", "segmentationclass", "trimaps"}
_LABEL_FILES = ("labels", "label", "metadata")


def _without_masks(images: Sequence[File]) -> list[File]:
    """A folder of segmentation masks, named after the images, holds no samples and is no class."""
    masks = {each for each in images if _MASK_FOLDERS & set(map(str.casefold, each.folders))}
    others = [each for each in images if each not in masks]
    stems = {each.stem for each in others}
    are_masks = all(each.suffix == ".png" and each.stem in stems for each in masks)
    return others if are_masks else list(images)


def read_images(files: Files) -> tuple[list[File], Table | None, list[str]]:
    """Return the images that are samples, a table with a row for each, and notes."""
    found = files.ending(*IMAGE_SUFFIXES)
    images, table = _without_masks(found), None
    masks = [each.name for each in sorted({*found} - {*images}, key=lambda each: each.name)]
    if listings := _find_listings(files, images):
        table = _join(listings, images)
        notes = list(table.notes)
    else:
        images, classes, notes = sort_by_folder(images)
        if classes:
            table = text_table(files.name, ["label"], ((i.name, [classes[i]]) for i in images))
            notes.insert(0, "The labels are the folders' names.")
    if hidden := [name for name in files.hidden if is_hidden_image(name)]:
        notes.append(f"Hidden images were skipped, {len(hidden):,} in all{aside(hidden)}.")
    if masks:
        notes.append(Caveat(f"Segmentation masks are not read, and were left out{aside(masks)}."))
    return images, table, notes + unread_notes(files, [*found, *listings])


def _find_listings(files: Files, images: Sequence[File]) -> list[File]:
    """Return the table of labels, or one for each split, as in `train/metadata.csv`."""
    tables, stems = table_files(files), {image.stem for image in images}
    if named := [file for file in tables if file.stem.casefold() in _LABEL_FILES]:
        first = min(named, key=lambda file: len(file.folders))
        place = len(first.folders), first.base_name
        return [file for file in named if (len(file.folders), file.base_name) == place]
    is_alone = len(tables) == 1 and tables[0].stem not in stems
    return tables if is_alone and _mentions(tables[0], images) else []


def _mentions(file: File, images: Sequence[File]) -> bool:
    """Whether a table of any name lists images. Annotations in one JSON document do not count."""
    if file.suffix in (".json", ".parquet"):
        return False
    text = read_text(file)
    return any(image.stem in text for image in images[:20])


def _read(file: File, find: Find, images: Sequence[File]) -> Table:
    # Pairs, since a dictionary would keep only the last label of a name that comes twice.
    if file.suffix == ".json" and isinstance(pairs := read_json(file, tuple), tuple):
        rows = ((f"entry {at}", [*map(_cell, pair)]) for at, pair in enumerate(pairs, 1))
        return text_table(file.name, ["file", "label"], rows)
    if file.suffix in RECORD_SUFFIXES:
        return read_record_table([file])
    return read_listing(file, find, images)


def _cell(value: object) -> str:
    return str(value).encode(errors="replace").decode().strip()


def _join(listings: Sequence[File], images: Sequence[File]) -> Table:
    finder, notes = Finder(images), []
    header: list[str] = []
    by_image: dict[int, Row] = {}
    for file in listings:
        find = partial(finder.find, where=file)
        table = _read(file, find, images)
        key, others = _split_columns(table, find, images[0])
        if set(header := header or others) != set(others):
            raise DataError(
                f"{file.name} has values in {quoted(others)} but {listings[0].name} in "
                f"{quoted(header)}: give both the same columns"
            )
        spare, within = [], f" of {file.name}" * (len(listings) > 1)
        for place, (named, *cells) in table.rows([key, *header]):
            index, row = find(named), (place + within, cells)
            if index is None or index in by_image:
                spare.append(place)
            if index is not None and by_image.setdefault(index, row)[1] != row[1]:
                raise DataError(
                    f"{file.name} labels {images[index].name} differently on {by_image[index][0]} "
                    f"and {place}: keep one"
                )
        notes += [*table.notes, f'The labels are from {file.name}, by the names in column "{key}".']
        if spare:
            found = f"Rows of {file.name} without an image of their own"
            notes.append(Caveat(f"{found} were left out: {listed(spare)}."))
    name = listed([file.name for file in listings])
    if missing := [image.name for index, image in enumerate(images) if index not in by_image]:
        raise DataError(
            f"{name} has no label for {quoted(missing)}: label every image by a name that only it "
            "has, or remove it"
        )
    return text_table(name, header, (by_image[index] for index in range(len(images))), notes)


def _split_columns(table: Table, find: Find, example: File) -> tuple[str, list[str]]:
    """Return the column that names the images, and those that may hold their labels."""
    key = find_file_column(table, find)
    names = [column.name for column in table.columns]
    others = [name for name in names if name != key]
    if key is None or not others:
        raise DataError(
            f'{table.name} has no column of file names, such as "{example.base_name}", beside '
            f"one of labels; it has {quoted(names)}: write a name and a label on each "
            "row. A list of the classes' names belongs in classes.txt"
        )
    return key, [name for name in others if not name == names[0] == INDEX] or others
