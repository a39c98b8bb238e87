// Starts the page that `render_report` writes, from the data that is embedded in it.

import { takeLibraryFrom } from "../common/chart.js";
import { fill, h, saveJson } from "../common/dom.js";
import * as format from "../common/format.js";
import { button, heading } from "../common/widgets.js";
import { reportView } from "./view.js";

const embedded = (id) => document.getElementById(id).textContent;

takeLibraryFrom(async () => {
  const packed = atob(embedded("plotly"));
  const bytes = new Uint8Array(packed.length).map((_, index) => packed.charCodeAt(index));
  const script = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const headers = { "Content-Type": "text/javascript;charset=utf-8" };
  return URL.createObjectURL(await new Response(script, { headers }).blob());
});

const report = JSON.parse(embedded("report"));
const { title, details, stem } = JSON.parse(embedded("subject"));
const { spec, environment } = report;
const task = report.checked_sha256 ? "Checked" : `Tuned for ${spec.objective}`;
const where = `${task} on ${format.deployment(spec)} · ${environment.gpu ?? environment.cpu}`;

fill(
  document.querySelector("main"),
  heading(
    title,
    [details.join(" · "), h("br"), where],
    button("Report as JSON", () => saveJson(`${stem}.report.json`, report)),
    button("Plan", () => saveJson(`${stem}.plan.json`, report.plan)),
  ),
  reportView(report),
);
