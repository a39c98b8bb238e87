// Draws the frontiers of one or two reports: loss against what it buys.

import { plainLabel } from "../common/chart.js";
import * as format from "../common/format.js";

/** What the vertical axis can show, by the objective that it serves. */
export const GAINS = {
  latency: {
    name: "Speed",
    title: "Speed, against fp32",
    of: (point) => point.speedup,
    text: format.times,
    axis: () => ({ ticksuffix: "×" }),
  },
  size: {
    name: "Size",
    title: "Size, against fp32",
    of: (point) => point.size_ratio,
    text: format.percent,
    axis: shareAxis,
  },
  coverage: {
    name: "Coverage",
    title: "Arithmetic in low precision",
    of: (point) => point.coverage,
    text: format.percent,
    axis: shareAxis,
  },
};

/** The gains that every one of `reports` has figures for. */
export function gainsOf(...reports) {
  const isTimed = (report) => report.frontier.some((point) => point.speedup != null);
  return Object.keys(GAINS).filter((gain) => gain !== "latency" || reports.every(isTimed));
}

export function firstGain(report, gains) {
  const { objective, max_size } = report.spec;
  if (gains.includes(objective)) return objective;
  if (objective === "accuracy" && !max_size && gains.includes("latency")) return "latency";
  return format.whyUntimed(report) && !max_size ? "coverage" : "size";
}

/** With only `metrics` given, the first of those is the main requirement. */
function mainIsListed({ metric, metrics, tolerance, absolute, output }) {
  return !metric && metrics.length > 0 && (tolerance ?? 0.01) === 0.01 && !absolute && !output;
}

/** The requirement whose loss the frontier shows. A report without a plan has no results. */
export function mainRequirement({ metrics, spec }) {
  if (metrics.length > 0) return metrics[0];
  return mainIsListed(spec) ? spec.metrics[0] : { name: spec.metric, tolerance: spec.tolerance };
}

/** The job's own tolerance, if it has one. A result's may be wider, where none binds. */
function askedTolerance({ spec }) {
  return mainRequirement({ metrics: [], spec }).tolerance;
}

export function origin(point) {
  return point.measured ? `Trial ${point.trial}` : "Predicted";
}

/** Each of `series` is { report, colour, label }; `picked` is a point to ring. */
export function frontierFigure(series, gain, colour, picked) {
  const scale = lossScale(series.map(({ report }) => report));
  const trace = (points, name, style) => {
    const shown = points.filter((point) => GAINS[gain].of(point) != null);
    return {
      name: plainLabel(name),
      mode: "markers",
      x: shown.map((point) => scale.place(point.loss)),
      y: shown.map(GAINS[gain].of),
      customdata: shown,
      hovertext: shown.map(describe),
      hoverinfo: "text",
      cliponaxis: false,
      ...style,
    };
  };
  const data = series.flatMap(({ report, colour: name, label }) => {
    const { frontier } = report;
    const color = colour(name);
    // Two reports are told apart by colour, and the legend has only their chosen points.
    const showlegend = !label;
    return [
      trace(
        frontier.filter((point) => !point.measured),
        "Predicted",
        {
          showlegend,
          mode: "lines+markers",
          line: { color, width: 1.5, dash: "dot" },
          marker: { color: colour("surface"), size: 7, line: { color, width: 1.5 } },
        },
      ),
      trace(
        frontier.filter((point) => point.measured && !point.chosen),
        "Measured",
        {
          showlegend,
          marker: { color, size: 9 },
        },
      ),
      trace(
        frontier.filter((point) => point.chosen),
        label ? `Chosen by ${label}` : "Chosen",
        {
          marker: {
            color: report.passed && !label ? colour("good") : color,
            size: 14,
            symbol: "diamond",
          },
        },
      ),
    ];
  });
  const ring = { color: colour("text"), size: 22, symbol: "circle-open", line: { width: 2 } };
  if (picked) data.push(trace([picked], "Picked", { marker: ring, hoverinfo: "skip" }));

  const asked = series.map(({ report }) => askedTolerance(report));
  const tolerances = [...new Set(asked)].filter((tolerance) => tolerance != null);
  const limits = tolerances.map((tolerance, index) => ({
    tolerance,
    color: colour(tolerances.length > 1 ? series[index].colour : "bad"),
  }));
  const metric = mainRequirement(series[0].report).name;
  return {
    data,
    layout: {
      showlegend: true,
      xaxis: { title: `Loss${metric ? ` in ${metric}` : ""}${scale.remark}`, ...scale.axis },
      yaxis: { title: GAINS[gain].title, ...GAINS[gain].axis(data.flatMap(({ y }) => y)) },
      shapes: limits.map((limit) => toleranceLine(limit, scale)),
    },
  };
}

/** The legend names the line, since a label in the plot could hide a point. */
function toleranceLine({ tolerance, color }, scale) {
  const x = scale.place(tolerance);
  const line = { color, width: 1.5, dash: "dash" };
  const legend = { name: `tolerance ${format.number(tolerance)}`, showlegend: true };
  const place = { x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below" };
  return { type: "line", line, ...place, ...legend };
}

/** An axis of shares, which passes 100% only where a figure does, as a size can. */
export function shareAxis(shares) {
  const [low, high] = [Math.min(...shares), Math.max(...shares)];
  const margin = Math.max((high - low) * 0.08, 0.01);
  const range = [Math.max(low - margin, 0), Math.min(high + margin, Math.max(high, 1))];
  return { tickformat: ".3~%", range };
}

/** Losses span decades, but a counted one can be zero or less: those go to the left edge. */
function lossScale(reports) {
  const losses = reports.flatMap((report) => [
    askedTolerance(report) ?? 0,
    ...report.frontier.map((point) => point.loss),
  ]);
  const positive = losses.filter((loss) => loss > 0);
  if (positive.length === 0) {
    const same = (loss) => loss;
    const reach = -Math.min(...losses) || 0.01;
    return { place: same, axis: { range: [-1.2 * reach, reach] }, remark: "" };
  }
  const isClipped = positive.length < losses.length;
  const [low, high] = [Math.min(...positive) / (isClipped ? 4 : 1), Math.max(...positive)];
  const range = [Math.log10(low) - 0.15, Math.log10(high) + 0.15];
  const decades = range[1] - range[0];
  const dtick = decades > 2.2 ? Math.ceil(decades / 6) : "D2";
  return {
    place: (loss) => Math.max(loss, low),
    axis: { type: "log", range, dtick, tickformat: "~g" },
    remark: isClipped ? " (leftmost: no loss)" : "",
  };
}

function describe(point) {
  const gains = Object.values(GAINS).filter((gain) => gain.of(point) != null);
  const lines = [
    `${origin(point)}${point.chosen ? ", chosen" : ""}`,
    `Loss ${format.number(point.loss, 2)}`,
    ...gains.map((gain) => `${gain.name} ${gain.text(gain.of(point))}`),
  ];
  return lines.map(plainLabel).join("<br>");
}
