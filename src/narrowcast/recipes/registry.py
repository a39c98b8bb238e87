"""Read a recipe from its name: a scheme, and then its repairs, each after a plus sign."""

import functools
import re
from collections.abc import Callable, Iterator

from narrowcast.recipes.base import Recipe
from narrowcast.recipes.blocks import Blocks
from narrowcast.recipes.half import Half
from narrowcast.recipes.int8_products import Int8Product
from narrowcast.recipes.integer import Integer
from narrowcast.recipes.recurrent import DynamicLstm
from narrowcast.recipes.static import Static
from narrowcast.recipes.storage import HalfStorage, Int8Storage
from narrowcast.targets.base import Target

SCHEMES: dict[str, Callable[..., Recipe]] = {
    r"int8-(fixed|dynamic)": Int8Product,
    r"(int8|fp8)-static": Static,
    r"(int8|int16)-integer": Integer,
    r"int(\d)-blocks(\d+)": Blocks,
    r"(fp16|bf16)": Half,
    r"int8-lstm": DynamicLstm,
    r"int8-weights": Int8Storage,
    r"fp16-weights": HalfStorage,
}
"""Each scheme is given what its pattern captures, and then the names of the repairs."""


@functools.cache
def parse_recipe(name: str) -> Recipe:
    scheme, *repairs = name.split("+")
    ((make, found),) = ((SCHEMES[p], m) for p in SCHEMES if (m := re.fullmatch(p, scheme)))
    return make(*found.groups(), *repairs)


def recipes_for(target: Target) -> list[Recipe]:
    return [parse_recipe(name) for pattern in target.recipes for name in _expand(pattern)]


def _expand(pattern: str) -> Iterator[str]:
    if (found := re.fullmatch(r"(.*)\{(.*?)\}(.*)", pattern)) is None:
        yield pattern
        return
    for choice in found[2].split(","):
        yield from (f"{start}{choice}{found[3]}" for start in _expand(found[1]))
