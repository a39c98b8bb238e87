// The verdict, and the four figures that a decision rests on.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { bullets, notice, outcomeBadges } from "../common/widgets.js";
import { causeOfMiss } from "./causes.js";

const UNBOUNDED = "too few samples to bound it";

export function headline(report) {
  const cause = causeOfMiss(report);
  return h(
    "section.card.headline",
    { "aria-label": "Verdict" },
    h("p.verdict", outcomeBadges(report), report.summary),
    cause && notice("warning", cause),
    report.verdict && h("dl.figures", speed(report), size(report), loss(report), coverage(report)),
    report.verdict && report.requires && requirements(report.requires),
    report.warnings.map((warning) => notice("warning", warning)),
    bullets(report.notes),
  );
}

function requirements(requires) {
  return h("p.requires", h("span.muted", "Requires "), format.needs(requires).join(" · "));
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

function loss({ verdict, metrics, nearest_limit, data_sha256 }) {
  const result = metrics[nearest_limit];
  if (!result || !data_sha256) {
    const why = verdict === "rejected" ? "the model is broken" : "not measured on real data";
    return figure("Loss", format.MISSING, why);
  }
  const bound = result.is_bounded ? `at most ${format.number(result.loss_upper, 2)}` : UNBOUNDED;
  const known = verdict === "unverified" ? "unverified" : bound;
  const detail = `${known}, tolerance ${format.number(result.tolerance)}`;
  const guard = result.is_guard && h("small", `a guard on ${result.output}`);
  return figure(`Loss in ${result.name}`, format.number(result.loss, 2), [detail, guard]);
}

function coverage(report) {
  const { ops, plan, checked_sha256 } = report;
  if (checked_sha256) return null;
  const some = `${format.count(Object.keys(plan.recipes).length)} of ${format.plural(ops.length, "op")}`;
  const share = format.arithmetic(report);
  return share === format.WEIGHTS_ONLY
    ? figure("Low precision", share, `${some} store narrow weights and compute in fp32`)
    : figure("Low-precision arithmetic", share, `${some} lowered`);
}
