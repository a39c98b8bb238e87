"""ONNX's own layout: `test_data_set_N/input_K.pb`, a folder for each feed."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.feeds import FeedIndex
from narrowcast.data.files import File, Files
from narrowcast.data.formats.base import FeedFormat
from narrowcast.data.numpy_files import describe_array
from narrowcast.data.summary import Layout
from narrowcast.errors import DataError
from narrowcast.files import sniff

_INPUT = re.compile(r"input_([0-9]{1,6})\.pb", re.IGNORECASE)


class OnnxTests(FeedFormat):
    name = "onnx_tests"

    @staticmethod
    def matches(files: Files) -> bool:
        return any(_INPUT.fullmatch(file.base_name) for file in files.all)

    def list_feeds(self, files: Files, index: FeedIndex) -> list[File]:
        folders: dict[str, dict[int, File]] = defaultdict(dict)
        for file in files.all:
            if match := _INPUT.fullmatch(file.base_name):
                folders["/".join(file.folders) or files.name][int(match[1])] = file
        for folder, inputs in folders.items():
            arrays = {
                key: describe_array(array.dtype, array.shape).model_copy(update={"position": at})
                for at, file in inputs.items()
                for key, array in _read(file, at).items()
            }
            index.add(Layout(file=folder, arrays=arrays), partial(_load, inputs))
        return files.ending(".pb")


def _load(inputs: Mapping[int, File]) -> dict[str, NDArray[Any]]:
    return {key: array for at, file in inputs.items() for key, array in _read(file, at).items()}


def _read(file: File, position: int) -> dict[str, NDArray[Any]]:
    """A tensor under its name, or the items of a sequence."""
    import onnx
    from google.protobuf.message import DecodeError

    sniff.read_head(file.path, file.name, DataError)
    content = file.path.read_bytes()
    try:
        sequence = onnx.SequenceProto.FromString(content)
        if sequence.elem_type == onnx.SequenceProto.TENSOR and sequence.tensor_values:
            items = enumerate(sequence.tensor_values)
            return {f"arr_{position}.{at}": _to_array(item) for at, item in items}
    except (DecodeError, ValueError, TypeError, KeyError):
        pass  # the two messages cannot be told apart other than by trying
    try:
        tensor = onnx.TensorProto.FromString(content)
        return {tensor.name or f"arr_{position}": _to_array(tensor)}
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise DataError(
            f"{file.name} is not a whole ONNX tensor ({error}): write it again"
        ) from None


def _to_array(tensor: Any) -> NDArray[Any]:
    from onnx import TensorProto, numpy_helper

    if tensor.data_location == TensorProto.EXTERNAL:
        raise ValueError("its values are in another file")
    return np.asarray(numpy_helper.to_array(tensor))
