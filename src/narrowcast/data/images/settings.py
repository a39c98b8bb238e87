"""Translates Hugging Face's `preprocessor_config.json`, and names what it cannot follow.

A setting means what the file's kind of processor makes of it in Transformers.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from narrowcast.data.images.sizing import Sizing
from narrowcast.data.settings import PREPROCESSOR, as_defaults
from narrowcast.data.tables.numbers import parse_number
from narrowcast.errors import DataError
from narrowcast.spec.preprocessing import Preprocessing

_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CONVNEXT_STRETCHES_FROM = 384
_LONGEST_SIDE = 16384
_SQUARE_BEFORE_CROP = ("Beit", "DeiT", "Flava")
"""For these processors a single size means both sides; for the others that crop, the shorter."""
_DETECTORS = ("Detr", "ConditionalDetr", "DeformableDetr", "GroundingDino", "RTDetr", "Yolos")
_PADS_AFTER = ("", *_DETECTORS, "MaskFormer", "Mask2Former", "Sam")
"""These pad to `pad_size`, or else to the largest of a batch, which an image alone already is."""
_DIVIDES_BY_RESIZING: dict[str, Any] = {
    "GLPN": "down",
    **dict.fromkeys(("MaskFormer", "Mask2Former", "TextNet"), "up"),
}
_KNOWN_KINDS = {
    *(*_PADS_AFTER, *_DIVIDES_BY_RESIZING, *_SQUARE_BEFORE_CROP, "DPT", "Swin2SR", "EfficientNet"),
    *("Bit", "Blip", "CLIP", "ChineseCLIP", "ConvNext", "MobileNetV1", "MobileNetV2", "MobileViT"),
    *("OwlViT", "PoolFormer", "Pvt", "Segformer", "Siglip", "ViT"),
}
"""These processors take no step that their settings do not show."""
_PLAIN = re.compile(
    r"size|max_size|crop_(size|pct)|default_to_square|rescale_(factor|offset)|include_top"
    r"|image_(mean|std)|do_(resize|center_crop|rescale|normalize|convert_rgb|flip_channel(s|_order))"
    # The rest do not touch the pixels.
    r"|_.*|.*_(type|class|version)|auto_map|format|data_format|device|disable_grouping"
    r"|return_tensors|.*labels|.*annotations|ignore_index|mask_(pad_)?size"
)


@dataclass(frozen=True)
class ImageSettings:
    options: Preprocessing
    sizing: Sizing = field(default_factory=Sizing)
    unfollowed: tuple[str, ...] = ()
    """These settings, or this kind of processor, may change the pixels in other ways."""


def read_image_settings(content: dict[str, Any]) -> ImageSettings:
    try:
        config = _with_plain_numbers(content)
        name = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
        kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", name)
        options = as_defaults(_geometry(config, kind) | _colours(config, kind), PREPROCESSOR)
        sizing, followed = Sizing(), set[str]()
        with suppress(TypeError, ValueError, KeyError):  # ZoeDepth has had a multiple of 1/32
            sizing, followed = _sizing(config, kind)
        if config.get("resample", 2) in _INTERPOLATIONS:
            followed.add("resample")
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
    others = [key for key in config if config[key] and not _PLAIN.fullmatch(key)]
    unfollowed = [key for key in others if key not in followed]
    return ImageSettings(options, sizing, (*unfollowed, *([] if kind in _KNOWN_KINDS else [name])))


def _with_plain_numbers(value: Any) -> Any:
    """224.0 and "224" are 224."""
    if isinstance(value, dict):
        return {key: _with_plain_numbers(each) for key, each in value.items()}
    number = parse_number(value, ".") if isinstance(value, str) else value
    if not isinstance(number, float):
        return value
    return int(number) if number.is_integer() else number


def _geometry(config: dict[str, Any], kind: str) -> dict[str, Any]:
    size = config.get("size") if config.get("do_resize", True) else None
    crops = config.get("do_center_crop", "crop_size" in config)
    crop = _sides(config.get("crop_size")) if crops else None
    max_side = config.get("max_size")
    is_square = kind in _SQUARE_BEFORE_CROP or not (crops or max_side or config.get("crop_pct"))
    if isinstance(size, dict) and "height" not in size and "max_height" not in size:
        max_side = size.get("longest_edge")
        size = size.get("shortest_edge") or size["longest_edge"]
    elif not isinstance(size, int):
        size = _sides(size)
    elif config.get("default_to_square", is_square and kind != "Yolos"):
        size = size, size
    if isinstance(size, int) and config.get("crop_pct"):
        if size >= _CONVNEXT_STRETCHES_FROM and kind == "ConvNext":
            return {"resize": (size, size)}
        return {"resize": int(size / config["crop_pct"]), "crop": size}
    return {"resize": size, "crop": crop, "max_side": max_side}


def _sizing(config: dict[str, Any], kind: str) -> tuple[Sizing, set[str]]:
    """Return the rules, and all the settings that were considered for them."""
    sizing, resizes = Sizing(), config.get("do_resize", True)
    divisor = config.get("size_divisor") or config.get("size_divisibility")
    followed = {"keep_aspect_ratio", "ensure_multiple_of"}

    def rule(setting: str, **fields: Any) -> Sizing:
        return replace(sizing, settings=(*sizing.settings, setting), **fields)

    if resizes and isinstance(size := config.get("size"), dict) and "max_height" in size:
        sizing = rule("max_height", keeps_ratio="within")
    if resizes and config.get("keep_aspect_ratio"):
        sizing = rule("keep_aspect_ratio", keeps_ratio="nearest")
    if resizes and (multiple := _side(config.get("ensure_multiple_of") or 1)) > 1:
        sizing = rule("ensure_multiple_of", multiple=multiple)
    if resizes and kind == "Yolos" and not isinstance(_geometry(config, kind)["resize"], tuple):
        sizing = rule("size", multiple=16, rounding="down")
    if kind in _DIVIDES_BY_RESIZING:
        followed |= {"size_divisor", "size_divisibility"}
        if resizes and divisor:
            rounding = _DIVIDES_BY_RESIZING[kind]
            sizing = rule("size_divisor", multiple=_side(divisor), rounding=rounding)

    pads, pad_size = config.get("do_pad", kind.startswith("Mask")), config.get("pad_size")
    if not pads or kind in _PADS_AFTER:
        followed |= {"do_pad", "pad_size"}
        if pads and pad_size:
            height, width = map(_side, _sides(pad_size))
            sizing = rule("pad_size", padding="after", pad_size=(height, width))
    if kind in ("DPT", "Swin2SR"):
        followed |= {"do_pad", "pad_size", "size_divisor"}
        if pads and (step := divisor or pad_size):
            padding = "around" if kind == "DPT" else "mirrored"
            sizing = rule("do_pad", padding=padding, pad_size=_side(step))
    return sizing, followed


def _side(number: Any) -> int:
    if not isinstance(number, int) or not 1 <= number <= _LONGEST_SIDE:
        raise ValueError(f"{number!r} is not a whole number from 1 to {_LONGEST_SIDE}")
    return number


def _sides(size: Any) -> Any:
    if not isinstance(size, dict):
        return size
    if "max_height" in size:
        return size["max_height"], size["max_width"]
    return size["height"], size["width"]


def _colours(config: dict[str, Any], kind: str) -> dict[str, Any]:
    normalises = config.get("do_normalize", kind != "MobileViT")
    rescales = config.get("do_rescale", True)
    mean, std = (config.get(key) if normalises else None for key in ("image_mean", "image_std"))
    # EfficientNet may subtract 1 after scaling, and divide by the deviation once more at the end.
    if rescales and config.get("rescale_offset"):
        mean = np.add(mean or 0, 1).tolist()
    if config.get("include_top"):
        std = np.multiply(std or 1, config.get("image_std") or 1).tolist()
    return {
        "interpolation": _INTERPOLATIONS.get(config.get("resample", 2)),
        "scale": config.get("rescale_factor", 1 / 255) if rescales else 1,
        "mean": mean,
        "std": std,
        "bgr": config.get("do_flip_channel_order", config.get("do_flip_channels")),
    }
