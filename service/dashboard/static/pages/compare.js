// Two finished jobs side by side: results, options, frontiers and ops.

import * as api from "../app/api.js";
import { jobTitle } from "../app/labels.js";
import { link, shortId, showError } from "../app/parts.js";
import { fill, h } from "../common/dom.js";
import * as format from "../common/format.js";
import { PagedTable, table } from "../common/table.js";
import { card, heading, notice, outcomeBadges, select } from "../common/widgets.js";
import { inFormWords, labelOf } from "../form/words.js";
import { requirementName } from "../report/accuracy.js";
import { causeOfMiss } from "../report/causes.js";
import { frontierPlot } from "../report/frontier.js";
import { gainsOf, mainRequirement } from "../report/frontier_plot.js";
import { recipe } from "../report/ops.js";
import { optionText } from "../report/run.js";

const SIDES = [
  { key: "a", label: "A", colour: "accent" },
  { key: "b", label: "B", colour: "second" },
];

export async function comparePage({ query, signal, show }) {
  const jobs = await api.recent("jobs", signal, { status: "succeeded" });
  const ids = { a: query.get("a"), b: query.get("b") };
  for (const id of Object.values(ids)) {
    if (id && !jobs.some((job) => job.id === id))
      jobs.push(await api.get(api.path("jobs", id), signal));
  }
  const jobOf = (id) => jobs.find((job) => job.id === id);
  const earlier = ids.b && !ids.a && (await predecessor(jobOf(ids.b), signal));
  if (earlier && !jobOf(earlier.id)) jobs.push(earlier);
  if (earlier) ids.a = earlier.id;

  const result = h("div.stack");
  let requests = 0;
  async function compare() {
    const request = ++requests;
    if (!ids.a || !ids.b) return fill(result, h("p.card.empty", "Choose two finished jobs."));
    const load = async (side) => {
      const job = jobOf(ids[side.key]);
      return { ...side, job, report: await api.get(api.path("jobs", job.id, "report"), signal) };
    };
    const sides = await Promise.all(SIDES.map(load));
    if (request === requests) fill(result, comparison(sides));
  }

  const choices = [["", "Choose a job"], ...jobs.map((job) => [job.id, jobTitle(job)])];
  const picker = ({ key, label, colour }) =>
    h(
      "div.side",
      h("strong", { style: { color: `var(--${colour})` } }, label),
      select(`Job ${label}`, choices, ids[key] ?? "", (id) => {
        ids[key] = id;
        history.replaceState(null, "", link("compare", ids));
        compare().catch((error) => showError(result, error));
      }),
    );
  await compare();
  show("Compare", heading("Compare two jobs"), h("div.columns", SIDES.map(picker)), result);
}

/** A job's parent or, if that has no result, the job of its model that came before it. */
async function predecessor({ id, parent_id, model_name }, signal) {
  const first = async (filters) =>
    (await api.recent("jobs", signal, { status: "succeeded", limit: 1, ...filters }))[0];
  return (parent_id && (await first({ id: parent_id }))) || first({ name: model_name, cursor: id });
}

function comparison(sides) {
  const [a, b] = sides.map((side) => side.report);
  const differs = (read) => JSON.stringify(read(a)) !== JSON.stringify(read(b));
  // A job that found no gain has no results, and so may not say which metric it chose.
  const metrics = [a, b].map((report) => mainRequirement(report).name).filter(Boolean);
  const unlike = [
    differs((report) => report.model_sha256) && "models",
    differs((report) => report.data_sha256) && "data",
    differs(({ environment }) => [environment.cpu, environment.gpu]) && "hardware",
    differs(({ spec }) => spec.target) && "target",
    differs(({ spec }) => spec.batch_size ?? 1) && "batch size",
    differs(({ spec, environment }) => spec.threads ?? environment.cores) && "threads",
    differs(({ spec }) => [spec.context, spec.new_tokens]) && "token counts",
    new Set(metrics).size > 1 && "metrics",
  ].filter(Boolean);
  const listed = new Intl.ListFormat("en-GB").format(unlike);
  return [
    unlike.length > 0 &&
      notice("warning", `These jobs differ in their ${listed}, so compare with care.`),
    h(
      "div.columns",
      card({ title: "Results" }, pairsTable("Results", sides, results(sides))),
      !unlike.includes("metrics") && frontiersCard(sides),
    ),
    optionsCard(sides),
    opsCard(a, b),
  ];
}

/** Each of `rows` is a name, and a function from a side to its value. */
function pairsTable(label, sides, rows) {
  const columns = [
    { title: "", kind: "muted", cell: ([name]) => name },
    ...sides.map((side) => ({ title: side.label, kind: "half", cell: ([, read]) => read(side) })),
  ];
  return table(label, columns, rows, { stacked: false });
}

function results(sides) {
  const metricKey = ({ name, output }) => JSON.stringify([name, output]);
  const metrics = new Map(
    sides.flatMap(({ report }) => report.metrics.map((m) => [metricKey(m), m])),
  );
  const loss =
    (key) =>
    ({ report }) => {
      const found = report.metrics.find((each) => metricKey(each) === key);
      if (!found || !report.data_sha256) return format.MISSING;
      return [
        format.number(found.loss, 2),
        h("small", `tolerance ${format.number(found.tolerance)}`),
      ];
    };
  const speed = ({ report }) => {
    const { latency } = report;
    if (format.whyUntimed(report)) return format.whyUntimed(report);
    const time = latency.tuned_ms != null && h("small", format.milliseconds(latency.tuned_ms));
    return [format.times(latency.speedup), time];
  };
  const tokenSpeed = ({ report }) => report.generation?.tuned;
  const tokenRows = [
    ["Time to first token", (side) => format.milliseconds(tokenSpeed(side)?.first_token_ms)],
    ["Tokens a second", (side) => format.number(tokenSpeed(side)?.tokens_per_second)],
  ];
  return [
    ["Job", ({ job }) => h("a", { href: link("jobs", job.id) }, shortId(job.id))],
    ["Verdict", outcome],
    ["Speed", speed],
    ...(sides.some(tokenSpeed) ? tokenRows : []),
    [
      "Size",
      ({ report: { size } }) => [
        format.percent(size.ratio),
        h("small", format.bytes(size.tuned_bytes)),
      ],
    ],
    ...[...metrics].map(([key, result]) => [["Loss in ", requirementName(result)], loss(key)]),
    ["Low-precision arithmetic", ({ report }) => format.arithmetic(report)],
    ["Requires", ({ report }) => report.requires && format.needs(report.requires).join(", ")],
    ["Search time", ({ report }) => format.duration(report.seconds)],
  ];
}

function outcome({ report }) {
  const missed = report.limits.filter((limit) => !limit.met).map((limit) => limit.message);
  const reasons = [...missed.map(inFormWords), causeOfMiss(report)].filter(Boolean);
  return [outcomeBadges(report), reasons.map((reason) => h("small", reason))];
}

function frontiersCard(sides) {
  const series = sides.filter(({ report }) => report.frontier.length > 0);
  if (series.length === 0) return null;
  const { plot, switcher } = frontierPlot(series, gainsOf(...series.map(({ report }) => report)));
  return card({ title: "Frontiers", tools: switcher }, plot);
}

function optionsCard(sides) {
  const rows = [...new Set(sides.flatMap(({ report }) => Object.keys(report.spec)))]
    .map((name) => [labelOf(name), ({ report }) => optionText(report.spec[name])])
    .filter(([, text]) => text(sides[0]) !== text(sides[1]));
  const title = "Options that differ";
  return card({ title }, rows.length > 0 ? pairsTable(title, sides, rows) : h("p.muted", "None."));
}

function opsCard(a, b) {
  const inB = new Map(b.ops.map((op) => [op.name, op]));
  const shared = a.ops.filter((op) => inB.has(op.name)).map((op) => [op, inB.get(op.name)]);
  const changed = shared.filter(([before, after]) => before.recipe !== after.recipe);
  const title = "Ops that differ";
  const grid = new PagedTable(title, [
    { title: "Op", kind: "name op", sort: ([op]) => op.name, cell: ([op]) => op.name },
    { title: "Type", sort: ([op]) => op.op_type, cell: ([op]) => op.op_type },
    ...SIDES.map(({ label }, index) => ({
      title: label,
      sort: (pair) => pair[index].recipe,
      cell: (pair) => recipe(pair[index]),
    })),
  ]);
  grid.show(changed);
  const about = `${format.count(changed.length)} of the ${format.plural(shared.length, "op")} that both have.`;
  return card({ title, about }, changed.length > 0 && grid.element);
}
