// Collects a frontier point and pins from a finished job's page, and queues the job they describe.

import * as api from "../app/api.js";
import { attempt, go, link } from "../app/parts.js";
import { fill, h } from "../common/dom.js";
import * as format from "../common/format.js";
import { button, notice } from "../common/widgets.js";
import { origin } from "../report/frontier_plot.js";

/** Dispatches `change`, and `discard` before it when everything was taken back. */
export class Rerun extends EventTarget {
  point = null;
  /** A precision by op name; "" takes away a pin of the finished job. */
  pins = new Map();
  #job;
  #points;

  /** The last argument is what `changes` gave earlier. */
  constructor(job, report, { point, pins } = {}) {
    super();
    this.#job = job;
    this.#points = report?.frontier ?? [];
    this.point = this.#points[point] ?? null;
    this.pins = new Map(new URLSearchParams(pins));
  }

  /** The point and the pins as two strings, which fit into an address. */
  get changes() {
    const point = this.point ? String(this.#points.indexOf(this.point)) : "";
    return { point, pins: String(new URLSearchParams([...this.pins])) };
  }

  /** A link to the form, which follows the changes. */
  editLink(label, classes) {
    const address = () => link("new", { from: this.#job.id, ...this.changes });
    const anchor = h("a.writes", { class: classes, href: address() }, label);
    this.addEventListener("change", () => (anchor.href = address()));
    return anchor;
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
    rerun.editLink("Edit first", "button"),
    button("Rerun", submit, { class: "primary" }),
    errors,
  );
  const update = () => {
    const pinned = [...rerun.pins.values()].filter(Boolean).length;
    const freed = rerun.pins.size - pinned;
    const parts = [
      rerun.point &&
        `${origin(rerun.point)}, at ${format.percent(rerun.point.size_ratio)} of the size`,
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
  };
  rerun.addEventListener("change", update);
  update();
  return bar;
}

/** A notice that names the job's uploads that have been deleted, or false if there are none. */
export function deletedInputs(job) {
  const gone = ["model", "dataset", "tuned_model"]
    .filter((input) => job[`${input}_name`] && !job[`${input}_id`])
    .map((input) => `${input.replace("_", " ")} ${job[`${input}_name`]}`);
  const [verb, them] = gone.length > 1 ? ["were", "them"] : ["was", "it"];
  const found = `The job's ${gone.join(" and its ")} ${verb} deleted.`;
  return gone.length > 0 && notice("warning", `${found} To rerun, upload ${them} again.`);
}
