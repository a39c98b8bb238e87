"""Read what a model folder's configs say about how the model is run."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from narrowcast.errors import ModelError
from narrowcast.files.sniff import read_head
from narrowcast.graph.signature import ModelConfig
from narrowcast.graph.vocabulary import Vocabulary
from narrowcast.spec import describe_faults
from narrowcast.spec.preprocessing import class_names, short_settings

CONFIG, GENAI_CONFIG = "config.json", "genai_config.json"
GENERATION, PREPROCESSOR = "generation_config.json", "preprocessor_config.json"
TOKENIZER = "tokenizer.json"
_POSITIONS = ("max_target_positions", "max_position_embeddings", "n_positions", "context_length")


def read_config(companions: Mapping[str, Path]) -> ModelConfig:
    model, genai, generation, preprocessor = (
        read_object(companions[name], name) if name in companions else {}
        for name in (CONFIG, GENAI_CONFIG, GENERATION, PREPROCESSOR)
    )
    tokenizer = {}
    with suppress(KeyError, ModelError):  # a job that needs it will say what is wrong with it
        tokenizer = read_object(companions[TOKENIZER], TOKENIZER)
    try:
        genai = genai.get("model", {})
        given = (model, genai, genai.get("decoder", {}), generation)
        known = {key: value for each in given for key, value in each.items() if value is not None}
        end = known.get("eos_token_id", [])
        has_table = "relative_attention_num_buckets" not in known
        return ModelConfig(
            companions=sorted(companions),
            vocabulary=known.get("vocab_size"),
            positions=next((known[k] for k in _POSITIONS if k in known and has_table), None),
            tokenizer=Vocabulary.of(tokenizer),
            head_size=known.get("head_size") or known.get("head_dim"),
            decoder_prompt=_decoder_prompt(known, model),
            end_tokens=end if isinstance(end, list) else [end],
            classes=class_names(model),
            preprocessor=short_settings(preprocessor),
            paths=dict(companions),
        )
    except (ValidationError, AttributeError, TypeError, ValueError) as error:
        fault = describe_faults(error) if isinstance(error, ValidationError) else error
        raise ModelError(
            f"the model's configs have a setting that is not valid ({fault}): give the files "
            "that were exported with it"
        ) from None


def read_object(path: Path, name: str) -> dict[str, Any]:
    read_head(path, name, ModelError)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        fault = f"is not valid JSON ({error})"
    else:
        if isinstance(content, dict):
            return content
        fault = "is not a JSON object"
    raise ModelError(f"{name} {fault}: give the file that was exported with the model")


def _decoder_prompt(known: Mapping[str, Any], model: Mapping[str, Any]) -> list[int | None]:
    """Return the tokens that an encoder-decoder's text starts with."""
    if "decoder_start_token_id" not in known:
        return []
    forced = dict(known.get("forced_decoder_ids") or model.get("forced_decoder_ids") or ())
    if "forced_bos_token_id" in known:
        forced[1] = known["forced_bos_token_id"]
    if not forced and "lang_to_id" in known:  # Whisper names the language, and then the task
        forced = {1: None, 2: known.get("task_to_id", {}).get("transcribe")}
    prompt = [known["decoder_start_token_id"], *(forced[place] for place in sorted(forced))]
    plain = known.get("no_timestamps_token_id")
    return prompt if plain is None or plain in prompt else [*prompt, plain]
