"""Tell the files that a model's loaders read, with its licence and card, from all others.

A result is passed on and an upload leaves the machine, so a file travels only if it is known here.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from pathlib import PurePosixPath as Name
from typing import Any

from narrowcast.files.archive import inside

_USUAL_NAMES = (
    # Transformers, Optimum, sentence-transformers and ONNX Runtime GenAI
    r"(config|modules|model_index|config_sentence_transformers|sentence_\w+_config)\.json",
    r"(generation|genai|ort|quantize|quantization|adapter|scheduler|open_clip)_config\.json",
    r"((audio|image|video)_)?((pre)?processor|feature_extractor)_config\.json",
    r"(speech|vision)_processor\.json",
    # Tokenizers
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|normalizer|tekken)\.json",
    r"((entity|source|target)_)?vocab(-src|-tgt)?\.(json|txt|bpe)",
    r"(merges|dict|tokens|lexicon|classes|labels)\.txt",
    r"(alphabet|emoji|byte_maps|word_shape|word_pronunciation)\.json",
    r".*(tokenizer|tiktoken|piece|spm|bpe).*\.model(\.v\d+)?|.+\.(spm|tiktoken|tokenizer)|bpe\.codes",
    r"chat_template\.(jinja|json)",
    # Piper, Triton and PaddleX
    r".+\.onnx\.json|config\.pbtxt|inference\.yml",
    # The licence and the card
    r"(readme|model_?card|use_policy|notices?|copying)(\.(md|txt|rst))?",
    r"(model_|third_party_)?licen[cs]es?"
    r"([-._](apache|mit|bsd|[al]?gpl|mpl|cc(-by)?(-nc)?(-sa)?|model|weights|code)[-\d.]*)?"
    r"(\.(md|txt|rst|pdf))?",
)
_USUAL_NAME = re.compile("|".join(_USUAL_NAMES), re.IGNORECASE)
_PARTS = re.compile(r"\d\d?_[A-Z]\w*|(tokenizer|processor|feature_extractor|scheduler)(_\d)?")
"""These subfolders have configs of their own, such as sentence-transformers' `1_Pooling`."""
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WHOLE_FOLDERS = ("additional_chat_templates", "language_model", "espeak-ng-data")
_ADAPTER = ".onnx_adapter"
_POINTING_KEYS = {
    "modules.json": re.compile("path"),
    "genai_config.json": re.compile(r"\w*filename"),
    "tokenizer_config.json": re.compile(r"\w+_files?"),
}
_IMPORT = re.compile(rb"^[ \t]*from \.(?: import )?(\w+)", re.MULTILINE)
_LARGEST_CONFIG = 2**23


def has_usual_name(name: Name, home: Name) -> bool:
    """Tell whether loaders look for a file by itself. `home` is the folder of the graphs."""
    if name.suffix == _ADAPTER:
        return True
    if name.parent in (Name(), home):
        return bool(_USUAL_NAME.fullmatch(name.name))
    is_part = len(name.parts) == 2 and is_module(name.parts[0])
    return (is_part and _is_of_module(name)) or name.parts[0] in _WHOLE_FOLDERS


def is_module(folder: str) -> bool:
    return bool(_PARTS.fullmatch(folder))


def find_companions(
    names: Collection[Name], home: Name, fetch: Callable[[Name], Path]
) -> set[Name]:
    """Return the files with usual names, and those that these point to."""
    # A config may point to a file, or to the folder of a module.
    meant = defaultdict(set, {name: {name} for name in names})
    for name in filter(_is_of_module, names):
        meant[name.parent].add(name)
    pending = [name for name in names if has_usual_name(name, home)]
    found = set(pending)
    while pending:
        source = pending.pop()
        for target in set(_pointed_to(source, fetch)):
            new = meant[source.parent / target] - found
            found |= new
            pending += new
    return found


def _is_of_module(name: Name) -> bool:
    return bool(_USUAL_NAME.fullmatch(name.name)) or name.name in _MODULE_WEIGHTS


def _pointed_to(name: Name, fetch: Callable[[Name], Path]) -> list[Name]:
    """Return the files and folders that a config names, or the modules that code imports."""
    if not name.name.endswith((".py", "config.json", *_POINTING_KEYS)):
        return []
    try:
        with fetch(name).open("rb") as file:
            content = file.read(_LARGEST_CONFIG)
        if name.suffix == ".py":
            return [Name(f"{module.decode()}.py") for module in _IMPORT.findall(content)]
        settings = list(_texts(json.loads(content)))
    except (OSError, ValueError, RecursionError):  # whatever needs the file says what is wrong
        return []
    pointing = _POINTING_KEYS.get(name.name)
    paths = [text for keys, text in settings if keys and pointing and pointing.fullmatch(keys[-1])]
    paths += [f"{text.partition('.')[0]}.py" for keys, text in settings if "auto_map" in keys]
    if name.name == "modules.json":
        paths += [f"{text.partition('.')[0]}.py" for keys, text in settings if "type" in keys]
    return list(filter(None, map(inside, paths)))


def _texts(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each text of a JSON document, with the keys that lead to it."""
    if isinstance(value, str):
        yield keys, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, keys)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, (*keys, key))
