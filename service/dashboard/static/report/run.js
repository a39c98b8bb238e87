// How a job ran: what it was asked, on which machine, and where its time went.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { disclosure, facts, withBar } from "../common/widgets.js";

export function runDetails(report, labelOf) {
  return disclosure(
    "Options, machine and time",
    h(
      "div.columns",
      h("div", h("h3", "Options"), optionFacts(report.spec, labelOf)),
      h("div", h("h3", "Machine and inputs"), machineFacts(report)),
      h("div", h("h3", `Time: ${format.duration(report.seconds)}`), stageFacts(report)),
    ),
  );
}

export function optionFacts(spec, labelOf = (key) => key) {
  const given = Object.entries(spec)
    .filter(([, value]) => value !== false)
    .map(([name, value]) => [labelOf(name), optionText(value)]);
  return facts(given.filter(([, text]) => text !== format.MISSING));
}

export function optionText(value) {
  if (!value?.recipes) return format.option(value);
  return `${format.plural(Object.keys(value.recipes).length, "op")} lowered`;
}

function machineFacts(report) {
  const { environment, model_sha256, data_sha256, rewrites, reused_cache, requires } = report;
  const oldest =
    requires && !requires.runtime ? [requires.onnxruntime, ...requires.reasons].join("; ") : null;
  return facts([
    ["CPU", `${environment.cpu}, ${format.plural(environment.cores, "core")}`],
    ["Instructions", environment.instruction_sets.join(", ")],
    ["Device", environment.gpu],
    ["Fell to the CPU", report.ops_on_cpu?.join(", ") || null],
    ["Platform", environment.platform],
    ["Versions", format.option(environment.versions)],
    ["Oldest ONNX Runtime", oldest],
    ["Model SHA-256", h("code", model_sha256)],
    ["Tuned SHA-256", report.checked_sha256 && h("code", report.checked_sha256)],
    ["Data SHA-256", data_sha256 && h("code", data_sha256)],
    ["Exact rewrites", format.option(rewrites)],
    ["Measurements", reused_cache ? "some from the cache" : "all made by this job"],
  ]);
}

function stageFacts({ stage_seconds, seconds }) {
  const stages = Object.entries(stage_seconds);
  return facts(
    stages.map(([name, spent]) => [name, withBar(format.duration(spent), spent / seconds)]),
  );
}
