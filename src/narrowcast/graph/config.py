"""Read what a model folder's configs say about how the model is run."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from narrowcast.errors import ModelError
from narrowcast.files.sniff import read_head
from narrowcast.graph.signature import ModelConfig
from narrowcast.graph.vocabulary import Vocabulary
from narrowcast.spec.faults import describe_faults
from narrowcast.spec.preprocessing import class_names, processor_settings

CONFIG, GENAI_CONFIG = "config.json", "genai_config.json"
GENERATION, PREPROCESSOR = "generation_config.json", "preprocessor_config.json"
TOKENIZER, PROCESSOR, MODULES = "tokenizer.json", "processor_config.json", "modules.json"
PREPARING = TOKENIZER, PREPROCESSOR, PROCESSOR
"""These files say how raw data becomes a model's inputs."""
_POSITIONS = ("max_target_positions", "max_position_embeddings", "n_positions", "context_length")
Content = TypeVar("Content")


def read_config(companions: Mapping[str, Path]) -> ModelConfig:
    model, genai, generation, processor, preprocessor = (
        read_object(companions[name], name) if name in companions else {}
        for name in (CONFIG, GENAI_CONFIG, GENERATION, PROCESSOR, PREPROCESSOR)
    )
    modules = _read(companions[MODULES], MODULES, list) if MODULES in companions else []
    settings, tokenizer = processor_settings(processor, preprocessor), {}
    if settings and "model_type" in model:  # it names the processor where the settings do not
        settings = {"model_type": model["model_type"], **settings}
    with suppress(KeyError, ModelError):  # a job that needs it will say what is wrong with it
        tokenizer = read_object(companions[TOKENIZER], TOKENIZER)
    try:
        genai = genai.get("model", {})
        given = (model, genai, genai.get("decoder", {}), generation)
        known = {key: value for each in given for key, value in each.items() if value is not None}
        end = known.get("eos_token_id", [])
        banned = {words[0] for words in known.get("bad_words_ids", ()) if len(words) == 1}
        banned -= {*(end if isinstance(end, list) else [end])}
        has_table = "relative_attention_num_buckets" not in known
        return ModelConfig(
            companions=sorted(companions),
            vocabulary=known.get("vocab_size"),
            positions=next((known[k] for k in _POSITIONS if k in known and has_table), None),
            tokenizer=Vocabulary.of(tokenizer),
            head_size=known.get("head_size") or known.get("head_dim"),
            decoder_prompt=_decoder_prompt(known, model),
            languages=list(known.get("lang_to_id", {}).values()),
            end_tokens=end if isinstance(end, list) else [end],
            suppressed_tokens=[*known.get("suppress_tokens", ()), *banned],
            suppressed_first=known.get("begin_suppress_tokens", []),
            architecture=next(iter(model.get("architectures") or ()), None),
            modules=[(step["type"].rpartition(".")[2], step.get("path", "")) for step in modules],
            is_multi_label=model.get("problem_type") == "multi_label_classification",
            provider=_provider(genai.get("decoder", {})),
            classes=class_names(model),
            preprocessor=settings,
            paths=dict(companions),
        )
    except (ValidationError, AttributeError, LookupError, TypeError, ValueError) as error:
        fault = describe_faults(error) if isinstance(error, ValidationError) else error
        raise ModelError(
            f"the model's configs have a setting that is not valid ({fault}): give the files "
            "that were exported with it"
        ) from None


def read_object(path: Path, name: str) -> dict[str, Any]:
    return _read(path, name, dict)


def _read(path: Path, name: str, kind: type[Content]) -> Content:
    read_head(path, name, ModelError)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        fault = f"is not valid JSON ({error})"
    else:
        if isinstance(content, kind):
            return content
        fault = f"is not a JSON {'object' if kind is dict else 'array'}"
    raise ModelError(f"{name} {fault}: give the file that was exported with the model")


def _decoder_prompt(known: Mapping[str, Any], model: Mapping[str, Any]) -> list[int | None]:
    """Return the tokens that an encoder-decoder's text starts with."""
    if "decoder_start_token_id" not in known:
        return []
    forced = dict(known.get("forced_decoder_ids") or model.get("forced_decoder_ids") or ())
    if "forced_bos_token_id" in known:
        forced[1] = known["forced_bos_token_id"]
    if "lang_to_id" in known and (not forced or known.keys() & {"language", "task"}):
        task = known.get("task_to_id", {})[known.get("task", "transcribe")]
        forced = {1: _language_token(known), 2: task}  # Whisper's
    prompt = [known["decoder_start_token_id"], *(forced[place] for place in sorted(forced))]
    plain = known.get("no_timestamps_token_id")
    return prompt if plain is None or plain in prompt else [*prompt, plain]


def _language_token(known: Mapping[str, Any]) -> int | None:
    """A config gives the language as its token, its code or its English name."""
    if (language := known.get("language")) is None:
        return None
    tokens, code = known["lang_to_id"], language.lower().strip("<|>")
    if f"<|{code}|>" not in tokens:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        code = TO_LANGUAGE_CODE[code]
    return int(tokens[f"<|{code}|>"])


def _provider(decoder: Mapping[str, Any]) -> str | None:
    listed = (decoder.get("session_options") or {}).get("provider_options") or ()
    return next((str(name) for options in listed for name in options), None)
