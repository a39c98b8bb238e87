"""Choose the graphs of a model folder, by one rule for a directory, a zip and the Hub.

The rule reads only the files' names and the configs, so what it leaves out is never downloaded.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from narrowcast.errors import ModelError
from narrowcast.errors.wording import quoted
from narrowcast.files.archive import inside
from narrowcast.graph.companions import find_companions, is_module
from narrowcast.graph.config import CONFIG, GENAI_CONFIG, GENERATION, read_object

Name = PurePosixPath
EXPORT = (
    "give a Transformers checkpoint as its whole folder, and export any other model to ONNX "
    "first, for instance with `torch.onnx.export`"
)
ROOT, GRAPH_FOLDER = Name(), Name("onnx")
"""Repositories on the Hub keep their graphs in this folder, and their configs at the root."""

_ENCODER, _MERGED = "encoder_model", "decoder_model_merged"
_FIRST_STEP, _LATER_STEPS, _WHOLE = "decoder_model", "decoder_with_past_model", "model"
_UNQUANTIZED = ("", "fp32", "o1", "o2", "o3", "opt", "optimized", "fp16", "f16", "o4", "bf16")
"""These endings of a graph's name are in order of preference."""
_QUANTIZED = r"quant|quantized|bnb4|fp8|(?:q|q?u?int)\d+(?:f16)?(?:[_.-].+)?"
_BUILD = re.compile(rf"(.+?)(?:[_.-]({'|'.join(_UNQUANTIZED[1:])}|{_QUANTIZED}))?", re.IGNORECASE)
_SAFETENSORS, _SHARDS = Name("model.safetensors"), Name("model.safetensors.index.json")
_WEIGHTS = re.compile(
    r".*\.(onnx.*|ort|data|safetensors|bin|pt|pth|ckpt|h5|pb|msgpack|ot|gguf|tflite|mlmodel)"
    r"(\.index\.json)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Selection:
    """External data may be in any of the lists, since only its graph can tell what it is."""

    graphs: list[Name]
    companions: list[Name]
    left_out: list[Name]
    """These are other builds of the model, and its weights in other formats."""
    strays: list[Name]
    notes: list[str]
    checkpoint: Sequence[Name] = ()
    """A folder without graphs has these weights instead, and must be exported."""


def select_files(names: Collection[Name], fetch: Callable[[Name], Path], shown: str) -> Selection:
    """Sort a folder's files. `fetch` makes one readable, and errors call the folder `shown`."""
    home = _graph_folder(names)
    checkpoint = _checkpoint_weights(names, fetch, shown) if home is None else []
    home = home or ROOT
    found = sorted(name for name in names if name.parent == home and is_graph(name))
    near = by_base_name(names, home)
    graphs: list[Name]
    notes: list[str]
    if checkpoint:
        graphs, notes = [], []
    elif GENAI_CONFIG in near:
        graphs, notes = _named_by_genai(fetch(near[GENAI_CONFIG]), home, names, shown), []
    else:
        builds = _best_builds(found, shown)
        config = read_object(fetch(near[CONFIG]), CONFIG) if CONFIG in near else {}
        roles = _needed_roles(builds.keys(), bool(config.get("is_encoder_decoder")), shown)
        graphs = [builds[role] for role in roles]
        notes = list(_explain_choice(graphs, len(builds), len(found)))
    companions = {name for name in find_companions(names, home, fetch) if not is_graph(name)}
    others = set(names) - companions - {*graphs, *checkpoint}
    left_out = {name for name in others if name.parent in (ROOT, home) and is_weights(name)}
    strays = sorted(others - left_out)
    return Selection(graphs, sorted(companions), sorted(left_out), strays, notes, checkpoint)


def explain_strays(strays: Collection[Name]) -> list[str]:
    found = "Files that the model's loaders do not read were left behind"
    return [f"{found}: {quoted(strays)}."] if strays else []


def other_builds(selection: Selection) -> list[Name]:
    """Return the files that hold a chosen graph in another precision."""
    roles = {(graph.parent, _role_and_ending(graph)[0]) for graph in selection.graphs}
    graphs = filter(is_graph, selection.left_out)
    return [graph for graph in graphs if (graph.parent, _role_and_ending(graph)[0]) in roles]


def default_build(graph: Name) -> Name:
    """Return the file that transformers.js loads for a graph in a browser, unless told."""
    return graph.with_stem(f"{_role_and_ending(graph)[0]}_quantized")


def own_graphs(names: Iterable[Name]) -> list[Name]:
    """Return a result's graphs, without their copies under that name."""
    graphs = list(filter(is_graph, names))
    copies = {default_build(graph) for graph in graphs if default_build(graph) != graph}
    return [graph for graph in graphs if graph not in copies]


def folder_in_zip(names: Collection[Name]) -> Name | None:
    """Return where a zip holds a model folder, or None if it is only a set of models."""
    top = ROOT
    while len({name.parts[0] for name in names}) == 1 and all(len(n.parts) > 1 for n in names):
        first = next(iter(names)).parts[0]
        top, names = top / first, [name.relative_to(first) for name in names]
    configs = by_base_name(names, _graph_folder(names) or ROOT).keys()
    is_model = CONFIG in configs or GENERATION in configs
    has_weights = _graph_folder(names) or any(n.parent == ROOT and is_weights(n) for n in names)
    return top if GENAI_CONFIG in configs or (is_model and has_weights) else None


def with_root_configs(names: Iterable[Name], folder: Name) -> dict[Name, Name]:
    """Map the names within `folder` to those in its repository.

    A folder with no config of its own is given the files at the repository's root.
    """
    names = list(names)
    own = {name.relative_to(folder): name for name in names if folder in name.parents}
    if Name(CONFIG) in own or Name(GENAI_CONFIG) in own or not own:
        return own
    at_root = (name for name in names if name.parent == ROOT or is_module(name.parts[0]))
    return {name: name for name in at_root if not is_graph(name)} | own


def by_base_name(names: Collection[Name], home: Name) -> dict[str, Name]:
    """Return the files at the root and beside the graphs. Those beside the graphs win."""
    return {name.name: name for folder in (ROOT, home) for name in names if name.parent == folder}


def is_graph(name: Name | Path) -> bool:
    return name.suffix.lower() == ".onnx"


def is_safetensors(name: Name) -> bool:
    return name.name.endswith((".safetensors", ".safetensors.index.json"))


def is_weights(name: Name) -> bool:
    """Tell whether a file is named as a graph or as weights, in any format."""
    return bool(_WEIGHTS.fullmatch(name.name))


def _graph_folder(names: Collection[Name]) -> Name | None:
    folders = {name.parent for name in names if is_graph(name) or name.name == GENAI_CONFIG}
    return next((folder for folder in (ROOT, GRAPH_FOLDER) if folder in folders), None)


def _checkpoint_weights(
    names: Collection[Name], fetch: Callable[[Name], Path], shown: str
) -> list[Name]:
    if Name(CONFIG) not in names or not (_SAFETENSORS in names or _SHARDS in names):
        raise ModelError(_explain_no_model(names, shown))
    if _SAFETENSORS in names:
        return [_SAFETENSORS]
    listed = read_object(fetch(_SHARDS), _SHARDS.name).get("weight_map")
    shards = {Name(str(file)) for file in listed.values()} if isinstance(listed, dict) else set()
    usable = {name for name in names if name.parent == ROOT and name.suffix == ".safetensors"}
    if missing := sorted(shards - usable):
        raise ModelError(
            f"{shown} lacks the safetensors {quoted(missing)}, which {_SHARDS} names: copy the "
            "whole folder"
        )
    return [_SHARDS, *sorted(shards)]


def _explain_no_model(names: Collection[Name], shown: str) -> str:
    weights = sorted(name for name in names if name.parent == ROOT and is_weights(name))
    if Name("adapter_config.json") in names:
        return f"{shown} is only an adapter: merge it into its base model, and save that"
    if folders := sorted({name.parent for name in names if is_graph(name)}):
        return f"{shown} has .onnx files only in its folders {quoted(folders)}: name one of those"
    if Name(CONFIG) in names and weights:
        return (
            f"{shown} has its weights in {quoted(weights)}, but only {_SAFETENSORS} and its shards "
            "are loaded, since a pickle can run any code: if you trust the model, load it in "
            "Transformers and call `save_pretrained`"
        )
    if any(map(is_safetensors, weights)):
        return f"{shown} has safetensors but no {CONFIG}: add the one that was saved with them"
    return f"{shown} is a folder with no .onnx file in it, only {quoted(sorted(names))}: {EXPORT}"


def _named_by_genai(config: Path, home: Name, names: Collection[Name], shown: str) -> list[Name]:
    model = read_object(config, GENAI_CONFIG).get("model")
    parts = model.values() if isinstance(model, dict) else ()
    if any(isinstance(part, dict) and part.get("pipeline") for part in parts):
        raise ModelError(
            f"{GENAI_CONFIG} splits the decoder into a pipeline of graphs, which cannot be judged "
            "as it would run: give the folder of a build with one graph, or the checkpoint"
        )
    files = [part["filename"] for part in parts if isinstance(part, dict) and part.get("filename")]
    if not files:
        raise ModelError(
            f"{GENAI_CONFIG} names no graph: give the file that was exported with the model"
        )
    graphs = set()
    for file in files:
        if (relative := inside(str(file))) is None or home / relative not in names:
            raise ModelError(_missing(shown, f'"{file}", which {GENAI_CONFIG} names'))
        graphs.add(home / relative)
    return sorted(graphs)


def _best_builds(graphs: list[Name], shown: str) -> dict[str, Name]:
    """Return the most precise build of each graph, by the name that its builds share."""
    groups: dict[str, dict[str, Name]] = {}
    for graph in graphs:
        role, ending = _role_and_ending(graph)
        groups.setdefault(role, {})[ending] = graph
    best = {}
    for role, builds in groups.items():
        usable = [builds[ending] for ending in _UNQUANTIZED if ending in builds]
        if not usable and len(builds) > 1:
            raise ModelError(
                f"{shown} holds {quoted(builds.values())}, which are all quantized: add "
                f'"{role}.onnx" in full precision, or name one file'
            )
        best[role] = next(iter(usable or builds.values()))
    return best


def _role_and_ending(graph: Name) -> tuple[str, str]:
    match = _BUILD.fullmatch(graph.stem)
    return (match[1], (match[2] or "").lower()) if match else (graph.stem, "")


def _needed_roles(roles: Collection[str], is_encoder_decoder: bool, shown: str) -> list[str]:
    """Drop the graphs that repeat others in Optimum's exports, and check that none is missing."""
    decoders = {_MERGED, _FIRST_STEP, _LATER_STEPS}.intersection(roles)
    if _ENCODER in roles and decoders:
        spare = {_WHOLE}
    elif _WHOLE in roles:
        return sorted(set(roles) - decoders)
    elif _ENCODER in roles and len(roles) == 1 and is_encoder_decoder:
        raise ModelError(_missing(shown, f'"{_MERGED}.onnx" or "{_FIRST_STEP}.onnx"'))
    elif decoders and is_encoder_decoder:
        raise ModelError(_missing(shown, f'"{_ENCODER}.onnx"'))
    else:
        spare = set()
    if decoders == {_LATER_STEPS}:
        raise ModelError(_missing(shown, f'"{_FIRST_STEP}.onnx", which reads the prompt'))
    return sorted(set(roles) - spare - (decoders - {_MERGED} if _MERGED in roles else set()))


def _explain_choice(graphs: list[Name], roles: int, found: int) -> Iterable[str]:
    if found > roles:
        is_half = any("16" in _role_and_ending(graph)[1] for graph in graphs)
        yield (
            "The folder holds several precisions of a graph, so the "
            f"{'most precise' if is_half else 'full-precision'} one was taken: {quoted(graphs)}."
        )
    if roles > len(graphs):
        yield f"The folder's other exports repeat {quoted(graphs)}, so they were not tuned."


def _missing(shown: str, what: str) -> str:
    return f"{shown} lacks the graph {what}: copy the whole folder, or export the model again"
