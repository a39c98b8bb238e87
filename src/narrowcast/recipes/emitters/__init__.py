"""An emitter writes a quantized product in the ONNX ops that a target runs fast."""

from narrowcast.recipes.context import Context
from narrowcast.recipes.emitters.base import Emitter
from narrowcast.recipes.emitters.convolved import Convolved
from narrowcast.recipes.emitters.kernels import Kernels
from narrowcast.recipes.emitters.qdq import Qdq

EMITTERS: dict[str, Emitter] = {"kernels": Kernels(), "qdq": Qdq(), "conv": Convolved()}


def emitter_of(context: Context, named: str | None = None) -> Emitter:
    """Return the target's emitter, unless a recipe names another."""
    return EMITTERS[named or context.target.emitter]
