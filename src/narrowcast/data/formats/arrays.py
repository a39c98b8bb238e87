"""One .npz, or .npy files named after the inputs, with samples along axis 0."""

from narrowcast.data.binding import LABEL_NAMES, find_label
from narrowcast.data.dataset import Dataset
from narrowcast.data.feeds import FeedIndex
from narrowcast.data.files import Files
from narrowcast.data.formats.base import Fit, Format
from narrowcast.data.grouping import find_group_column
from narrowcast.data.numpy_files import describe_arrays, map_npy, map_npz
from narrowcast.data.settings import unread_notes
from narrowcast.data.stacked import LABEL_KEY, StackedDataset, StackedFit
from narrowcast.data.summary import DatasetInfo, Layout
from narrowcast.graph.signature import ModelInfo
from narrowcast.spec import Spec


class Arrays(Format):
    name = "arrays"

    @staticmethod
    def matches(files: Files) -> bool:
        return len(files.ending(".npz")) == 1 or bool(files.ending(".npy"))

    def __init__(self, files: Files) -> None:
        found = files.ending(".npy")
        labels = [file for file in found if file.stem.casefold() in LABEL_NAMES][:1]
        inputs = [file for file in found if file not in labels]
        if archives := files.ending(".npz"):
            shown, self._arrays = archives[0].name, map_npz(archives[0], files)
        elif len(inputs) == 1:
            shown, self._arrays = inputs[0].name, {"arr_0": map_npy(inputs[0])}
        else:
            shown, self._arrays = files.name, {file.stem: map_npy(file) for file in inputs}
        if labels:
            self._arrays[LABEL_KEY] = map_npy(labels[0])
        arrays = describe_arrays(self._arrays)
        self.info = DatasetInfo(
            format=self.name,
            samples=next((array.shape[0] for array in arrays.values() if array.shape), 1),
            has_labels=find_label(list(arrays)) is not None,
            layouts=[Layout(file=shown, arrays=arrays)],
            notes=unread_notes(files, [*(archives or inputs), *labels]),
        )

    @staticmethod
    def fit(info: DatasetInfo, model: ModelInfo, spec: Spec) -> Fit:
        group = find_group_column(info, spec)
        fit = StackedFit(model, info.layouts[0], group)
        notes = [*info.notes, *fit.notes]
        return Fit(fit.samples, fit.binding.label is not None, notes, group_column=group)

    def open(self, model: ModelInfo, spec: Spec) -> Dataset:
        file, group = self.info.layouts[0].file, find_group_column(self.info, spec)
        notes = self.fit(self.info, model, spec).notes
        return StackedDataset(self._arrays, model, file=file, notes=notes, group_column=group)

    def feeds(self) -> FeedIndex:
        index = FeedIndex()
        index.notes = self.info.notes
        index.add(self.info.layouts[0], lambda: self._arrays)
        return index
