"""List each op's choices, under the user's rules and those that the model's structure needs."""

from collections.abc import Sequence

from narrowcast.measure.latency import LatencyTable
from narrowcast.measure.placement import KernelCheck
from narrowcast.measure.scoring import Scorer
from narrowcast.measure.shapes import Trace
from narrowcast.pipeline.exact_lengths import guard_lengths
from narrowcast.pipeline.exact_state import guard_state
from narrowcast.pipeline.prepare import Prepared
from narrowcast.recipes.context import Context
from narrowcast.search.options import OpChoices, check_pins, list_choices


def list_guarded_choices(
    prepared: Prepared,
    context: Context,
    traces: Sequence[Trace],
    latencies: LatencyTable,
    scorer: Scorer,
) -> tuple[list[OpChoices], list[str]]:
    """Return the choices, and warnings about the rules."""
    harness, spec = prepared.harness, prepared.provenance.spec
    unmeasured = harness.workload.unmeasured(harness.split)
    rules, on_state = guard_state(unmeasured, context.network, prepared.rules)
    rules, on_lengths = guard_lengths([text for _, text in scorer.fp32], context.network, rules)
    why_no_kernel = KernelCheck(harness, context, traces).why_missing
    ops = list_choices(context, spec, rules, latencies.runs, why_no_kernel)
    return ops, [*on_state, *on_lengths, *check_pins(ops, context)]
