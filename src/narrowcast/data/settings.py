"""Reads the files that travel with a model and say how its inputs are made."""

from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from narrowcast.data.files import File, Files
from narrowcast.data.summary import Caveat, DatasetInfo
from narrowcast.data.tables.lines import read_json, read_lines
from narrowcast.errors import DataError
from narrowcast.errors.wording import aside
from narrowcast.graph.signature import ModelConfig
from narrowcast.spec.faults import describe_faults
from narrowcast.spec.preprocessing import Preprocessing, class_names, processor_settings

TOKENIZER = "tokenizer.json"
PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"
MODEL_SETTINGS = "config.json"
CLASS_LIST = "classes.txt"
_COMPANIONS = {
    *(TOKENIZER, PREPROCESSOR, PROCESSOR, MODEL_SETTINGS, CLASS_LIST),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("generation_config.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("dataset_info.json", "dataset_infos.json"),
}
_DOCUMENTS = {"readme", "license", "licence", "notice"}


def is_companion(file: File) -> bool:
    """Whether a text file describes the samples rather than holds them."""
    return file.base_name.casefold() in _COMPANIONS or file.stem.casefold() in _DOCUMENTS


def unread_notes(files: Files, used: Iterable[File]) -> list[str]:
    """Name the files that a format has no use for, since they may be samples or labels."""
    known = {*used, *files.ending(".onnx")}
    unread = [file.name for file in files.all if file not in known and not is_companion(file)]
    note = f"Nothing was read from {len(unread):,} of the data's files{aside(unread)}."
    return [Caveat(note)] if unread else []


def read_object(file: File) -> dict[str, Any]:
    content = read_json(file)
    if not isinstance(content, dict):
        raise DataError(f"{file.name} is not a JSON object: give the file that came with the model")
    return content


def read_processor(files: Files) -> dict[str, Any]:
    """Return the settings of the image or audio processor that the data brings, if any."""
    found = map(files.named, (PROCESSOR, PREPROCESSOR))
    return processor_settings(*({} if file is None else read_object(file) for file in found))


def read_class_names(files: Files) -> tuple[list[str] | None, list[str]]:
    """The classes in the model's order, and the attachment that named them."""
    if (file := files.named(CLASS_LIST)) is not None:
        names = [line.strip() for line in read_lines(file) if line.strip()]
        return names or None, [CLASS_LIST]
    file = files.named(MODEL_SETTINGS)
    names = [] if file is None else class_names(read_object(file))
    return (names, [MODEL_SETTINGS]) if names else (None, [])


def choose_options(given: Preprocessing, info: DatasetInfo, config: ModelConfig) -> Preprocessing:
    """Return the job's options, over the data's own settings, over the classes of the model."""
    return given.over(info.defaults).over(Preprocessing(classes=tuple(config.classes) or None))


def has_tokenizer(info: DatasetInfo, config: ModelConfig) -> bool:
    return TOKENIZER in info.attachments or config.has_tokenizer


def as_defaults(options: dict[str, Any], source: str) -> Preprocessing:
    try:
        return Preprocessing.model_validate(options)
    except ValidationError as error:
        raise DataError(
            f"{source} has a setting that is not valid: {describe_faults(error)}"
        ) from None
