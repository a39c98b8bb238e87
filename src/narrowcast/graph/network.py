"""Hold the normalised model, or set of models, that a job works on."""

import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from narrowcast.graph.normalise import normalise, settle, share_names
from narrowcast.graph.types import infer_types
from narrowcast.graph.walk import all_values, name_of, opset_of
from narrowcast.graph.weights import WeightFile, are_many, mapped_sizes

logger = logging.getLogger("narrowcast")
Models = Mapping[str, ir.Model]
"""The keys are the models' file names. Most jobs have only one model."""


class Network:
    """Candidates are edited copies of `models`, which no longer change once the search begins."""

    def __init__(self, models: Models, folder: Path, *, overridden: Collection[str] = ()) -> None:
        """Normalise `models` in place, and keep their weights in `folder`."""
        self.weights = WeightFile(folder, borrows=are_many(sum(mapped_sizes(models.values()))))
        self.models = dict(models)
        typed = [v for model in self.models.values() for v in all_values(model) if v.type]
        typed = [value for value in typed if not value.is_initializer()]
        for model in self.models.values():
            normalise(model, self.weights, overridden=overridden)
        self.original_names = share_names(self.models) if len(self.models) > 1 else {}
        self._annotated = frozenset(map(name_of, typed))
        self._raised: dict[tuple[str, int], ir.Model | None] = {}

    def nodes(self) -> Iterator[tuple[str, ir.Node]]:
        """Yield each node with its member's name, in graph order and including subgraphs."""
        for member, model in self.models.items():
            for node in model.graph.all_nodes():
                yield member, node

    def original_name(self, named: ir.Node | ir.Value) -> str:
        return self.original_names.get(name_of(named), name_of(named))

    def drop_inferred(self, model: ir.Model) -> None:
        """Keep only the types and shapes that the user's file had. The runtime infers the rest."""
        for value in all_values(model):
            is_edge = value.is_graph_input() or value.is_graph_output()
            if not is_edge and value.name not in self._annotated:
                value.type = value.shape = value.doc_string = None

    def at_opset(self, member: str, opset: int) -> ir.Model | None:
        """Return the member at `opset` or later, or None if ONNX cannot convert it."""
        model = self.models[member]
        if opset <= opset_of(model):
            return model
        if (member, opset) not in self._raised:
            self._raised[member, opset] = self._raise(model, opset)
        return self._raised[member, opset]

    def _raise(self, model: ir.Model, opset: int) -> ir.Model | None:
        try:
            proto = onnx.version_converter.convert_version(ir.to_proto(model), opset)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            logger.info("the model cannot be raised to opset %d: %s", opset, error)
            return None
        raised = model.clone()
        raised.graph = ir.from_proto(proto).graph
        raised.graph.metadata_props.update(model.graph.metadata_props)
        raised.ir_version = max(model.ir_version, ir_version_for(opset))
        for name, value in raised.graph.initializers.items():
            if name in model.graph.initializers:
                value.const_value = model.graph.initializers[name].const_value
        # The converter runs shape inference, which would narrow the declared dynamic axes.
        edges = [[*each.graph.inputs, *each.graph.outputs] for each in (raised, model)]
        for new, old in zip(*edges, strict=True):
            new.type, new.shape = old.type, old.shape
        settle(raised, self.weights)
        infer_types(raised)
        return raised


def ir_version_for(opset: int) -> int:
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], True)
