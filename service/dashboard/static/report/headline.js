// The verdict, and the four figures that a decision rests on.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { bullets, notice, verdictBadge } from "../common/widgets.js";

const UNBOUNDED = "too few samples to bound it";

export function headline(report) {
  return h(
    "section.card.headline",
    { "aria-label": "Verdict" },
    h("p.verdict", verdictBadge(report), " ", report.summary),
    report.verdict && h("dl.figures", speed(report), size(report), loss(report), coverage(report)),
    report.warnings.map((warning) => notice("warning", warning)),
    bullets(report.notes),
  );
}

function figure(name, value, detail) {
  return h("div", h("dt", name), h("dd.value", value), h("dd.muted", detail));
}

function speed(report) {
  const { latency } = report;
  if (latency.speedup == null) {
    return figure("Speed", format.MISSING, format.whyUntimed(report) ?? "not timed");
  }
  const [before, after] = [latency.fp32_ms, latency.tuned_ms].map((ms) => format.milliseconds(ms));
  const unit = report.generation ? "reply" : "batch";
  const [low, high] = [latency.speedup_lower, latency.speedup_upper].map((x) => format.times(x));
  const interval = latency.speedup_lower == null ? "" : ` (${low} to ${high})`;
  const detail = `${before} → ${after} a ${unit}${interval}`;
  return figure("Speed", format.times(latency.speedup), detail);
}

function size({ size }) {
  const change = `${format.bytes(size.fp32_bytes)} → ${format.bytes(size.tuned_bytes)}`;
  return figure("Size", format.percent(size.ratio), change);
}

function loss({ verdict, metrics, nearest_limit }) {
  const result = metrics[nearest_limit];
  if (!result || verdict === "unverified") {
    const why = verdict === "rejected" ? "the model is broken" : "not measured on real data";
    return figure("Loss", format.MISSING, why);
  }
  const bound = result.is_bounded ? `at most ${format.number(result.loss_upper, 2)}` : UNBOUNDED;
  const detail = `${bound}, tolerance ${format.number(result.tolerance)}`;
  return figure(`Loss in ${result.name}`, format.number(result.loss, 2), detail);
}

function coverage({ coverage, ops, plan, checked_sha256 }) {
  if (checked_sha256) return null;
  const lowered = `${format.count(Object.keys(plan.recipes).length)} of ${format.plural(ops.length, "op")}`;
  return figure("Low-precision arithmetic", format.percent(coverage), `${lowered} lowered`);
}
