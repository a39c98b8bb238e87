"""Audio clips, with transcripts or labels in a table, beside each clip, or in folders' names."""

from itertools import chain

from narrowcast.data.array_file import ArrayFile
from narrowcast.data.audio.dataset import AudioDataset
from narrowcast.data.audio.features import Extractor
from narrowcast.data.audio.plan import AudioPlan, plan_audio
from narrowcast.data.audio.transcripts import LISTING_NAMES, read_transcripts, transcript_column
from narrowcast.data.batching import member_name, unfed_notes
from narrowcast.data.dataset import Dataset
from narrowcast.data.files import AUDIO_SUFFIXES, IMAGE_SUFFIXES, Files
from narrowcast.data.formats.base import Fit, Format
from narrowcast.data.grouping import find_group_column, group_files, without_group
from narrowcast.data.labels import Labels, plan_labels
from narrowcast.data.settings import (
    CLASS_LIST,
    PREPROCESSOR,
    as_defaults,
    choose_options,
    read_class_names,
    read_processor,
)
from narrowcast.data.summary import AudioInfo, Caveat, DatasetInfo
from narrowcast.data.tables.roles import named_label
from narrowcast.data.tables.sources import table_files
from narrowcast.errors.wording import aside, quoted
from narrowcast.graph.signature import ModelInfo
from narrowcast.spec import Spec
from narrowcast.spec.preprocessing import Preprocessing


class Audio(Format):
    name = "audio"

    @staticmethod
    def matches(files: Files) -> bool:
        clips = files.ending(*AUDIO_SUFFIXES)
        if len(clips) == 1:  # beside a table of something else, it is more likely an example
            own = (clips[0].stem.casefold(), *LISTING_NAMES)
            clips = clips if all(f.stem.casefold() in own for f in table_files(files)) else []
        return len(clips) > len(files.ending(*IMAGE_SUFFIXES))

    def __init__(self, files: Files) -> None:
        from narrowcast.data.audio.decode import describe_clip

        self._files = files
        self._clips, self._table, notes = read_transcripts(files)
        described = [describe_clip(clip) for clip in self._clips]
        columns = [] if self._table is None else self._table.summary_columns()
        classes, attachments = read_class_names(files)
        settings, options = read_processor(files), Preprocessing()
        self.info = DatasetInfo(
            format=self.name,
            samples=len(self._clips),
            has_labels=bool(transcript_column(columns, options) or named_label(columns, options)),
            columns=columns,
            has_header=True,
            attachments=[*attachments, *([PREPROCESSOR] if settings else [])],
            defaults=as_defaults({"classes": classes}, CLASS_LIST),
            notes=notes,
            audio=AudioInfo(
                longest=max(described, key=lambda clip: clip.seconds),
                rates=sorted({clip.rate for clip in described}),
                preprocessor=settings,
            ),
        )

    @staticmethod
    def fit(info: DatasetInfo, model: ModelInfo, spec: Spec) -> Fit:
        _, labels, notes = _plan(info, model, spec)
        return Fit.labelled(info.samples, labels, notes, find_group_column(info, spec))

    def open(self, model: ModelInfo, spec: Spec) -> Dataset:
        from narrowcast.data.audio.decode import decode_clip

        plan, labels, notes = _plan(self.info, model, spec)
        waves = (decode_clip(clip, plan.rate)[: plan.wave_length] for clip in self._clips)
        features = chain.from_iterable(map(extract := Extractor(plan.settings), waves))
        stored = ArrayFile(features, self._files.scratch() / "features")
        names, encoded = [clip.name for clip in self._clips], None
        if self._table is not None and labels.column is not None:
            cells = self._table.cells(labels.column.name)
            encoded = labels.encode(cells, self._table.number)
            if silent := [name for name, cell in zip(names, cells, strict=True) if not cell]:
                notes.append(f"An empty transcript counts as silence{aside(silent)}.")
        member = member_name(model, model.members[0])
        grouping = group_files(self._table, find_group_column(self.info, spec), names)
        return AudioDataset(
            plan, stored, extract.padding_value, names, encoded, member, notes, grouping
        )


def _plan(info: DatasetInfo, model: ModelInfo, spec: Spec) -> tuple[AudioPlan, Labels, list[str]]:
    assert info.audio is not None
    options, member = choose_options(spec.preprocessing, info, model.config), model.members[0]
    plan = plan_audio(info.audio, model)
    columns = without_group(info, spec)
    column = (transcript_column if member.writes_text else named_label)(columns, options)
    labels = plan_labels(column, options.classes, member)
    notes = [*plan.notes, *info.notes, *labels.notes, *unfed_notes(model, [member.name])]
    role = "transcripts" if member.writes_text else "labels"
    if column is not None and len(info.columns) > 1:
        notes.append(f'The {role} are in column "{column.name}".')
    elif column is None and columns and options.label_column is None:
        names = quoted(each.name for each in columns)
        notes.append(Caveat(f"No {role} were read: name one of {names} with --label-column."))
    return plan, labels, notes
