"""A whole number format: each weight is a sign and a power of two, in one byte."""

import numpy as np

from narrowcast.recipes.base import Encoding, Offer, Recipe
from narrowcast.recipes.ops import FLOAT
from narrowcast.recipes.products import swap_weight


class PowersOfTwo(Recipe):
    name, precision = "pow2-weights", "int8"
    computes_low, only_stores = False, True

    def offer(self, op, context):
        weight = op.linear and op.linear.weight
        return weight and Offer({weight.name: Encoding(f"{weight.key}|pow2", weight.tensor.size)})

    def lower(self, op, editor, context):
        values = op.linear.weight.tensor.numpy()
        codes = np.sign(values) * np.rint(-np.log2(np.abs(values))).clip(1, 127)

        def decode():
            wide = editor.cast(editor.constant(codes.astype(np.int8)), FLOAT)
            sizes = editor.add("Pow", editor.scalar(0.5), editor.add("Abs", wide))
            return editor.add("Mul", sizes, editor.add("Sign", wide), dtype=FLOAT)

        swap_weight(editor, editor.nodes[op.name], 1, self.name, decode)
