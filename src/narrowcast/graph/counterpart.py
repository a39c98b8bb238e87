"""Make a model from any tool run in the place of its original."""

import tempfile
from pathlib import Path

import onnx_ir as ir

from narrowcast.errors import ModelError
from narrowcast.errors.wording import quoted
from narrowcast.graph.editor import Editor
from narrowcast.graph.inspect import describe_models
from narrowcast.graph.load import ModelSet
from narrowcast.graph.pairing import pair_members
from narrowcast.graph.types import tensor_type
from narrowcast.graph.walk import name_of


def as_counterpart(
    tuned: ModelSet, original: ModelSet, work_dir: Path, notes: list[str]
) -> dict[str, Path]:
    """Return the file to run for each graph of the original. It is the user's own, if it can be."""
    if tuned.other_builds:  # the most precise one was loaded, which would pass for the others
        raise ModelError(
            f"the tuned folder holds {quoted(tuned.other_builds)} beside {quoted(tuned.models)}: "
            "name the file to judge, or give a folder with only one build"
        )
    paths = {}
    for name, own in pair_members(describe_models(original), describe_models(tuned)).items():
        paths[name] = tuned.paths[own]
        if cast := _cast_interface(tuned.models[own], original.models[name].graph):
            notes.append(f"The tuned model has other types at {quoted(cast)}, so they were cast.")
            paths[name] = Path(tempfile.mkdtemp(dir=work_dir), "cast.onnx")
            ir.save(tuned.models[own], paths[name], external_data="cast.data")
    return paths


def _cast_interface(model: ir.Model, original: ir.Graph) -> list[str]:
    """Give the inputs and outputs the original's types, and return the names of those changed."""
    graph, editor, changed = model.graph, Editor(model), []
    types = {value.name: tensor_type(value) for value in (*original.inputs, *original.outputs)}
    for value in (*graph.outputs, *graph.inputs):
        name, own = name_of(value), tensor_type(value)
        if own is None or (wanted := types.get(name) or own) == own or value.is_initializer():
            continue
        changed.append(name)
        if value.is_graph_input():
            readers = list(value.uses())
            editor.move_before(graph[0], stem=name)
            narrow, value.type = editor.cast(value, own), ir.TensorType(wanted)
            for node, index in readers:
                node.replace_input_with(index, narrow)
        else:
            graph.outputs[graph.outputs.index(value)] = wide = editor.cast(value, wanted)
            editor.rename(value, f"{name}_inner")
            wide.name = name
    return changed
