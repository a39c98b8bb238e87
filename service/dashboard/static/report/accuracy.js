// What the held-out samples showed: by metric, by bucket and by sample.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { table } from "../common/table.js";
import { badge, card, withBar } from "../common/widgets.js";

const TOLERANCE_AT = 0.75;
const LONGEST_SHORT_NAME = 24;
const GUARDS = "Narrowcast added the guards, for what the job's own metrics cannot see.";
/** A requirement that holds is not green on a job that did not pass. */
const TONES_SHORT_OF_A_PASS = { confirmed: "neutral", rejected: "bad" };

export function accuracyCard(report) {
  const { metrics, buckets, holdout, confidence, checked_sha256, passed } = report;
  const rows = metrics.flatMap((result, index) => [
    result,
    ...buckets
      .filter((bucket) => bucket.metrics[index])
      .map((bucket) => ({ ...bucket.metrics[index], bucket })),
  ]);
  const figure = (title, cell) => ({ title, kind: "figure", cell });
  const columns = [
    { title: buckets.length ? "Metric and bucket" : "Metric", kind: "name", cell: subject },
    figure("Samples", (row) => format.count(row.samples)),
    figure("fp32", (row) => format.number(row.fp32, 5)),
    figure("Tuned", (row) => format.number(row.tuned, 5)),
    figure("Loss", (row) => format.number(row.loss, 2)),
    figure("At most", (row) => (row.is_bounded ? format.number(row.loss_upper, 2) : "no bound")),
    figure("Tolerance", (row) => [
      format.number(row.tolerance),
      !row.absolute && h("small", "relative"),
    ]),
    { title: "Of the tolerance", cell: interval },
    { title: "Verdict", cell: (row) => verdict(row, passed) },
  ];
  const samples = format.plural(
    holdout.held_out_samples,
    checked_sha256 ? "sample" : "held-out sample",
  );
  const plans = checked_sha256 ? "" : `${format.plural(holdout.candidates, "plan")} of this job, `;
  const about =
    `On ${samples}, with one-sided bounds at ${format.number(confidence * 100)}%. ` +
    `Tested on them so far: ${plans}${format.plural(holdout.jobs, "job")} in all.`;
  const guards = metrics.some((result) => result.is_guard) && ` ${GUARDS}`;
  return card({ title: "Accuracy", about: [about, guards] }, table("Accuracy", columns, rows));
}

export function changedSamplesCard({ changed_samples: samples }) {
  const largest = Math.max(...samples.map((sample) => sample.change)) || 1;
  const columns = [
    { title: "Sample", kind: "name", cell: (sample) => sample.name },
    {
      title: "Change",
      kind: "figure",
      cell: ({ change }) => withBar(format.number(change, 3), change / largest),
    },
  ];
  const title = "Samples that changed most";
  const about = "Relative L2 distance from fp32's output.";
  const element = card({ title, about }, table(title, columns, samples, { stacked: false }));
  element.classList.toggle(
    "wordy",
    samples.some(({ name }) => name.length > LONGEST_SHORT_NAME),
  );
  return element;
}

/** A requirement's name, with the output that it reads. */
export function requirementName({ name, output, is_guard }) {
  return [h("strong", name), is_guard && [" ", badge("guard")], h("small", `of ${output}`)];
}

function subject({ bucket, ...result }) {
  if (!bucket) return requirementName(result);
  const pooled = bucket.pooled.length > 0 && `, pooled with ${bucket.pooled.join(", ")}`;
  const share = `${format.percent(bucket.share)} of the samples`;
  return h("div.bucket", bucket.name, h("small", share, pooled));
}

function verdict(row, passed) {
  const needed = row.samples_to_confirm;
  return [
    badge(row.verdict, passed ? "good" : (TONES_SHORT_OF_A_PASS[row.verdict] ?? "warning")),
    needed && h("small", `${format.count(needed)} held-out samples would settle it`),
  ];
}

/** The loss and its bounds on a track, with a tick at the tolerance. */
function interval({ loss, loss_lower, loss_upper, tolerance }) {
  if (loss == null || tolerance <= 0) return null;
  const at = (value) => Math.max(0, Math.min((TOLERANCE_AT * value) / tolerance, 1)) * 100;
  const [from, to] = [at(loss_lower ?? loss), at(loss_upper ?? loss)];
  return h(
    "span.interval",
    { role: "img", "aria-label": `${format.percent(loss / tolerance)} of the tolerance` },
    h("i.bounds", { style: { left: `${from}%`, width: `${to - from}%` } }),
    h("i.limit", { style: { left: `${at(tolerance)}%` } }),
    h("i.estimate", { style: { left: `${at(loss)}%` } }),
  );
}
