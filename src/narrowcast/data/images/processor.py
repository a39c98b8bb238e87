"""Prepares an image with the Transformers processor that a model's settings describe."""

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.library import transformers_at_work
from narrowcast.data.settings import PREPROCESSOR
from narrowcast.data.tables.numbers import parse_number
from narrowcast.errors import DataError
from narrowcast.spec.preprocessing import Preprocessing

_RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
_FAILURE = f"the processor of {PREPROCESSOR} fails"
AS_SIZED = {"do_resize": False, "do_center_crop": False, "do_pad": False}
UNSCALED = {"do_rescale": False, "do_normalize": False}


class ImageProcessor:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        settings = _with_plain_numbers(dict(settings))
        for name in ("image_mean", "image_std"):
            # One value serves all channels.
            if isinstance(settings.get(name), list | tuple) and len(settings[name]) == 1:
                (settings[name],) = settings[name]
        self.name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
        stem = re.sub("(ImageProcessor|FeatureExtractor).*", "", str(self.name))
        with transformers_at_work(DataError, _FAILURE) as transformers:
            usual = import_module("transformers.models.auto.image_processing_auto")
            of_model = usual.IMAGE_PROCESSOR_MAPPING_NAMES.get(settings.get("model_type"), {})
            name = f"{stem}ImageProcessorPil" if self.name else of_model.get("pil", "")
            kind = getattr(transformers, name, None) if name else None
            lacks_mean = settings.get("do_normalize") and "image_mean" not in settings
            self.is_known = kind is not None or not (self.name or lacks_mean)
            if kind is None:
                kind = getattr(transformers, f"{_nearest_kind(settings)}ImageProcessorPil")
                settings = _only_what_is_said(settings)
            self._inner = kind.from_dict(dict(settings))

    def most_pixels(self, height: int, width: int) -> float:
        """Bound the pixels that an image gets, before any memory is spent on them."""
        sizes = (getattr(self._inner, name, None) for name in ("size", "crop_size", "pad_size"))
        sides = {(n, k): v for n, own in enumerate(sizes) for k, v in dict(own or {}).items() if v}
        is_open = (0, "shortest_edge") in sides and (0, "longest_edge") not in sides
        ratio = max(height / width, width / height) if is_open and self._inner.do_resize else 1
        return float(max((n for n in sides.values() if isinstance(n, int)), default=0) ** 2 * ratio)

    def __call__(self, pixels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return [channels, height, width], and where that is not padding."""
        with transformers_at_work(DataError, _FAILURE):
            made = self._inner(pixels, input_data_format="channels_last", return_tensors="np")
            (values,) = made["pixel_values"]
        return values, made.get("pixel_mask", np.ones((1, *values.shape[-2:])))[0] != 0


def as_settings(given: Preprocessing, own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that the options stand for. `own` are those that they will override."""
    settings: dict[str, Any] = {}
    if given.interpolation is not None:
        settings["resample"] = _RESAMPLING[given.interpolation]
    if given.scale is not None:
        settings |= {"do_rescale": True, "rescale_factor": given.scale}
    if given.mean or given.std:
        kept = own if own.get("do_normalize", True) else {}
        for name, values, neutral in (("image_mean", given.mean, 0), ("image_std", given.std, 1)):
            settings |= {"do_normalize": True, name: values or kept.get(name, neutral)}
    if given.bgr is not None:
        settings["do_flip_channel_order"] = False
    if given.crop is not None:
        height, width = (given.crop,) * 2 if isinstance(given.crop, int) else given.crop
        settings |= {"do_center_crop": True, "crop_size": {"height": height, "width": width}}
    if given.max_side is not None and (side := shorter_side(own)):
        settings["size"] = {"shortest_edge": side, "longest_edge": given.max_side}
    return settings


def shorter_side(settings: Mapping[str, Any]) -> int | None:
    size = settings.get("size")
    side = size.get("shortest_edge") if isinstance(size, dict) else size
    return side if isinstance(side, int) else None


def _with_plain_numbers(value: Any) -> Any:
    """224.0 and "224" are 224."""
    if isinstance(value, dict):
        return {key: _with_plain_numbers(each) for key, each in value.items()}
    number = parse_number(value, ".") if isinstance(value, str) else value
    if not isinstance(number, float):
        return value
    return int(number) if number.is_integer() else number


def _nearest_kind(settings: Mapping[str, Any]) -> str:
    return "ConvNext" if "crop_pct" in settings else "Detr" if "max_size" in settings else "CLIP"


def _only_what_is_said(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without a known processor there are no defaults, so a step that is not named is not taken."""
    keeps_ratio = settings.keys() & {"crop_size", "crop_pct", "max_size"}
    return {
        "do_resize": "size" in settings,
        "do_center_crop": "crop_size" in settings,
        "do_normalize": bool(settings.keys() & {"image_mean", "image_std"}),
        "image_mean": 0,
        "image_std": 1,
        "resample": _RESAMPLING["bilinear"],
        "default_to_square": not keeps_ratio,
        **settings,
    }
