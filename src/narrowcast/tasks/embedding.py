"""Embedding a text as one vector, by the steps that sentence-transformers' `modules.json` lists."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from narrowcast.errors import ModelError
from narrowcast.graph.config import MODULES, read_object
from narrowcast.graph.signature import MemberInfo, ModelConfig, ModelInfo, ValueInfo
from narrowcast.tasks.base import Array, Task

EMBEDDING = "sentence_embedding"
_TOKEN_VECTORS = ("token_embeddings", "last_hidden_state")
_WEIGHTS, _SETTINGS = "model.safetensors", "config.json"
_NEEDS = {
    **dict.fromkeys(["Transformer", "Normalize", "Dropout"], ()),
    "Pooling": (_SETTINGS,),
    "Dense": (_SETTINGS, _WEIGHTS),
    "LayerNorm": (_WEIGHTS,),
}
"""Each kind of step that can be followed reads these files of its folder."""
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda mask: np.arange(mask.shape[1]) == mask.argmax(1)[:, None],
    "max": lambda mask: mask,
    "mean": lambda mask: mask / mask.sum(1, keepdims=True),
    "mean_sqrt_len_tokens": lambda mask: mask / np.sqrt(mask.sum(1, keepdims=True)),
    "weightedmean": lambda mask: _POOLINGS["mean"](mask * np.arange(1, mask.shape[1] + 1)),
    "lasttoken": lambda mask: _POOLINGS["cls"](mask[:, ::-1])[:, ::-1],
}
"""Each gives the tokens' weights. Several are joined in this order."""
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * _ACTIVATIONS["Sigmoid"](x),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}
Step = Callable[[Array, Array], Array]
"""A step takes the vectors so far, and the mask of the tokens."""


class Embedding(Task):
    title = "embedding"

    def __init__(self, model: ModelInfo) -> None:
        super().__init__(model)
        is_computed = any(v.name == EMBEDDING for each in model.members for v in each.outputs)
        self._obstacle = None if is_computed else _first_obstacle(model.config)
        self.output = None if self._obstacle else EMBEDDING

    @staticmethod
    def accepts(model: ModelInfo) -> bool:
        names = {value.name for member in model.members for value in member.outputs}
        has_tokens = model.is_checkpoint or not names.isdisjoint(_TOKEN_VECTORS)
        is_pooled = EMBEDDING in names or (model.config.is_pooled and has_tokens)
        return is_pooled and len(model.members) <= 1

    @property
    def caveats(self) -> Sequence[str]:
        return [f"The tokens' vectors are judged, since {self._obstacle}."] * bool(self._obstacle)

    def interface(self, member: MemberInfo) -> MemberInfo:
        if self._obstacle or any(value.name == EMBEDDING for value in member.outputs):
            return member
        pooled = ValueInfo(name=EMBEDDING, dtype="float32", shape=["batch", None])
        return member.model_copy(update={"outputs": [pooled, *member.outputs]})

    def answer(self, outputs: Mapping[str, Any], mask: Array | None) -> Mapping[str, Any]:
        if self._obstacle or EMBEDDING in outputs:
            return outputs
        vectors = next(outputs[name] for name in _TOKEN_VECTORS if name in outputs)
        mask = np.ones(vectors.shape[:2], bool) if mask is None else mask != 0
        for step in self._steps:
            vectors = step(vectors, mask).astype(np.float32)
        return {EMBEDDING: vectors, **outputs}

    def metric(self, *, has_labels: bool) -> str:
        return "cosine"

    def guards(self, tolerance: float) -> Mapping[str, float]:
        """Close neighbours swap in proportion to the noise, and the cosine falls by its square."""
        return {} if self._obstacle else {"neighbours": float(f"{math.sqrt(tolerance):.2g}")}

    @cached_property
    def _steps(self) -> Sequence[Step]:
        steps = []
        for kind, folder in self.config.modules:
            try:
                if kind in _BUILDERS:
                    steps.append(_BUILDERS[kind](*self._read(folder)))
            except (KeyError, TypeError, AttributeError, SafetensorError) as error:
                raise ModelError(
                    f'the step "{folder}" of {MODULES} is damaged or has an unknown setting '
                    f"({error}): download or save the model again"
                ) from None
        return steps

    def _read(self, folder: str) -> tuple[dict[str, Any], dict[str, Array]]:
        import ml_dtypes  # noqa: F401  # gives NumPy its bfloat16

        config, weights = (f"{folder}/{name}" for name in (_SETTINGS, _WEIGHTS))
        paths = self.config.paths
        stored = load_file(paths[weights]) if weights in paths else {}
        settings = read_object(paths[config], config) if config in paths else {}
        return settings, {name: each.astype(np.float32) for name, each in stored.items()}


def _first_obstacle(config: ModelConfig) -> str | None:
    """Neither a model's own code nor a pickle is ever loaded."""
    for kind, folder in config.modules:
        if kind not in _NEEDS:
            return f'the step "{kind}" of {MODULES} is not known'
        for name in (f"{folder}/{each}" for each in _NEEDS[kind]):
            if name not in config.companions:
                return f"{name} is missing"
    return None


def _pooling(settings: Mapping[str, Any], weights: Mapping[str, Array]) -> Step:
    flags = {key.removeprefix("pooling_mode_") for key, is_on in settings.items() if is_on is True}
    flagged = [mode for mode in _POOLINGS if flags & {mode, f"{mode}_token", f"{mode}_tokens"}]
    named = settings.get("pooling_mode") or flagged
    modes = {mode: _POOLINGS[mode] for mode in ([named] if isinstance(named, str) else named)}
    if not modes:
        raise KeyError("pooling_mode")

    def pool(vectors: Array, mask: Array) -> Array:
        parts = [
            np.where(mask[..., None], vectors, -np.inf).max(1)
            if mode == "max"
            else np.einsum("bt,btd->bd", weigh(mask), np.where(mask[..., None], vectors, 0))
            for mode, weigh in modes.items()
        ]
        return np.concatenate(parts, axis=1)

    return pool


def _dense(settings: Mapping[str, Any], weights: Mapping[str, Array]) -> Step:
    activation = _ACTIVATIONS[settings["activation_function"].rpartition(".")[2]]
    weight, bias = weights["linear.weight"], weights.get("linear.bias", 0)

    def project(vectors: Array, mask: Array) -> Array:
        projected = activation(vectors @ weight.T + bias)
        if not settings.get("use_residual"):
            return projected
        shortcut = weights.get("residual.weight")
        return np.asarray(projected + (vectors if shortcut is None else vectors @ shortcut.T))

    return project


def _layer_norm(settings: Mapping[str, Any], weights: Mapping[str, Array]) -> Step:
    scale, shift = weights["norm.weight"], weights["norm.bias"]

    def normalise(vectors: Array, mask: Array) -> Array:
        spread = np.sqrt(vectors.var(-1, keepdims=True) + 1e-5)
        return np.asarray((vectors - vectors.mean(-1, keepdims=True)) / spread * scale + shift)

    return normalise


def _unit_length(settings: Mapping[str, Any], weights: Mapping[str, Array]) -> Step:
    return lambda vectors, mask: vectors / np.linalg.norm(vectors, axis=-1)[..., None].clip(1e-12)


_BUILDERS = {
    "Pooling": _pooling,
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _unit_length,
}
