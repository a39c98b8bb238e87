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
    sources: list[File]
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
        """Match by name; else by order, if there are as many; else take the ids as they are."""
        known = {name.casefold(): number for number, name in enumerate(classes)}
        used = {int(box[-1]) for boxes in self.by_image for box in boxes}
        unknown = [self.categories[n] for n in used if self.categories[n].casefold() not in known]
        if not unknown:
            return {n: known[self.categories[n].casefold()] for n in used}
        if len(self.categories) == len(classes):
            return {category: number for number, category in enumerate(sorted(self.categories))}
        if classes and not used <= {*range(len(classes))}:
            raise DataError(
                f"{self.sources[0].name} has the categories {quoted(sorted(unknown))}, which are "
                "none of the model's: rename them, or name its classes in order with --classes"
            )
        return {n: n for n in used}


def read_boxes(files: Files, images: Sequence[File]) -> Boxes | None:
    """Return None unless a JSON file has COCO's `images` and `annotations`."""
    finder, found, sources, categories = (
        Finder(images),
        dict[int, list[list[float]]](),
        [],
        dict[int, str](),
    )
    for file in (file for file in files.ending(".json") if not is_companion(file)):
        if not _is_coco(content := _content(file)):
            continue
        try:
            own = _by_image(content, finder, file)
            named = {int(each["id"]): str(each["name"]) for each in content.get("categories", ())}
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise DataError(
                f"{file.name} is not as COCO defines it ({error!r:.80}): each image needs its id, "
                "file_name, width and height, and each box its image_id, bbox and category_id"
            ) from None
        used = {int(box[-1]) for boxes in own.values() for box in boxes}
        categories |= {n: str(n) for n in used - categories.keys()} | named
        found |= own
        sources.append(file)
    if not sources:
        return None
    if missing := [image.name for index, image in enumerate(images) if index not in found]:
        raise DataError(
            f"{sources[0].name} does not list {quoted(missing)}: list every image, or remove it"
        )
    return Boxes(sources, [found[index] for index in range(len(images))], categories)


def _content(file: File) -> Any:
    try:
        return read_json(file)
    except DataError:  # it may be JSON Lines, and else the reader of labels says what is wrong
        return None


def _is_coco(content: Any) -> bool:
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
    for each in (each for each in content["annotations"] if not each.get("iscrowd")):
        image, (x, y, width, height) = listed[each["image_id"]], map(float, each["bbox"])
        sides = [float(image["width"]), float(image["height"])] * 2
        corners = [n / side for n, side in zip((x, y, x + width, y + height), sides, strict=True)]
        boxes[image["id"]].append([*corners, int(each["category_id"])])
    places = {
        key: finder.find(str(image["file_name"]), where=file) for key, image in listed.items()
    }
    return {place: boxes[key] for key, place in places.items() if place is not None}
