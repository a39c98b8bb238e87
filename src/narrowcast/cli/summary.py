"""The short account of a report that commands print."""

from collections import Counter
from collections.abc import Iterator

from narrowcast.cli.tables import print_table, printable
from narrowcast.errors.wording import EMULATED, MOST_LISTED, SOFTWARE, bytes_text
from narrowcast.report import LEAST_COVERAGE, Generation, MetricResult, Report

_UNBOUNDED = "too few samples to bound it"


def print_summary(report: Report) -> None:
    print(printable(report.summary), end="\n\n")
    print_table(["", "fp32", "tuned", ""], _rows(report))
    print()
    for line in [*_texts(report.generation), *_details(report)]:
        print(printable(line))


def _rows(report: Report) -> Iterator[list[str]]:
    several = len(report.metrics) > 1
    for result in report.metrics:
        yield _metric_row(f"{result.name} of {result.output}" if several else result.name, result)
    for bucket in report.buckets:
        for result in bucket.metrics[:1]:
            yield _metric_row(f"  {bucket.name} ({result.samples} held out)", result)
    yield from _context_rows(report.generation)
    latency, size = report.latency, report.size
    if report.emulated or report.environment.software_adapter:
        yield ["latency", "-", "-", EMULATED if report.emulated else SOFTWARE]
    elif latency.speedup is not None:
        times = [f"{_number(ms, 3)} ms" for ms in (latency.fp32_ms, latency.tuned_ms)]
        bounds = latency.speedup_lower, latency.speedup_upper
        interval = "" if None in bounds else " ({:.2f} to {:.2f})".format(*bounds)
        batch_size = report.spec.batch_size or 1
        yield [
            "latency" if report.generation is None else "a reply",
            *times,
            f"{latency.speedup:.2f}× the speed{interval} at batch {batch_size}",
        ]
    yield from _token_rows(report.generation)
    yield [
        "size",
        bytes_text(size.fp32_bytes),
        bytes_text(size.tuned_bytes),
        f"{size.ratio:.2f}× the size",
    ]


def _context_rows(generation: Generation | None) -> Iterator[list[str]]:
    if generation is not None and (own := generation.full_context) is not None:
        yield [
            f"perplexity at {own.length:,} tokens",
            _number(own.fp32_perplexity, 5),
            _number(own.tuned_perplexity, 5),
            f"KL {_number(own.kl, 2)}, the same next token in {own.top1_agreement:.1%}",
        ]


def _token_rows(generation: Generation | None) -> Iterator[list[str]]:
    if generation is None or generation.fp32 is None or generation.tuned is None:
        return
    speeds = generation.fp32, generation.tuned
    waits = [f"{_number(speed.first_token_ms, 3)} ms" for speed in speeds]
    rates = [_number(speed.tokens_per_second, 3) for speed in speeds]
    start = f"a prompt of {generation.context}" if generation.context else "the encoder"
    yield ["  time to first token", *waits, f"after {start}"]
    yield ["  tokens a second", *rates, f"in a reply of {generation.new_tokens}"]


def _texts(generation: Generation | None) -> Iterator[str]:
    for text in () if generation is None else generation.texts:
        yield f"Prompt: {text.prompt}"
        yield f"  fp32:  {text.fp32}"
        yield f"  tuned: {'(the same)' if text.tuned == text.fp32 else text.tuned}"
        yield ""


def _metric_row(title: str, result: MetricResult) -> list[str]:
    bound = f"at most {_number(result.loss_upper, 2)}" if result.is_bounded else _UNBOUNDED
    judged = f"loss {_number(result.loss, 2)} ({bound}), tolerance {result.tolerance:g}"
    return [title, _number(result.fp32, 5), _number(result.tuned, 5), f"{judged}: {result.verdict}"]


def _details(report: Report) -> Iterator[str]:
    counts = Counter(op.precision for op in report.ops).most_common()
    if counts:
        listed = ", ".join(f"{count} {precision}" for precision, count in counts)
        share = f"{report.coverage:.0%} of the arithmetic is in low precision"
        is_stored_only = report.coverage < LEAST_COVERAGE and any(
            op.precision != "fp32" for op in report.ops
        )
        yield f"Ops: {listed}; {'only the weights are narrow' if is_stored_only else share}."
    if (requires := report.requires) is not None and requires.reasons and not requires.runtime:
        yield f"ONNX Runtime {requires.onnxruntime} is needed for {'; '.join(requires.reasons)}."
    if report.environment.gpu is not None:
        yield f"Device: {report.environment.gpu}."
    groups = "".join(f" in {each.groups} groups" for each in report.metrics[:1] if each.groups)
    level = f"with bounds at {report.confidence * 100:g}%"
    samples = f"{report.holdout.held_out_samples}{groups}, {level}"
    if report.checked_sha256 is not None:
        yield f"Samples: {samples}."
    else:
        took = f"{len(report.trials)}, in {report.seconds:.0f} s"
        yield f"Trials: {took}. Held-out samples: {samples}."
    changes = report.from_plan.changes if report.from_plan else []
    for change in changes[:MOST_LISTED]:
        yield f"Changed: {change.op}, from {change.before} to {change.after}."
    if len(changes) > MOST_LISTED:
        yield f"The report lists {len(changes) - MOST_LISTED} more changes."
    yield from (f"Note: {note}" for note in report.notes)
    yield from (f"Warning: {warning}" for warning in report.warnings)


def _number(value: float | None, digits: int) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e9 else f"{value:.{digits}g}"
