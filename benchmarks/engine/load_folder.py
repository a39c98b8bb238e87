"""Runs a tuned folder in the library that its original was made for, and prints the text.

    python benchmarks/engine/load_folder.py FOLDER [CLIP]

A folder of GenAI's builder needs onnxruntime-genai. Others need optimum-onnx and soundfile.
"""

import sys
from pathlib import Path

PROMPT = "The capital of France is"


def in_genai(folder: str) -> str:
    import onnxruntime_genai as genai

    model = genai.Model(folder)
    tokenizer, parameters = genai.Tokenizer(model), genai.GeneratorParams(model)
    parameters.set_search_options(max_length=32, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(tokenizer.encode(PROMPT))
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0))


def in_optimum(folder: str, clip: str | None = None) -> str:
    import soundfile
    from optimum import onnxruntime as optimum
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    if clip is not None:
        wave, rate = soundfile.read(clip)
        inputs = processor(wave, sampling_rate=rate, return_tensors="pt")
        kind = optimum.ORTModelForSpeechSeq2Seq
    elif Path(folder, "encoder_model.onnx").exists():
        inputs = processor(f"translate English to German: {PROMPT} Paris.", return_tensors="pt")
        kind = optimum.ORTModelForSeq2SeqLM
    else:
        inputs, kind = processor(PROMPT, return_tensors="pt"), optimum.ORTModelForCausalLM
    tokens = kind.from_pretrained(folder).generate(**inputs, max_new_tokens=24, do_sample=False)
    return processor.batch_decode(tokens, skip_special_tokens=True)[0]


if __name__ == "__main__":
    is_genai = Path(sys.argv[1], "genai_config.json").exists()
    print(" ".join((in_genai if is_genai else in_optimum)(*sys.argv[1:]).split()))
