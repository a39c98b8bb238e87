"""The data formats. A new one is a file and a line in `FORMATS`; the first match reads."""

from narrowcast.data.files import Files
from narrowcast.data.formats.arrays import Arrays
from narrowcast.data.formats.audio import Audio
from narrowcast.data.formats.base import Format
from narrowcast.data.formats.images import Images
from narrowcast.data.formats.json_feeds import JsonFeeds
from narrowcast.data.formats.npy_feeds import NpyFeeds
from narrowcast.data.formats.npz_feeds import NpzFeeds
from narrowcast.data.formats.onnx_tests import OnnxTests
from narrowcast.data.formats.table import Tabular
from narrowcast.errors import DataError
from narrowcast.errors.wording import quoted

FORMATS: dict[str, type[Format]] = {
    each.name: each
    for each in (
        OnnxTests,
        NpzFeeds,
        NpyFeeds,
        Arrays,
        Audio,
        Images,
        JsonFeeds,
        Tabular,
    )
}


def read_format(files: Files) -> Format:
    for each in FORMATS.values():
        if each.matches(files):
            return each(files)
    raise DataError(
        f"{files.name} holds no samples in a known format, "
        f"only {quoted(file.name for file in files.all)}: "
        "give .npz or .npy files, images, audio clips, CSV, JSON Lines, Parquet, text, "
        "or test_data_set_N folders"
    )
