"""Translates Hugging Face's `preprocessor_config.json` into options."""

from typing import Any

from narrowcast.data.settings import PREPROCESSOR, as_defaults
from narrowcast.data.tables.numbers import parse_number
from narrowcast.errors import DataError
from narrowcast.preprocessing import Preprocessing

_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CONVNEXT_STRETCHES_FROM = 384
_SQUARE_BEFORE_CROP = ("Beit", "DeiT", "Flava")
"""For these processors a single size means both sides; for the others that crop, the shorter."""


def read_image_settings(content: dict[str, Any]) -> Preprocessing:
    try:
        config = _with_plain_numbers(content)
        return as_defaults(_geometry(config) | _colours(config), PREPROCESSOR)
    except (
        TypeError,
        ValueError,
        KeyError,
        ZeroDivisionError,
        OverflowError,
        RecursionError,
    ) as error:
        raise DataError(
            f"{PREPROCESSOR} has a size that is not understood ({error}): leave the file out, "
            "and give --resize, --crop, --mean and --std"
        ) from None


def _with_plain_numbers(value: Any) -> Any:
    """224.0 and "224" are 224."""
    if isinstance(value, dict):
        return {key: _with_plain_numbers(each) for key, each in value.items()}
    number = parse_number(value, ".") if isinstance(value, str) else value
    if not isinstance(number, float):
        return value
    return int(number) if number.is_integer() else number


def _geometry(config: dict[str, Any]) -> dict[str, Any]:
    size = config.get("size") if config.get("do_resize", True) else None
    crops = config.get("do_center_crop", "crop_size" in config)
    crop = _sides(config.get("crop_size")) if crops else None
    max_side = config.get("max_size")
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    if isinstance(size, dict) and "height" not in size and "max_height" not in size:
        max_side = size.get("longest_edge")
        size = size.get("shortest_edge") or size["longest_edge"]
    elif not isinstance(size, int):
        size = _sides(size)
    elif not (crops or max_side or config.get("crop_pct")) or kind.startswith(_SQUARE_BEFORE_CROP):
        size = size, size
    if isinstance(size, int) and config.get("crop_pct"):
        if size >= _CONVNEXT_STRETCHES_FROM and kind.startswith("ConvNext"):
            return {"resize": (size, size)}
        return {"resize": int(size / config["crop_pct"]), "crop": size}
    return {"resize": size, "crop": crop, "max_side": max_side}


def _sides(size: Any) -> Any:
    if not isinstance(size, dict):
        return size
    if "max_height" in size:
        return size["max_height"], size["max_width"]
    return size["height"], size["width"]


def _colours(config: dict[str, Any]) -> dict[str, Any]:
    normalises = config.get("do_normalize", True)
    return {
        "interpolation": _INTERPOLATIONS.get(config.get("resample", 2)),
        "scale": config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1,
        "mean": config.get("image_mean") if normalises else None,
        "std": config.get("image_std") if normalises else None,
        "bgr": config.get("do_flip_channel_order", config.get("do_flip_channels")),
    }
