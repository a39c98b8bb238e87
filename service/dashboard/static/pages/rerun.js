// Collects a frontier point and pins from a finished job's page, and queues the job they describe.

import * as api from "../app/api.js";
import { attempt, go } from "../app/parts.js";
import { fill, h } from "../common/dom.js";
import * as format from "../common/format.js";
import { button } from "../common/widgets.js";
import { origin } from "../report/frontier_plot.js";

/** Dispatches `change`, and `discard` before it when everything was taken back. */
export class Rerun extends EventTarget {
  point = null;
  /** A precision by op name; "" takes away a pin of the finished job. */
  pins = new Map();
  #job;

  constructor(job) {
    super();
    this.#job = job;
  }

  aimAt(point) {
    this.point = point.chosen || !point.plan ? null : point;
    this.dispatchEvent(new Event("change"));
  }

  pinOf(op) {
    return this.pins.get(op.name) ?? this.#pinInJob(op);
  }

  pin(op, precision) {
    if (precision === this.#pinInJob(op)) this.pins.delete(op.name);
    else this.pins.set(op.name, precision);
    this.dispatchEvent(new Event("change"));
  }

  discard() {
    this.pins.clear();
    this.point = null;
    for (const name of ["discard", "change"]) this.dispatchEvent(new Event(name));
  }

  request() {
    const { spec, model_id, dataset_id, priority, device, id } = this.#job;
    const rules = spec.rules.filter((rule) => !this.pins.has(rule.name));
    for (const [name, precision] of this.pins) {
      if (precision) rules.push({ name, precisions: [precision] });
    }
    const request = { ...structuredClone(spec), model_id, dataset_id, priority, device, rules };
    request.parent_id = id;
    if (this.point) Object.assign(request, { exact_plan: this.point.plan, from_plan: undefined });
    return request;
  }

  #pinInJob(op) {
    const rule = this.#job.spec.rules.find((each) => each.name === op.name);
    return rule?.precisions.length === 1 ? rule.precisions[0] : "";
  }
}

/** Hidden until something has been picked or pinned. */
export function rerunBar(rerun) {
  const [changes, errors] = [h("p", { role: "status" }), h("div.errors")];
  const submit = attempt(errors, async () => {
    go("jobs", (await api.queue(api.path("jobs"), rerun.request())).id);
  });
  const bar = h(
    "section.card.rerun",
    { hidden: true, "aria-label": "Rerun" },
    changes,
    button("Discard", () => rerun.discard(), { class: "quiet" }),
    button("Rerun", submit, { class: "primary" }),
    errors,
  );
  rerun.addEventListener("change", () => {
    const pinned = [...rerun.pins.values()].filter(Boolean).length;
    const freed = rerun.pins.size - pinned;
    const parts = [
      rerun.point && `${origin(rerun.point)}, at ${format.percent(rerun.point.size_ratio)} of the size`,
      pinned && `${format.plural(pinned, "op")} pinned`,
      freed && `${format.plural(freed, "op")} unpinned`,
    ].filter(Boolean);
    bar.hidden = parts.length === 0;
    fill(errors);
    fill(
      changes,
      h("strong", format.sentence(parts.join(", "))),
      h("small", "A rerun reuses the cached probes."),
    );
  });
  return bar;
}
