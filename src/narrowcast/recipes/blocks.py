"""Store weights in few bits with a scale per block, and multiply without expanding them to fp32.

The kernel takes 4 or 8 bits. Other widths are packed in the file, and run as 8. For a
runtime without the kernel, tables and packed weights are decoded by standard ops.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from narrowcast.graph.contrib import CONTRIB
from narrowcast.graph.editor import Editor
from narrowcast.graph.walk import inputs_of, name_of
from narrowcast.graph.weights import Array
from narrowcast.recipes import packing, plain_blocks, smoothing
from narrowcast.recipes.base import NEEDS_CALIBRATION, Encoding, Form, Offer, Recipe
from narrowcast.recipes.context import Context, Tensors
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
_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy_level
_TABLE_KERNEL = "GatherBlockQuantized with bits"


class Blocks(Recipe):
    uses_inputs = True
    computes_low = False

    def __init__(
        self,
        bits: int,
        block: int,
        *,
        smooth: bool = False,
        half: bool = False,
        frequent: bool = False,
        refines: Recipe | None = None,
    ) -> None:
        """With `half`, the activations are fp16, as a GPU wants them. With `frequent`, a
        vocabulary's most probable tokens keep 8 bits."""
        self._bits, self._block, self._smooth, self._half = bits, block, smooth, half
        self._grid = Grid.of(bits, block)
        self.precision = "int4" if bits == 4 and not frequent else "int8"
        self.name = f"int{bits}-blocks{block}" + "+smooth" * smooth + "+fp16" * half
        self.name, self._frequent = self.name + "+frequent" * frequent, frequent
        self.family = "blocks" + "+fp16" * half
        self.activations, self.computes_low = "fp16" if half else None, half
        self.refines, self._is_packed = refines, frequent or bits not in (4, 8)
        self._smooths_as = Blocks(4, block, smooth=smooth) if self._is_packed else self
        if self._is_packed:
            self.family, self.stored_as, self.serves = "packed blocks", "int4", frozenset({"size"})
            self.runs_as = f"packed {self._smooths_as.name}"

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
        if not context.reaches(op, opset := packing.OPSET * self._is_packed):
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
        steps, *planes = editor.shared_constants(self._key(op, weight, context), stored)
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
        if op.linear is None:
            self._lower_table(op, weight, editor, context, data, steps)
        else:
            bias = corrected_bias(op.linear, shift)
            self._lower_product(op, op.linear, editor, context, [data, steps], bias)

    def _lower_product(
        self,
        op: Op,
        product: Product,
        editor: Editor,
        context: Context,
        weights: list[ir.Value],
        bias: Array | None,
    ) -> None:
        source, dtype = editor.values[product.source], _HALF if self._half else FLOAT
        if self._smooth:
            factor = self._factor(op, product.weight, context)
            source = smoothing.smooth(editor, source, factor, self._smooths_as.name)
        if self._half:
            source = as_half(editor, source, _HALF)
        _, inputs, outputs = product.weight.shape
        sizes = {"K": inputs, "N": outputs, **self._layout}
        level = {"accuracy_level": _INT8_ARITHMETIC * context.target.int8.quantizes_block_inputs}
        if self._lacks_kernel(context):
            matrix = plain_blocks.widen(editor, product.weight, self._block, *weights)
            node = editor.add_node("MatMul", [source, matrix], {})
        else:
            node = editor.add_node("MatMulNBits", [source, *weights], sizes | level, domain=CONTRIB)
        result = node.outputs[0]
        result.type, made = ir.TensorType(dtype), [node]
        if product.gain != 1:
            gain = editor.constant(np.array(product.gain, dtype.numpy()))
            result = editor.add("Mul", result, gain, dtype=dtype)
            made.append(editor.nodes[name_of(result.producer())])
        if bias is not None:  # the CPU provider fuses this, and CUDA has no fused form
            addend = editor.constant(bias.astype(dtype.numpy()), "bias")
            result = editor.add("Add", result, addend, dtype=dtype)
            made.append(editor.nodes[name_of(result.producer())])
        finish_product(op, editor, result, node.outputs[0])
        if self._half:
            editor.halved += made
            from_half(editor, result, _HALF)

    def _lower_table(
        self,
        op: Op,
        weight: Weight,
        editor: Editor,
        context: Context,
        data: ir.Value,
        steps: ir.Value,
    ) -> None:
        (_, indexes), bits = inputs_of(editor.nodes[op.name]), self._layout["bits"]
        if context.lacks(_TABLE_KERNEL):
            result = core = plain_blocks.look_up(editor, weight, data, steps, bits, indexes)
        else:
            result = core = self._look_up(editor, weight, data, steps, indexes)
        if self._smooth:
            inverse = editor.constant(1 / self._factor(op, weight, context))
            result = editor.add("Mul", result, inverse)
        finish_product(op, editor, result, core)

    def _look_up(
        self, editor: Editor, table: Weight, data: ir.Value, steps: ir.Value, indexes: ir.Value
    ) -> ir.Value:
        (_, width, count), bits = table.shape, self._layout["bits"]
        # WebGPU refuses zero points that end in half a byte, so each block then counts as two.
        block = self._block // 2 if width // self._block * bits % 8 else self._block

        def halve_blocks() -> ir.Value:
            twice = editor.constant(np.arange(width // block) // 2)
            return editor.add("Gather", steps, twice, axis=1)

        def operands() -> list[ir.Value]:
            # Older CUDA kernels take a missing zero point for 0 (onnxruntime#31692).
            middle = editor.scalar(0x88 if bits == 4 else 0x80, np.uint8)
            zeros = editor.add("Expand", middle, editor.ints(count, width // block * bits // 8))
            return [editor.add("Reshape", data, editor.ints(count, -1)), zeros]

        rows, zeros = editor.derive(data, "rows", operands)
        scales = steps if block == self._block else editor.derive(steps, "halved", halve_blocks)
        layout = {"bits": bits, "block_size": block, "quantize_axis": 1}
        inputs = [rows, indexes, scales, zeros]
        return editor.add_node("GatherBlockQuantized", inputs, layout, domain=CONTRIB).outputs[0]

    def _lacks_kernel(self, context: Context) -> str | None:
        return context.lacks(f"MatMulNBits with bits={self._layout['bits']}")

    @property
    def _layout(self) -> dict[str, int]:
        return {"bits": 8 if self._is_packed else self._bits, "block_size": self._block}

    def _weight(self, op: Op, context: Context) -> Weight | None:
        if op.linear is not None:
            return op.linear.weight if op.linear.weight.shape[1] >= self._block else None
        is_needless = self._bits == 8 and context.target.int8.gathers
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
        if context.target.int8.quantizes_block_inputs and not self._lacks_kernel(context):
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
                tokens, fine = frequent_tokens(calibrator, context).tokens, Blocks(8, self._block)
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
