// The frontier as a plot and as a table, which is also how a keyboard picks a point.

import { chart } from "../common/chart.js";
import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { table } from "../common/table.js";
import { badge, card, segmented } from "../common/widgets.js";
import { GAINS, firstGain, frontierFigure, gainsOf, origin } from "./frontier_plot.js";

export function frontierCard(report, rerun) {
  const points = report.frontier;
  const gains = gainsOf(report);
  const series = [{ report, colour: "accent" }];
  const { plot, switcher } = frontierPlot(series, gains, rerun);
  // The points of an earlier release's report have no plans.
  const pickable = rerun ? points.filter((point) => point.plan) : [];
  const radios = new Map(pickable.map((point) => [point, radio(point, rerun)]));
  const columns = [
    {
      title: "Point",
      cell: (point) =>
        h("label.choice", radios.get(point), origin(point), point.chosen && badge("chosen")),
    },
    { title: "Loss", kind: "figure", cell: (point) => format.number(point.loss, 2) },
    ...gains.map((name) => ({
      title: GAINS[name].name,
      kind: name === "coverage" && gains.length > 2 ? "figure optional" : "figure",
      cell: (point) => GAINS[name].text(GAINS[name].of(point)),
    })),
  ];
  const mark = (point) => ({ class: !point.measured && "muted" });
  const list = table("Frontier points", columns, points, { mark, stacked: false });

  const sync = () => {
    for (const [point, input] of radios) {
      input.checked = rerun.point ? point === rerun.point : point.chosen;
    }
  };
  sync();
  rerun?.addEventListener("change", () => {
    sync();
    plot.redraw();
  });
  const about = [
    "What more or less loss would buy, on the calibration set",
    format.whyUntimed(report) && ` (${format.whyUntimed(report)})`,
    pickable.length > 0 ? ". Pick a point to get its model, with a verdict of its own." : ".",
  ];
  return card({ title: "Frontier", about, tools: switcher }, h("div.frontier", plot, list));
}

/** The chart, and the switch that says which of `gains` it shows. */
export function frontierPlot(series, gains, rerun = null) {
  let gain = firstGain(series[0].report, gains);
  const plot = chart(
    "Plot of loss against gain, with the tolerance and the chosen point",
    (colour) => frontierFigure(series, gain, colour, rerun?.point),
    (point) => rerun?.aimAt(point),
  );
  const choices = gains.map((name) => [name, GAINS[name].name]);
  const switcher = segmented("Vertical axis", choices, gain, (chosen) => {
    gain = chosen;
    plot.redraw();
  });
  return { plot, switcher };
}

function radio(point, rerun) {
  return h("input", {
    type: "radio",
    name: "frontier-point",
    "aria-label": `${origin(point)}, loss ${format.number(point.loss, 2)}`,
    onchange: () => rerun.aimAt(point),
  });
}
