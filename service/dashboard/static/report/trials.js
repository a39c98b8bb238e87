// The trials of a running or finished job.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { table } from "../common/table.js";
import { badge, card, precisionTag } from "../common/widgets.js";

const ABOUT =
  "Plans that were built and measured whole, on the steering samples. It is the risk that must " +
  "be within the tolerance: the loss to expect on unseen data, with a margin. A loss that is " +
  "counted, as in accuracy, can be higher by chance.";

export function trialsCard(trials) {
  return trials.length > 0 && card({ title: "Trials", about: ABOUT }, trialsTable(trials));
}

function trialsTable(trials) {
  const figure = (title, cell) => ({ title, kind: "figure", cell });
  const columns = [
    {
      title: "Trial",
      kind: "lead",
      cell: (trial) => [
        h("span.choice", trial.number, trial.passed ? badge("held", "active") : badge("missed")),
        trial.note && h("small", trial.note),
      ],
    },
    figure("Predicted", (trial) => format.number(trial.predicted_loss, 2)),
    figure("Loss", (trial) => format.number(trial.loss, 2)),
    figure("Risk", (trial) => format.number(trial.loss_upper, 2)),
    trials.some((trial) => trial.latency_ms != null) &&
      figure("Latency", (trial) => format.milliseconds(trial.latency_ms)),
    figure("Size", (trial) => format.bytes(trial.size_bytes)),
    { title: "Ops", cell: precisions },
  ];
  return table("Trials", columns, trials, { mark: (trial) => ({ "data-key": trial.number }) });
}

function precisions(trial) {
  const lowered = Object.entries(trial.precisions).filter(([name]) => name !== "fp32");
  return h(
    "span.legend",
    lowered.map(([name, amount]) => precisionTag(name, h("span.muted", format.count(amount)))),
  );
}
