"""Describe how a model that generates text writes, before and after tuning."""

from itertools import islice

from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.report import GeneratedText, Generation, TokenSpeed
from narrowcast.search.evaluator import Timing
from narrowcast.workloads.generative import Generative

_TEXTS = 3


def describe_generation(
    harness: Harness, original: ModelFiles, tuned: Runner, timing: Timing | None
) -> Generation | None:
    workload, split = harness.workload, harness.split
    if not isinstance(workload, Generative):
        return None
    context, new_tokens = workload.reply
    fp32, texts = harness.reference(original), []
    held_out = [sample for subset in split.subsets for sample in subset.held_out]
    for batch in islice(split.batches(held_out, 1), _TEXTS):
        (prompt, before), (_, after) = (workload.example(batch, r.run_graph) for r in (fp32, tuned))
        prompt = prompt or split.dataset.name(batch.samples[0])
        texts.append(GeneratedText(prompt=prompt, fp32=before, tuned=after))
    fp32_speed, tuned_speed = [
        TokenSpeed(first_token_ms=sum(first), tokens_per_second=1000 * new_tokens / steps)
        for *first, steps in (timing.phases_ms if timing else ())
    ] or (None, None)
    return Generation(
        context=context, new_tokens=new_tokens, fp32=fp32_speed, tuned=tuned_speed, texts=texts
    )
