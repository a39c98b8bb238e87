"""Store weights in few bits with a scale per block, and multiply without expanding them to fp32.

The kernel takes 4 or 8 bits. Other widths are packed in the file, and run as 8. For a
runtime without the kernel, tables and packed weights are decoded by standard ops.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import inputs_of, name_of
from narrowcast.graph.weights import Array
from narrowcast.recipes import packing, smoothing
from narrowcast.recipes.base import NEEDS_CALIBRATION, Encoding, Form, Offer, Recipe
from narrowcast.recipes.context import Context, Tensors
from narrowcast.recipes.emitters import emitter_of
from narrowcast.recipes.emitters.base import BlockWeight
from narrowcast.recipes.half import as_half, from_half
from narrowcast.recipes.half_safety import range_fault
from narrowcast.recipes.maths.activations import output_error, row_noise
from narrowcast.recipes.maths.inputs import InputStats
from narrowcast.recipes.maths.rounding import Grid, expected_error
from narrowcast.recipes.ops import FLOAT, Op, Product, Weight
from narrowcast.recipes.products import corrected_bias, finish_product
from narrowcast.recipes.tables import table_error, table_of
from narrowcast.recipes.vocabulary import frequent_count, frequent_tokens, is_vocabulary

_HALF = ir.DataType.FLOAT16
_REPAIRS = ("smooth", "fp16", "frequent")


class Blocks(Recipe):
    uses_inputs = True
    computes_low = False

    def __init__(self, bits: str, block: str, *repairs: str) -> None:
        """With `fp16`, the activations are half, as a GPU wants them. With `frequent`, a
        vocabulary's most probable tokens keep 8 bits."""
        self.name = "+".join([f"int{bits}-blocks{block}", *repairs])
        self._bits, self._block, self._grid = int(bits), int(block), Grid.of(int(bits), int(block))
        self._smooth, self._half, self._frequent = (r in repairs for r in _REPAIRS)
        self._is_packed = self._frequent or self._bits not in (4, 8)
        self._kernel_bits = 8 if self._is_packed else self._bits
        self.precision = "int4" if self._kernel_bits == 4 else "int8"
        self.activations, self.computes_low = "fp16" if self._half else None, self._half
        self._smooths_as = self
        if self._is_packed:
            self._smooths_as = Blocks("4", block, *["smooth"] * self._smooth)
            self.stored_as, self.serves = "int4", frozenset({"size"})
            self.runs_as = f"packed {self._smooths_as.name}"
        elif self._bits == 4:
            self.refines = "int4-blocks128" + "+fp16" * self._half

    def ranged(self, op: Op, context: Context) -> list[str]:
        return [op.linear.source, name_of(op.result)] if self._half and op.linear else []

    def offer(self, op: Op, context: Context) -> Offer | str | None:
        if (weight := self._weight(op, context)) is None:
            return None
        _, inputs, outputs = weight.shape
        size = self._grid.blocks(inputs) * (self._block * self._bits // 8 + 2) * outputs
        size += 4 * inputs * self._smooth + packing.graph_bytes(self._bits) * self._is_packed
        if self._frequent:
            if not (tied := _product(op, weight, context)) or not is_vocabulary(tied, context):
                return None
            size += frequent_count(tied) * (self._grid.blocks(inputs) * self._block + 8)
        weights = {weight.name: Encoding(self._key(op, weight, context), size)}
        if self._smooth and context.stats(_product(op, weight, context)) is None:
            return NEEDS_CALIBRATION
        opset = max(packing.OPSET * self._is_packed, emitter_of(context).block_opset)
        if not context.reaches(op, opset):
            return f"the model cannot be raised to opset {opset}"
        if op.linear is None:
            return Offer(weights, opset=opset)
        if (missing := self._lacks_kernel(context)) and not self._is_packed:
            return missing  # widened, these would be no smaller than int8-weights
        if self._half:
            fault = range_fault(self.ranged(op, context), [], _HALF, context)
            reads: dict[str, Form] = {op.linear.source: "fp16"}
            return fault or Offer(weights, reads, {name_of(op.result): "fp16"})
        role = f"{smoothing.ROLE} {self._smooths_as.name}"
        prepares = {role: not smoothing.is_free(op, context)} if self._smooth else {}
        return Offer(weights, prepares=prepares, opset=opset, widens=bool(missing))

    def local_error(self, op: Op, context: Context) -> float | None:
        weight = self._weight(op, context)
        assert weight is not None
        factor, share = self._factor(op, weight, context), 1.0
        if self._frequent and (tied := _product(op, weight, context)) is not None:
            missed = frequent_tokens(tied, context).missed
            share = missed + (1 - missed) / 4 ** (8 - self._bits)
        if (product := op.linear) is None:
            error = table_error(op, weight, self._grid, factor if self._smooth else None, context)
            return None if error is None else share * error
        if (stats := context.stats(product)) is None:
            return None
        return self._error(context, stats, context.columns(weight), factor, share) * product.gain**2

    def prepare(self, op: Op, context: Context) -> None:
        weight = self._weight(op, context)
        assert weight is not None
        self._encode(op, weight, context)

    def lower(self, op: Op, editor: Editor, context: Context) -> None:
        weight = self._weight(op, context)
        assert weight is not None
        shift, *stored = self._encode(op, weight, context)
        editor.move_before(editor.nodes[op.name])
        key = self._key(op, weight, context)
        steps, *planes = editor.shared_constants(key, stored)
        data, shape = planes[0], (*stored[0].shape.numpy(), self._block)
        if self._is_packed:
            count = self._bits.bit_count()
            data = packing.unpack(editor, context, planes[:count], self._bits, shape, signed=False)
        if self._frequent:
            data = editor.derive(
                data, "whole", partial(editor.add, "ScatterND", data, *planes[-2:])
            )
        if not self._half:
            steps = editor.derive(steps, "widened", partial(editor.cast, steps, FLOAT))
        blocks = BlockWeight(weight, key, data, steps, self._kernel_bits, self._block)
        if op.linear is None:
            self._lower_table(op, editor, context, blocks)
        else:
            self._lower_product(op, editor, context, blocks, shift)

    def _lower_product(
        self,
        op: Op,
        editor: Editor,
        context: Context,
        blocks: BlockWeight,
        shift: ir.TensorProtocol,
    ) -> None:
        product = op.linear
        assert product is not None
        source, dtype = editor.values[product.source], _HALF if self._half else FLOAT
        if self._smooth:
            factor = self._factor(op, product.weight, context)
            source = smoothing.smooth(editor, source, factor, self._smooths_as.name)
        if self._half:
            source = as_half(editor, source, _HALF)
        result = core = emitter_of(context).multiply_blocks(editor, context, source, blocks)
        result.type = ir.TensorType(dtype)
        if product.gain != 1:
            gain = editor.constant(np.array(product.gain, dtype.numpy()))
            result = editor.add("Mul", result, gain, dtype=dtype)
        if (bias := corrected_bias(product, shift)) is not None:  # CUDA has no fused form
            addend = editor.constant(bias.astype(dtype.numpy()), "bias")
            result = editor.add("Add", result, addend, dtype=dtype)
        finish_product(op, editor, result, core)
        if self._half:
            from_half(editor, result, _HALF)

    def _lower_table(self, op: Op, editor: Editor, context: Context, table: BlockWeight) -> None:
        _, indexes = inputs_of(editor.nodes[op.name])
        result = core = emitter_of(context).look_up(editor, context, table, indexes)
        if self._smooth:
            inverse = editor.constant(1 / self._factor(op, table.weight, context))
            result = editor.add("Mul", result, inverse)
        finish_product(op, editor, result, core)

    def _lacks_kernel(self, context: Context) -> str | None:
        return emitter_of(context).lacks_blocks(self._kernel_bits, context)

    def _weight(self, op: Op, context: Context) -> Weight | None:
        if op.linear is not None:
            inputs = op.linear.weight.shape[1]
            fits = (
                inputs >= self._block
                if emitter_of(context).pads_blocks
                else not inputs % self._block
            )
            return op.linear.weight if fits else None
        is_needless = self._bits == 8 and context.target.quantizers.gathers
        table = None if self._half or is_needless else table_of(op)
        if table is None or table.shape[1] % self._block:
            return None
        # A table is smoothed only to share its bytes with the output layer that it is tied to.
        return table if not self._smooth or context.users(table) else None

    def _key(self, op: Op, weight: Weight, context: Context) -> str:
        product = _product(op, weight, context) if self._smooth else None
        source = "" if product is None else product.rows_key
        return f"{weight.key}|int{self._bits}-blocks{self._block}|{self._frequent}|{source}"

    def _error(
        self, context: Context, stats: InputStats, matrix: Array, factor: Array, share: float = 1
    ) -> float:
        error = share * expected_error(matrix, self._grid, stats.innovation, factor)
        if context.target.quantizers.quantizes_block_inputs and not self._lacks_kernel(context):
            error += output_error(row_noise(stats, factor, self._block), matrix)
        return error

    def _factor(self, op: Op, weight: Weight, context: Context) -> Array:
        if not self._smooth or (product := _product(op, weight, context)) is None:
            return np.ones(weight.shape[1], np.float32)
        lead = self._smooths_as
        return smoothing.factor_for(product, context, lead.name, partial(lead._error, context))

    def _encode(self, op: Op, weight: Weight, context: Context) -> Tensors:
        def make() -> list[Array]:
            calibrator = (
                _product(op, weight, context) if self._smooth else context.calibrator(weight)
            )
            factor = self._factor(op, weight, context)
            rounded = context.round(weight, self._grid, calibrator, factor=factor)
            stored = self._pack(rounded.integers[0])
            if self._frequent and calibrator is not None:
                tokens, fine = (
                    frequent_tokens(calibrator, context).tokens,
                    Blocks("8", str(self._block)),
                )
                own = context.round(weight, fine._grid, calibrator, tokens, factor=factor)
                rounded.scales[..., tokens], rounded.shift[:, tokens] = own.scales, own.shift
                stored += [tokens[:, None], *fine._pack(own.integers[0])]
            return [
                rounded.shift[0],
                np.ascontiguousarray(rounded.scales[0].T, np.float16),
                *stored,
            ]

        return context.store(self._key(op, weight, context), make)

    def _pack(self, integers: Array) -> list[Array]:
        """Pack integers as unsigned [outputs, blocks, bytes], with the low nibble first."""
        inputs, outputs = integers.shape
        padded = np.pad(integers, ((0, -inputs % self._block), (0, 0)))
        if self._is_packed:
            return packing.pack(np.ascontiguousarray(padded.T), self._bits)
        unsigned: Array = padded.view(np.uint8)
        unsigned += np.uint8(-self._grid.low)
        if self._bits == 4:
            unsigned = unsigned[0::2] | unsigned[1::2] << 4
        return [np.ascontiguousarray(unsigned.T).reshape(outputs, self._grid.blocks(inputs), -1)]


def _product(op: Op, weight: Weight, context: Context) -> Product | None:
    """Return the op's own product, or for a table the one that it is tied to."""
    return op.linear or context.calibrator(weight)
