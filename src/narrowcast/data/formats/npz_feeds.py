"""A folder or zip of .npz files, each one complete feed."""

from functools import partial

from narrowcast.data.feeds import FeedIndex
from narrowcast.data.files import File, Files
from narrowcast.data.formats.base import FeedFormat
from narrowcast.data.numpy_files import describe_npz, load_npz
from narrowcast.data.summary import Layout


class NpzFeeds(FeedFormat):
    name = "feeds"

    @staticmethod
    def matches(files: Files) -> bool:
        return len(files.ending(".npz")) > 1

    def list_feeds(self, files: Files, index: FeedIndex) -> list[File]:
        unpacked = 0
        for file in files.ending(".npz"):
            arrays, size = describe_npz(file, files)
            unpacked += size
            files.limits.check_unpacked(unpacked, files.name)
            index.add(Layout(file=file.name, arrays=arrays), partial(load_npz, file, files))
        return files.ending(".npz")
