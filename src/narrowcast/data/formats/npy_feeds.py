"""A folder or zip of numbered .npy files, each one sample for a model with one input."""

import re
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.feeds import FeedIndex
from narrowcast.data.files import File, Files
from narrowcast.data.formats.base import FeedFormat
from narrowcast.data.numpy_files import describe_arrays, map_npy
from narrowcast.data.summary import Layout

_MOST_NUMBERED_INPUTS = 4
"""A few files like `input_0.npy` and `input_1.npy` are inputs, not samples."""


class NpyFeeds(FeedFormat):
    name = "npy_feeds"

    @staticmethod
    def matches(files: Files) -> bool:
        found = files.ending(".npy")
        stems = {re.sub("[0-9]+", "", file.stem) for file in found}
        return len(stems) == 1 and len(found) > (1 if stems == {""} else _MOST_NUMBERED_INPUTS)

    def list_feeds(self, files: Files, index: FeedIndex) -> list[File]:
        for file in files.ending(".npy"):
            arrays = describe_arrays({"arr_0": map_npy(file)})
            index.add(Layout(file=file.name, arrays=arrays), partial(_load, file))
        return files.ending(".npy")


def _load(file: File) -> dict[str, NDArray[Any]]:
    return {"arr_0": np.array(map_npy(file))}
