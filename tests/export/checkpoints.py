"""Tiny checkpoints with random weights, as Transformers saves them."""

import numpy as np
import torch
import transformers
from PIL import Image

from tests.data.helpers import encoded, write
from tests.tasks.folders import TAGS, WORDS, tokenizer_files

SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": len(WORDS), "intermediate_size": 128, "initializer_range": 0.1}
SEQ2SEQ = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2}
SEQ2SEQ |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
SEQ2SEQ |= {f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")}
MARKS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def save(folder, kind, processor=None, **config):
    torch.manual_seed(0)
    kind(kind.config_class(**config)).save_pretrained(folder)
    if processor is not None:
        processor.save_pretrained(folder)
    return write(folder, tokenizer_files() if "vocab_size" in config else {})


def tagger(folder):
    """Like many older ones, it has no tokenizer.json."""
    save(folder, transformers.BertForTokenClassification, id2label=dict(enumerate(TAGS)), **TEXT)
    (folder / "tokenizer.json").unlink()
    return write(folder, {"vocab.txt": "\n".join(WORDS)})


def llama(folder, **sizes):
    config = TEXT | MARKS | sizes
    return save(folder, transformers.LlamaForCausalLM, num_key_value_heads=1, **config)


def whisper(folder):
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    sizes = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 12}
    tokens = {"vocab_size": len(WORDS), "decoder_start_token_id": 2, "begin_suppress_tokens": [3]}
    kind = transformers.WhisperForConditionalGeneration
    return save(folder, kind, extractor, init_std=0.1, **SEQ2SEQ, **sizes, **tokens, **MARKS)


def detector(folder):
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 96})
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], out_indices=[2]
    )
    kind = transformers.DetrForObjectDetection
    return save(folder, kind, processor, backbone_config=backbone, num_queries=5, **SEQ2SEQ)


def clips(folder, count=24):
    waves = np.random.default_rng(0).normal(0, 0.1, (count, 16_000))
    return write(folder, {f"{n}.wav": encoded(w[: 4000 + 400 * n]) for n, w in enumerate(waves)})


def images(folder, count=12):
    rng = np.random.default_rng(0)
    pixels = (rng.integers(256, size=(60, 40 + 5 * n, 3), dtype=np.uint8) for n in range(count))
    return write(folder, {f"{n}.png": Image.fromarray(each) for n, each in enumerate(pixels)})
