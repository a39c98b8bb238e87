"""Load a checkpoint with Transformers' own classes, from safetensors alone."""

from pathlib import Path
from typing import Any

import torch
import transformers

from narrowcast.errors import ModelError
from narrowcast.errors.wording import quoted
from narrowcast.export.pages import keep_unmapped
from narrowcast.graph import weights
from narrowcast.graph.config import CONFIG, read_config, read_object
from narrowcast.graph.stored_tensors import stored_values

OWN_FILES = {"local_files_only": True, "trust_remote_code": False}
_TIMM_RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2], 64),
    "resnet34": ("basic", [3, 4, 6, 3], 64),
    "resnet50": ("bottleneck", [3, 4, 6, 3], 256),
    "resnet101": ("bottleneck", [3, 4, 23, 3], 256),
}
"""Each has this kind of block, these depths, and this width in its first stage."""


def load_model(folder: Path) -> Any:
    kind, options = _model_class(folder), dict[str, Any]()
    config = kind.config_class.from_pretrained(folder, local_files_only=True)
    if not transformers.utils.is_timm_available():
        options = _without_timm(config)
    model, found = kind.from_pretrained(
        folder,
        config=config,
        dtype=_dtype_to_load(folder),
        attn_implementation="eager",  # a config may name a kernel to be fetched instead
        use_safetensors=True,
        output_loading_info=True,
        **OWN_FILES,
        **options,
    )
    missing = {name for name in found["missing_keys"] if not name.startswith("pooler.")}
    if missing:
        raise ModelError(
            f"the checkpoint lacks weights of {kind.__name__} ({quoted(sorted(missing))}), which "
            "would be random: save the trained model whole"
        )
    if found["missing_keys"] or _is_for_sentences(folder):
        model.pooler = None
    return _computing_in_fp32(model).eval()


def load_tokenizer(folder: Path) -> Any:
    if not read_config(_files(folder)).has_tokenizer:
        return None
    return transformers.AutoTokenizer.from_pretrained(folder, **OWN_FILES)


def _dtype_to_load(folder: Path) -> Any:
    """A large checkpoint in 16 bits is mapped as it is stored, since a wider copy may not fit."""
    values = stored_values(folder.rglob("*.safetensors"))
    floats = [name for name in values if "F" in name]
    is_large = weights.are_many(values.total())
    narrow = {"BF16": torch.bfloat16, "F16": torch.float16}
    return narrow.get(floats[0], torch.float32) if is_large and len(floats) == 1 else torch.float32


class _Widen(torch.nn.Module):  # type: ignore[misc]
    def forward(self, weight: Any) -> Any:
        return weight.float()


def _computing_in_fp32(model: Any) -> Any:
    """Widen each large weight for as long as it is used, and all others for good."""
    if model.dtype == torch.float32:
        return model
    stored = []
    for module in list(model.modules()):
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in own:
            if tensor.dtype not in (torch.bfloat16, torch.float16):
                continue
            if tensor.numel() < weights.MAPPED_VALUES:
                tensor.data = tensor.data.float()
            else:
                stored.append(tensor.data)
                torch.nn.utils.parametrize.register_parametrization(
                    module, name, _Widen(), unsafe=True
                )
    keep_unmapped(stored)
    # Models make masks and cast inputs by this property, which would name the stored type.
    transformers.PreTrainedModel.dtype = torch.float32
    return model


def _files(folder: Path) -> dict[str, Path]:
    return {file.name: file for file in folder.iterdir()}


def _is_for_sentences(folder: Path) -> bool:
    return read_config(_files(folder)).is_pooled


def _model_class(folder: Path) -> Any:
    config = read_object(folder / CONFIG, CONFIG)
    name, family = read_config(_files(folder)).architecture, config["model_type"]
    kind = getattr(transformers, name, None) if name else None
    is_known = family in transformers.CONFIG_MAPPING and (kind is not None or name is None)
    if not is_known and config.get("auto_map"):
        raise ModelError(
            f'"{name or family}" is defined by the repository\'s own code, which is never run: if '
            "you trust that code, export the model to ONNX yourself"
        )
    if family not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f'Transformers {transformers.__version__} has no model of the type "{family}": upgrade '
            "it, or export the model to ONNX yourself"
        )
    config_class = transformers.CONFIG_MAPPING[family]
    if name is None or (_is_for_sentences(folder) and not name.endswith("EncoderModel")):
        return transformers.MODEL_MAPPING[config_class]
    if kind is None and name.endswith("WithLMHeadModel") and config.get("is_encoder_decoder"):
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[config_class]  # a former name
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ModelError(
            f'{CONFIG} names the class "{name}", which is not one of Transformers\', and a '
            "model's own code is never run: export the model to ONNX yourself"
        )
    return kind


def _without_timm(config: Any) -> dict[str, Any]:
    """Give a DETR the same ResNet from Transformers, since timm would bring all of torchvision."""
    backbone = getattr(config, "backbone_config", None)
    if getattr(backbone, "model_type", None) != "timm_backbone":
        return {}
    assert backbone is not None
    if backbone.backbone not in _TIMM_RESNETS or backbone.output_stride not in (None, 32):
        raise ModelError(f'the backbone "{backbone.backbone}" needs timm: run `pip install timm`')
    block, depths, width = _TIMM_RESNETS[backbone.backbone]
    config.backbone_config = transformers.ResNetConfig(
        layer_type=block,
        depths=depths,
        hidden_sizes=[width * 2**stage for stage in range(4)],
        out_indices=list(backbone.out_indices),
    )
    return {"key_mapping": _resnet_names()}


def _resnet_names() -> dict[str, str]:
    """Map the names of timm's weights to those of Transformers' ResNet."""
    names = {}
    for timm, own, place in (("conv", "convolution", 0), ("bn", "normalization", 1)):
        names[rf"\.model\.{timm}1\."] = f".model.embedder.embedder.{own}."
        for stage in range(4):
            theirs, ours = rf"\.layer{stage + 1}\.(\d+)\.", rf".encoder.stages.{stage}.layers.\1."
            names[rf"{theirs}downsample\.{place}\."] = f"{ours}shortcut.{own}."
            names |= {rf"{theirs}{timm}{n + 1}\.": f"{ours}layer.{n}.{own}." for n in range(3)}
    return names
