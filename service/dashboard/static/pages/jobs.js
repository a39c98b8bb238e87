// The list of jobs, with its filters.

import * as api from "../app/api.js";
import { expiryOf, modelOf, tagLinks, versionOf } from "../app/labels.js";
import { Listing, ago, go, link, shortId } from "../app/parts.js";
import { fill, h } from "../common/dom.js";
import * as format from "../common/format.js";
import { table } from "../common/table.js";
import { badge, button, heading, progressBar, outcomeBadges, select } from "../common/widgets.js";
import { inFormWords } from "../form/words.js";
import { mainRequirement } from "../report/frontier_plot.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];
/** The ids of the jobs to compare, which may lie on any page of any search. */
const ticked = new Set();

export async function jobsPage({ query, signal, show }) {
  const [models, datasets] = await Promise.all(
    ["models", "datasets"].map((collection) => api.recent(collection, signal)),
  );
  const filters = {};
  const ticks = h("span.actions");
  const openComparison = () => {
    const [a, b] = ticked;
    ticked.clear();
    go("compare", { a, b });
  };
  const compare = button("Compare", openComparison, { title: "Tick two finished jobs" });
  const untickAll = () => {
    ticked.clear();
    for (const box of list.querySelectorAll("[type=checkbox]")) box.checked = false;
    showTicks();
  };
  const showTicks = () => {
    compare.disabled = ticked.size !== 2;
    const named = h("span.muted", `Ticked: ${[...ticked].map(shortId).join(", ")}`);
    fill(ticks, ticked.size > 0 && [named, button("Clear", untickAll, { class: "quiet" })]);
  };
  const tick = (job, isOn) => {
    ticked[isOn ? "add" : "delete"](job.id);
    showTicks();
  };
  showTicks();
  const render = (jobs) => {
    if (jobs.length > 0) return jobsTable(jobs, tick);
    const isNarrowed = Object.values(filters).some(Boolean) || !listing.isOnFirstPage;
    return isNarrowed ? h("p.empty", "No job matches.") : firstSteps();
  };
  const listing = new Listing("jobs", signal, render, filters);

  const narrow = (name, value) => {
    if (signal.aborted) return; // a half-typed field also changes as its page is taken away
    filters[name] = value;
    history.replaceState(null, "", link("jobs", filters));
    listing.restart();
  };
  const filter = (name, label, choices) => {
    const value = (filters[name] = query.get(name) ?? "");
    const unlisted = value && !choices.some(([each]) => each === value) ? [[value, value]] : [];
    const all = [["", `Any ${label.toLowerCase()}`], ...choices, ...unlisted];
    return select(label, all, value, (chosen) => narrow(name, chosen));
  };
  const search = (name, label, attributes) => {
    const value = (filters[name] = query.get(name) ?? "");
    const onchange = ({ target }) => target.reportValidity() && narrow(name, target.value.trim());
    const input = h("input", { type: "search", value, onchange, ...attributes });
    return h("label", h("small", label), input);
  };
  const named = (uploads) =>
    uploads.map((each) => [each.id, `${each.name} ${versionOf(each)} (${shortId(each.id)})`]);
  const names = [...new Set(models.map(({ name }) => name))];
  const searches = h(
    "div.searches",
    { role: "search" },
    search("search", "Model's name", { list: "model-names", placeholder: "Any part of it" }),
    search("tag", "Tag"),
    search("id", "Job id", { pattern: " *\\w{6,} *", title: "Its last 6 characters, or all" }),
    search("since", "Since (UTC)", { type: "date", max: "9999-12-31" }),
    search("before", "Before (UTC)", { type: "date", max: "9999-12-31" }),
    h(
      "datalist",
      { id: "model-names" },
      names.map((value) => h("option", { value })),
    ),
  );
  const toolbar = h(
    "div.toolbar",
    filter(
      "status",
      "Status",
      STATUSES.map((status) => [status, status]),
    ),
    query.has("name") && filter("name", "Name", []),
    filter("model_id", "Model", named(models)),
    filter("dataset_id", "Dataset", named(datasets)),
  );
  const list = h("section.card", searches, toolbar, listing.element);
  show("Jobs", heading("Jobs", null, ticks, compare), list);
  await listing.keepFresh(2000);
}

function firstSteps() {
  return h(
    "div.empty",
    h("h2", "No jobs yet"),
    h("p", "Give Narrowcast an ONNX model and some samples, and see how much faster it can be."),
    h("a.button.primary.writes", { href: link("new") }, "Tune a model"),
  );
}

function jobsTable(jobs, tick) {
  const checkbox = (job) =>
    h("input", {
      type: "checkbox",
      "aria-label": `Compare job ${shortId(job.id)}`,
      disabled: !job.result,
      checked: ticked.has(job.id),
      onchange: (event) => tick(job, event.target.checked),
    });
  const columns = [
    { title: "Job", kind: "name", cell: (job) => h("div.ticked", checkbox(job), identity(job)) },
    { title: "Status", kind: "prose status", cell: status },
    { title: "Goal", kind: "lead", cell: goal },
    { title: "Speed", kind: "figure", cell: ({ result }) => result?.verdict && speed(result) },
    {
      title: "Size",
      kind: "figure",
      cell: ({ result }) => result?.verdict && format.percent(result.size_ratio),
    },
    {
      title: "Created",
      kind: "figure muted",
      cell: (job) => [ago(job.created_at), job.expires_at && h("small", expiryOf(job))],
    },
  ];
  return table("Jobs", columns, jobs, { mark: (job) => ({ "data-key": job.id }) });
}

function identity(job) {
  return h(
    "div",
    h("a", { href: link("jobs", job.id) }, h("strong", modelOf(job))),
    tagLinks("jobs", job.tags),
    h("small", `${shortId(job.id)} · ${job.dataset_name ?? "generated inputs"}`),
  );
}

function status(job) {
  if (job.result) return outcomeBadges(job.result);
  if (job.status === "running") {
    return h("span.choice", badge(job.status), progressBar("Progress", job.progress), job.stage);
  }
  const detail = job.status === "queued" ? job.message : job.error;
  return [badge(job.status), detail && h("small.clamped", inFormWords(detail))];
}

function goal({ spec, tuned_model_name }) {
  const { name, tolerance } = mainRequirement({ metrics: [], spec });
  const within = tolerance != null && `${name ?? "loss"} within ${format.number(tolerance)}`;
  const task = tuned_model_name ? `Check of ${tuned_model_name}` : format.sentence(spec.objective);
  const aim = spec.exact_plan ? ["A given plan"] : [task, within];
  return [
    [...aim, ...format.limits(spec)].filter(Boolean).join(", "),
    h(
      "small",
      format.deployment(spec),
      spec.rules.length > 0 && `, ${format.plural(spec.rules.length, "rule")}`,
    ),
  ];
}

function speed({ emulated, speedup }) {
  return emulated ? h("small.wrapped", format.EMULATED) : format.times(speedup);
}
