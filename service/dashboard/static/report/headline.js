// The verdict, and the four figures that a decision rests on.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { bullets, notice, verdictBadge } from "../common/widgets.js";

export function headline(report) {
  return h(
    "section.card.headline",
    { "aria-label": "Verdict" },
    h("p.verdict", verdictBadge(report), " ", report.summary),
    report.accepted && h("dl.figures", speed(report), size(report), loss(report), coverage(report)),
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

function loss({ verdict, metrics: [result] }) {
  if (!result || verdict === "unverified") {
    return figure("Loss", format.MISSING, "not measured on real data");
  }
  const bound = result.loss_upper == null ? "" : `at most ${format.number(result.loss_upper, 2)}, `;
  const detail = `${bound}tolerance ${format.number(result.tolerance)}`;
  return figure(`Loss in ${result.name}`, format.number(result.loss, 2), detail);
}

function coverage({ coverage, ops, plan }) {
  const lowered = `${format.count(Object.keys(plan.recipes).length)} of ${format.plural(ops.length, "op")}`;
  return figure("Low-precision arithmetic", format.percent(coverage), `${lowered} lowered`);
}
