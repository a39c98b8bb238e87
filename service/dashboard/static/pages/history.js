// The loss, speed and size of a model's jobs over time, across its versions.

import { modelOf } from "../app/labels.js";
import { go, shortId } from "../app/parts.js";
import { chart, plainLabel } from "../common/chart.js";
import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { card, outcomeOf } from "../common/widgets.js";

const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "pentagon"];
const HOUR_MS = 3_600_000;
// Green and amber are for the points, where they say how a job ended.
const COLOURS = ["accent", "muted", "text"];
const OUTCOME_COLOURS = { passed: "good", "weak evidence": "warning", "no gain": "muted" };

const task = ({ spec, tuned_model_name }) => (tuned_model_name ? "check" : spec.objective);

/** A line joins only the jobs whose figures can be compared: those of one `series`. */
const PLOTS = [
  {
    name: "Loss",
    of: (result) => result.loss,
    text: (loss) => format.number(loss, 2),
    limit: (result) => result.tolerance,
    series: (job) => {
      const metric = `${job.result.metric}${job.spec.absolute ? " (absolute)" : ""}`;
      return `${metric}, ${task(job)} on ${job.spec.target}`;
    },
    axis: { title: "Loss", exponentformat: "none" },
  },
  {
    name: "Speed",
    of: (result) => result.speedup,
    text: format.times,
    series: (job) => `${task(job)} on ${format.deployment(job.spec)}`,
    axis: { title: "Speed, against fp32", ticksuffix: "×" },
  },
  {
    name: "Size",
    of: (result) => result.size_ratio,
    text: format.percent,
    series: (job) => `${task(job)} on ${job.spec.target}`,
    axis: { title: "Size, against fp32", tickformat: ".3~%" },
  },
];

/** `page` holds the newest jobs that have succeeded. */
export function historyCard(page) {
  const jobs = page.items.toReversed();
  if (jobs.length === 0) {
    return card({ title: "History" }, h("p.empty", "No job under this name has succeeded yet."));
  }
  const counted = `${page.next_cursor ? "The last " : ""}${format.plural(jobs.length, "job")}`;
  const about = `${counted}, of all versions. A filled green point passed, and an amber one has weak evidence.`;
  return card(
    { title: "History", about },
    h(
      "div.columns",
      PLOTS.map((plot) => plotOf(plot, jobs)),
    ),
  );
}

function plotOf(plot, jobs) {
  const measured = jobs.filter((job) => plot.of(job.result) != null);
  if (measured.length === 0) return h("p.empty", `${plot.name} was not measured.`);
  const series = [...new Set(measured.map(plot.series))];
  // Around a lone point, Plotly would show milliseconds.
  const hours = [-1, 1].map((n) => new Date(Date.parse(measured[0].created_at) + n * HOUR_MS));
  const times = { include: hours.map((time) => time.toISOString()) };
  const figure = (colour) => ({
    data: series.map((name, index) => {
      const own = measured.filter((job) => plot.series(job) === name);
      return line(plot, name, own, colour, index);
    }),
    layout: {
      showlegend: true,
      xaxis: { title: "Created (UTC)", type: "date", nticks: 4, autorangeoptions: times },
      yaxis: { rangemode: "tozero", ...plot.axis },
    },
  });
  return chart(`${plot.name} over time`, figure, (id) => go("jobs", id));
}

function line(plot, name, jobs, colour, index) {
  const symbol = SYMBOLS[index % SYMBOLS.length];
  const hover = (job) => {
    const limit = plot.limit?.(job.result);
    const within = limit == null ? "" : `, tolerance ${format.number(limit)}`;
    const lines = [
      `${plot.name} ${plot.text(plot.of(job.result))}${within}`,
      `${modelOf(job)}: ${outcomeOf(job.result)}`,
      `Job ${shortId(job.id)} · ${job.dataset_name ?? "generated inputs"}`,
    ];
    return lines.map(plainLabel).join("<br>");
  };
  return {
    name: plainLabel(name),
    mode: "lines+markers",
    x: jobs.map((job) => job.created_at),
    y: jobs.map((job) => plot.of(job.result)),
    customdata: jobs.map((job) => job.id),
    hovertext: jobs.map(hover),
    hoverinfo: "text",
    cliponaxis: false,
    line: { color: colour(COLOURS[index % COLOURS.length]), width: 1.5 },
    marker: {
      size: 8,
      color: jobs.map(({ result }) => colour(OUTCOME_COLOURS[outcomeOf(result)] ?? "bad")),
      symbol: jobs.map(({ result }) => symbol + (result.passed ? "" : "-open")),
    },
  };
}
