"""Find the few tokens of a vocabulary that take most of the probability.

An error in a logit matters in proportion to the token's probability, and by Zipf's law a few
tokens have most of it. The same tokens are the ones that a tied table looks up.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from narrowcast.graph.weights import Array
from narrowcast.recipes.context import Context
from narrowcast.recipes.ops import Product

_FEWEST_TOKENS = 4096
_ONE_IN = 32


class Frequent(NamedTuple):
    tokens: Array
    missed: float
    """The other tokens have this share of the error's effect, on rows that did not choose them."""


def is_vocabulary(product: Product, context: Context) -> bool:
    """Return whether a product gives the model's scores for thousands of classes."""
    scorers = context.memo.get(
        "scorers",
        lambda: {
            op.linear.weight.key for op in context.ops if op.linear and op.result.is_graph_output()
        },
    )
    return product.weight.key in scorers and product.weight.shape[2] >= _FEWEST_TOKENS


def frequent_count(product: Product) -> int:
    return product.weight.shape[2] // _ONE_IN


def frequent_tokens(product: Product, context: Context) -> Frequent:
    def find() -> Frequent:
        stats, count = context.stats(product), frequent_count(product)
        assert stats is not None
        logits = product.gain * (stats.example_rows @ product.weight.matrix()[0])
        chances = special.softmax(logits + (0 if product.bias is None else product.bias), axis=1)
        effects = chances * (1 - chances)
        halves = effects[0::2].sum(0), effects[1::2].sum(0)
        caught = sum(own[np.argsort(-other)[:count]].sum() for own, other in (halves, halves[::-1]))
        tokens = np.sort(np.argsort(-effects.sum(0), kind="stable")[:count])
        return Frequent(tokens, float(1 - caught / max(effects.sum(), 1e-30)))

    return context.memo.get(("frequent", product.weight.key), find)
