"""Describe how a model that generates text writes, before and after tuning."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
from scipy import special

from narrowcast.data.batch import Batch
from narrowcast.graph.signature import LOGITS, TOKENS
from narrowcast.measure.harness import Harness
from narrowcast.measure.runner import ModelFiles, Runner
from narrowcast.metrics.base import Array
from narrowcast.report import FullContext, GeneratedText, Generation, TokenSpeed, finite
from narrowcast.runtime.threads import parallel_map
from narrowcast.search.evaluator import Timing
from narrowcast.workloads.decoder import Decoder
from narrowcast.workloads.generative import Generative

_TEXTS = 3
_JOINED_TOKENS = 1536
"""Texts of a reply's length are compared until they have about so many tokens."""


def describe_generation(
    harness: Harness, original: ModelFiles, tuned: Runner, timing: Timing | None
) -> Generation | None:
    workload, split = harness.workload, harness.split
    if not isinstance(workload, Generative):
        return None
    context, new_tokens = workload.reply
    fp32 = harness.reference(original).load()
    held_out = [sample for subset in split.subsets for sample in subset.held_out]

    def write(batch: Batch) -> GeneratedText:
        (prompt, before), (_, after) = (workload.example(batch, r.run_graph) for r in (fp32, tuned))
        prompt = prompt or split.dataset.name(batch.samples[0])
        return GeneratedText(prompt=prompt, fp32=before, tuned=after)

    fp32_speed, tuned_speed = [
        TokenSpeed(first_token_ms=sum(first), tokens_per_second=1000 * new_tokens / steps)
        for *first, steps in (timing.phases_ms if timing else ())
    ] or (None, None)
    harness.clock.advance(0.7, "comparing what both models write")
    full_context = None
    if isinstance(workload, Decoder) and not split.dataset.generated:
        count = max(_JOINED_TOKENS // sum(workload.reply), 1)
        joined = islice(workload.long_texts(split.batches(held_out, 1)), count)
        full_context = _compare(joined, fp32, tuned)
    # Each token of a large original takes seconds.
    examples = 1 if workload.is_large else _TEXTS
    return Generation(
        context=context,
        new_tokens=new_tokens,
        fp32=fp32_speed,
        tuned=tuned_speed,
        full_context=full_context,
        texts=list(parallel_map(write, islice(split.batches(held_out, 1), examples))),
    )


def _compare(texts: Iterable[Batch], fp32: Runner, tuned: Runner) -> FullContext | None:
    by_text = []
    for batch in texts:  # one at a time, since a long text's logits are large
        before, after = fp32.lead(batch)[LOGITS][0], tuned.run(batch)[LOGITS][0]
        by_text.append(list(map(_token_terms, before, after, batch.feed[TOKENS][0, 1:])))
    if not by_text:
        return None
    fp32_surprise, tuned_surprise, kl, agreement = np.mean(by_text, axis=(0, 1))
    return FullContext(
        length=len(by_text[0]) + 1,
        texts=len(by_text),
        fp32_perplexity=finite(np.exp(fp32_surprise)),
        tuned_perplexity=finite(np.exp(tuned_surprise)),
        kl=finite(kl),
        top1_agreement=agreement,
    )


def _token_terms(fp32: Array, tuned: Array, following: int) -> tuple[float, ...]:
    before, after = (special.log_softmax(each.astype(float)) for each in (fp32, tuned))
    kl = special.rel_entr(np.exp(before), np.exp(after)).sum()
    return -before[following], -after[following], kl, before.argmax() == after.argmax()
