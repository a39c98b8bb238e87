"""Apply a recipe per op to a copy of the model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from narrowcast.graph.casts import guard_layer_norms, merge_casts
from narrowcast.graph.editor import Editor
from narrowcast.graph.formulas import restore_formulas
from narrowcast.graph.network import ir_version_for
from narrowcast.graph.requires import follows_dequantize
from narrowcast.graph.walk import input_at, inputs_of, is_op
from narrowcast.recipes.base import Offer, Recipe
from narrowcast.recipes.context import Context
from narrowcast.recipes.ops import Op
from narrowcast.recipes.smoothing import fold_smoothing
from narrowcast.targets.releases import AFTER_DEQUANTIZE


@dataclass(frozen=True, eq=False)
class Choice:
    op: Op
    recipe: Recipe
    offer: Offer


def recipe_names(choices: Sequence[Choice]) -> dict[str, str]:
    """Return a plan as it is stored, which maps each op's name to its recipe's name."""
    return {choice.op.name: choice.recipe.name for choice in choices}


def weight_keys(choices: Iterable[Choice]) -> set[str]:
    return {each.key for choice in choices for each in choice.offer.weights.values()}


def lower_models(choices: Sequence[Choice], context: Context) -> Mapping[str, ir.Model]:
    """Apply the choices to copies of the models."""
    context.lowered.update(weight_keys(choices))
    position = {op: index for index, op in enumerate(context.ops)}
    models = {}
    for member in context.network.models:
        own = sorted((c for c in choices if c.op.member == member), key=lambda c: position[c.op])
        opset = max((choice.offer.opset for choice in own), default=0)
        raised = context.network.at_opset(member, opset)
        assert raised is not None
        editor = Editor(raised.clone())
        if opset:  # the model's own opset may be newer than its declared format
            editor.model.ir_version = max(raised.ir_version, ir_version_for(opset))
        for choice in own:
            choice.recipe.lower(choice.op, editor, context)
        editor.finish()
        fold_smoothing(editor)
        merge_casts(editor)
        if any(choice.offer.is_half for choice in own):
            editor.finish()
            guard_layer_norms(editor)
        editor.finish()
        if context.lacks(AFTER_DEQUANTIZE):
            _shield_float_products(editor)
        if own and context.target.quantizers.separate_bias:
            _separate_biases(editor)
        restore_formulas(editor)
        models[member] = editor.finish()
    context.free_samples()
    return models


def _shield_float_products(editor: Editor) -> None:
    """Hide a DequantizeLinear from the float product that reads it, behind a Sum of one input."""
    for node in list(filter(follows_dequantize, editor.model.graph.all_nodes())):
        editor.move_before(node)
        node.replace_input_with(0, editor.add("Sum", node.inputs[0]))


def _separate_biases(editor: Editor) -> None:
    """Move each convolution's bias into an Add."""

    def add(bias: ir.Value, rank: int, result: ir.Value) -> ir.Value:
        by_channel = editor.add("Reshape", bias, editor.ints(-1, *[1] * (rank - 2)))
        return editor.add("Add", result, by_channel)

    for node in list(editor.model.graph.all_nodes()):
        if is_op(node, "Conv", "ConvTranspose") and (bias := input_at(node, 2)) is not None:
            weight = inputs_of(node)[1]
            while weight.shape is None and (widening := weight.producer()) is not None:
                weight = inputs_of(widening)[0]
            if weight.shape is not None:
                editor.insert_after(node.outputs[0], partial(add, bias, len(weight.shape)))
                node.resize_inputs(2)
