"""Finds each image's label: in a labels file, or in the name of its folder."""

from collections.abc import Iterator, Sequence

from narrowcast.data.files import File, Files
from narrowcast.data.finder import Finder
from narrowcast.data.tables.lines import TextFile
from narrowcast.data.tables.sources import folder_classes, read_table_file, table_files
from narrowcast.data.tables.table import Row, Table
from narrowcast.errors import DataError
from narrowcast.wording import quoted

_MASK_FOLDERS = {"masks", "labels", "annotations", "segmentations", "segmentationclass", "trimaps"}
_LABEL_FILES = ("labels", "label", "metadata")


def without_masks(images: Sequence[File]) -> list[File]:
    """A folder of segmentation masks, named after the images, holds no samples and is no class."""
    masks = {each for each in images if _MASK_FOLDERS & set(map(str.casefold, each.folders))}
    others = [each for each in images if each not in masks]
    stems = {each.stem for each in others}
    are_masks = all(each.suffix == ".png" and each.stem in stems for each in masks)
    return others if are_masks else list(images)


def read_image_labels(files: Files, images: Sequence[File]) -> Table | None:
    """A table with a row for each image, in their order."""
    tables = table_files(files)
    named = [file for file in tables if file.stem.casefold() in _LABEL_FILES]
    if file := min(named, key=lambda file: len(file.folders), default=None):
        return _join(_read(file), images)
    stems = {image.stem for image in images}
    if len(tables) == 1 and tables[0].stem not in stems and _mentions(tables[0], images):
        return _join(_read(tables[0]), images)
    if (classes := folder_classes(images)) is None:
        return None
    rows = [(image.name, [name]) for image, name in zip(images, classes, strict=True)]
    return Table(files.name, ["label"], rows.__iter__, ["The labels are the folders' names."])


def _mentions(file: File, images: Sequence[File]) -> bool:
    """Whether a table of any name lists images. Annotations in one JSON document do not count."""
    if file.suffix == ".json" or not file.path.stat().st_size:
        return False
    text = TextFile(file).read()
    return any(image.stem in text for image in images[:20])


def _read(file: File) -> Table:
    text = TextFile(file)
    if file.suffix == ".json" and isinstance(by_name := text.json(), dict):
        rows = [(f'"{name}"', [name, str(label).strip()]) for name, label in by_name.items()]
        return Table(file.name, ["file", "label"], rows.__iter__)
    return read_table_file(file, spaced=True)


def _join(table: Table, images: Sequence[File]) -> Table:
    finder = Finder(images)
    rows = list(table.rows())
    hits = {
        name: len({finder.find(cells[at]) for _, cells in rows} - {None})
        for name, at in table.positions.items()
    }
    key = max(hits, key=lambda name: hits[name])
    if not hits[key] or len(hits) < 2:
        raise DataError(
            f'{table.name} has no column of file names, such as "{images[0].base_name}", beside '
            f"one of labels; it has {quoted(hits)}: write a name and a label on each row. "
            "A list of the classes' names belongs in classes.txt"
        )
    others = [name for name in hits if name != key]
    by_image: dict[int | None, Row] = {}
    for place, cells in rows:
        index = finder.find(cells[table.positions[key]])
        row = place, [cells[table.positions[name]] for name in others]
        if index is not None and by_image.setdefault(index, row)[1] != row[1]:
            raise DataError(
                f"{table.name} labels {images[index].name} differently on {by_image[index][0]} "
                f"and {place}: keep one"
            )
    if missing := [image.name for index, image in enumerate(images) if index not in by_image]:
        raise DataError(
            f"{table.name} has no label for {quoted(missing)}: label every image by a name that "
            "only it has, or remove it"
        )
    notes = [*table.notes, f"The labels are from {table.name}."]
    if spare := len(rows) - len(images):
        notes.append(
            f"Rows of {table.name} without an image of their own were left out: {spare:,}."
        )

    def joined() -> Iterator[Row]:
        return (by_image[index] for index in range(len(images)))

    return Table(table.name, others, joined, notes)
