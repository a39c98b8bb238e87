"""Reads the boxes of a dataset's images from COCO's JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.files import File, Files
from narrowcast.data.finder import Finder
from narrowcast.data.settings import is_companion
from narrowcast.data.tables.lines import read_json
from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted

BOXES = "boxes"


@dataclass(frozen=True)
class Boxes:
    name: str
    by_image: list[list[list[float]]]
    """Each box has its corners in shares of its image's sides, and its category's id."""
    categories: dict[int, str]

    def as_labels(self, classes: Sequence[str]) -> NDArray[Any]:
        """Return [images, boxes, 5], where class -1 marks a row that only pads."""
        numbers = self._class_numbers(classes)
        labels = np.full((len(self.by_image), max(1, *map(len, self.by_image)), 5), -1.0)
        for rows, boxes in zip(labels, self.by_image, strict=True):
            for row, (*corners, category) in zip(rows, boxes, strict=False):
                row[:] = *corners, numbers[int(category)]
        return labels

    def _class_numbers(self, classes: Sequence[str]) -> dict[int, int]:
        """Match by name, or else by order or by id, if that keeps the names that do match."""
        known = {name.casefold(): number for number, name in enumerate(classes)}
        used = {int(box[-1]) for boxes in self.by_image for box in boxes}
        unknown = [self.categories[n] for n in used if self.categories[n].casefold() not in known]
        if not unknown:
            return {n: known[self.categories[n].casefold()] for n in used}
        in_order = {category: number for number, category in enumerate(sorted(self.categories))}
        for numbers in [in_order] * (len(in_order) == len(classes)) + [{n: n for n in used}]:
            agrees = all(
                known.get(self.categories[n].casefold(), numbers[n]) == numbers[n] for n in used
            )
            if agrees and (not classes or all(0 <= numbers[n] < len(classes) for n in used)):
                return numbers
        raise DataError(
            f"{self.name} has the categories {quoted(sorted(unknown))}, which are none of the "
            "model's: rename them, or name its classes in order with --classes"
        )


def find_coco(files: Files) -> list[File]:
    """Return the JSON files with COCO's `images` and boxes."""
    return [f for f in files.ending(".json") if not is_companion(f) and _is_coco(f)]


def read_boxes(sources: Sequence[File], images: Sequence[File]) -> Boxes:
    """COCO's own folder has key points too, whose boxes are only those of people."""
    for start in ("labels.", "instances"):
        sources = [file for file in sources if file.base_name.startswith(start)] or sources
    finder, found, categories = Finder(images), dict[int, list[list[float]]](), dict[int, str]()
    for file in sources:
        try:
            own = _by_image(content := read_json(file), finder, file)
            named = {int(each["id"]): str(each["name"]) for each in content.get("categories", ())}
        except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise DataError(
                f"{file.name} is not as COCO defines it ({error!r:.80}): each image needs its id, "
                "file_name, width and height, and each box its image_id, bbox and category_id"
            ) from None
        if found.keys() & own.keys():
            names = quoted(each.name for each in sources)
            raise DataError(f"{names} list the same images: keep one, or give it with --labels")
        used = {int(box[-1]) for boxes in own.values() for box in boxes}
        categories |= {n: str(n) for n in used - categories.keys()} | named
        found |= own
    if missing := [image.name for index, image in enumerate(images) if index not in found]:
        raise DataError(
            f"{sources[0].name} does not list {quoted(missing)}: list every image, or remove it"
        )
    return Boxes(sources[0].name, [found[index] for index in range(len(images))], categories)


def _is_coco(file: File) -> bool:
    try:
        content = read_json(file)
    except DataError:  # a damaged one must be refused, and not passed over
        text = file.path.read_bytes()
        return all(key in text for key in (b'"images"', b'"annotations"', b'"bbox"'))
    lists = (
        (content.get(key) for key in ("images", "annotations"))
        if isinstance(content, dict)
        else [0]
    )
    return all(isinstance(each, list) for each in lists) and _has_boxes(content["annotations"])


def _has_boxes(annotations: list[Any]) -> bool:
    """COCO keeps captions in files of the same form."""
    return any(isinstance(each, dict) and "bbox" in each for each in annotations)


def _by_image(content: Any, finder: Finder, file: File) -> dict[int, list[list[float]]]:
    listed = {each["id"]: each for each in content["images"]}
    boxes: dict[Any, list[list[float]]] = {key: [] for key in listed}
    for each in (each for each in content["annotations"] if not int(each.get("iscrowd") or 0)):
        image, (x, y, width, height) = listed[each["image_id"]], map(float, each["bbox"])
        sides = [float(image["width"]), float(image["height"])] * 2
        corners = [n / side for n, side in zip((x, y, x + width, y + height), sides, strict=True)]
        if not np.isfinite(corners).all():
            raise ValueError(f"a box of {image['file_name']} is not finite")
        boxes[image["id"]].append([*corners, int(each["category_id"])])
    places = {
        key: finder.find(str(image["file_name"]), where=file) for key, image in listed.items()
    }
    return {place: boxes[key] for key, place in places.items() if place is not None}
