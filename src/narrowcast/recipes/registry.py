"""Register every recipe under the name that plans and reports use."""

from typing import get_args

from narrowcast.recipes.base import Recipe
from narrowcast.recipes.blocks import Blocks
from narrowcast.recipes.half import Half
from narrowcast.recipes.int8_products import Int8Product, Ranges
from narrowcast.recipes.recurrent import DynamicLstm
from narrowcast.recipes.static import Static
from narrowcast.recipes.storage import HalfStorage, Int8Storage
from narrowcast.targets.base import Target

_ONE_RANGE: tuple[Ranges, ...] = ("fixed", "batch")
_INT4 = Blocks(4, 128)
_INT4_HALF = Blocks(4, 128, half=True)

RECIPES: dict[str, Recipe] = {
    recipe.name: recipe
    for recipe in (
        Int8Product("row"),  # a plan that names only the precision gets the first that fits
        Int8Product("row", smooth=True),
        Int8Product("row", outliers=True),
        *(Int8Product(ranges) for ranges in _ONE_RANGE),
        *(Int8Product(ranges, smooth=True) for ranges in _ONE_RANGE),
        *(Int8Product(ranges, split=True) for ranges in _ONE_RANGE),
        *(Int8Product(ranges, rotated=True) for ranges in _ONE_RANGE),
        *(Int8Product(ranges, outliers=True) for ranges in _ONE_RANGE),
        DynamicLstm(),
        Static("int8"),
        Static("fp8"),
        Half("fp16"),
        Half("bf16"),
        _INT4,
        *(Blocks(4, block, refines=_INT4) for block in (64, 32)),
        *(Blocks(4, block, smooth=True, refines=_INT4) for block in (128, 64, 32)),
        Blocks(8, 128),
        _INT4_HALF,
        Blocks(4, 32, half=True, refines=_INT4_HALF),
        Blocks(8, 128, half=True),
        Int8Storage(),
        HalfStorage(),
        *(Blocks(bits, 64, smooth=smooth) for bits in (6, 5, 3) for smooth in (False, True)),
        *(Blocks(bits, 64, smooth=True, frequent=True) for bits in (5, 4, 3)),
        *(Int8Product(r, smooth=True, bits=bits) for r in get_args(Ranges) for bits in (6, 5, 4)),
        *(Int8Product(r, outliers=True, bits=bits) for r in _ONE_RANGE for bits in (6, 5, 4)),
    )
}


def recipes_for(target: Target) -> list[Recipe]:
    return [recipe for recipe in RECIPES.values() if recipe.family in target.recipes]
