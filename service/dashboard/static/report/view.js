// A whole report, as the dashboard and the standalone file both show it.

import { h } from "../common/dom.js";
import { accuracyCard, changedSamplesCard } from "./accuracy.js";
import { changesCard } from "./changes.js";
import { frontierCard } from "./frontier.js";
import { generationCard } from "./generation.js";
import { headline } from "./headline.js";
import { opsCard } from "./ops.js";
import { runDetails } from "./run.js";
import { trialsCard } from "./trials.js";

/** With a `rerun` to collect them, frontier points can be picked and ops pinned. */
export function reportView(report, { rerun = null, labelOf } = {}) {
  return [
    headline(report),
    report.from_plan?.changes.length > 0 && changesCard(report.from_plan),
    report.generation && generationCard(report),
    report.frontier.length > 0 && frontierCard(report, rerun),
    report.ops.length > 0 && opsCard(report, rerun),
    h(
      "div.side-by-side",
      h("div.stack", report.metrics.length > 0 && accuracyCard(report), trialsCard(report.trials)),
      report.changed_samples.length > 0 && changedSamplesCard(report),
    ),
    runDetails(report, labelOf),
  ];
}
