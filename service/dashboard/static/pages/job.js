// One job: while it waits or runs, when it has failed, and with its report.

import * as api from "../app/api.js";
import { labelEditor, modelOf } from "../app/labels.js";
import { ago, attempt, deleteButton, go, link, shortId, showError } from "../app/parts.js";
import { poll } from "../app/poll.js";
import { h, patch } from "../common/dom.js";
import * as format from "../common/format.js";
import { badge, button, disclosure, heading, notice } from "../common/widgets.js";
import { inFormWords } from "../form/words.js";
import { optionFacts } from "../report/run.js";
import { trialsCard } from "../report/trials.js";
import { reportView } from "../report/view.js";
import { progressCard } from "./progress.js";
import { Rerun, deletedInputs, rerunBar } from "./rerun.js";

const EDIT = "Edit and rerun";

export async function jobPage(page) {
  const fetchPart = (part) => api.get(api.path("jobs", page.id, part), page.signal);
  const errors = h("div.errors");
  const log = new Log(fetchPart, errors);
  const live = h("div.stack");
  let job;
  await poll(page.signal, 1000, async () => {
    job = await fetchPart();
    if (job.finished_at) return true;
    const trials = await fetchPart("trials");
    patch(live, progressCard(job), trialsCard(trials));
    if (!live.isConnected) {
      const cancel = attempt(errors, () => api.post(api.path("jobs", job.id, "cancel")));
      const top = jobHeading(job, button("Cancel job", cancel, { class: "writes" }));
      page.show(job.model_name, top, errors, live, options(job), log.element);
    }
    await log.readOn();
  });
  const content = job.result
    ? succeeded(job, await fetchPart("report"), errors, page.mayWrite)
    : stopped(job, await fetchPart("trials"), errors);
  const body = [deletedInputs(job), content.body];
  page.show(job.model_name, content.top, errors, body, log.element, content.bottom);
  await log.readOn();
}

function succeeded(job, report, errors, mayWrite) {
  const isCheck = Boolean(job.tuned_model_name);
  const hasNewModel = report.accepted && !isCheck;
  const picked = new Rerun(job, report, history.state?.changes);
  picked.addEventListener("change", () => history.replaceState({ changes: picked.changes }, ""));
  const rerun = mayWrite && !deletedInputs(job) && !isCheck ? picked : null;
  const download = (part, label, classes) => {
    const target = { href: api.path("jobs", job.id, part), download: true };
    const onclick = attempt(errors, async () => {
      await api.checkDownload(target.href);
      h("a", target).click();
    });
    return h("a", { class: classes, ...target, onclick }, label);
  };
  const more = menu(
    "More",
    download("report.html", "Download report (HTML)"),
    download("report", "Download report (JSON)"),
    !isCheck && [
      download("plan", "Download plan"),
      download("ops.csv", "Download ops (CSV)"),
      !report.accepted && download("model", "Download the unchanged model"),
    ],
    h("hr.writes"),
    hasNewModel && picked.editLink(EDIT),
    removal(job, errors),
  );
  const top = jobHeading(
    job,
    h("a.button", { href: link("compare", { b: job.id }) }, "Compare"),
    more,
    hasNewModel
      ? download("model", "Download model", report.passed ? "button primary" : "button")
      : picked.editLink(EDIT, "button"),
  );
  const [notes, warnings] = [report.notes, report.warnings].map((each) => each.map(inFormWords));
  const body = reportView({ ...report, notes, warnings }, rerun);
  return { top, body, bottom: rerun && rerunBar(rerun) };
}

function stopped(job, trials, errors) {
  const retry = attempt(errors, async () => {
    go("jobs", (await api.queue(api.path("jobs", job.id, "retry"))).id);
  });
  const top = jobHeading(
    job,
    removal(job, errors),
    new Rerun(job).editLink(EDIT, "button"),
    !deletedInputs(job) && button("Retry", retry, { class: "primary writes" }),
  );
  const outcome =
    job.status === "failed"
      ? notice("bad", badge(job.status), " ", inFormWords(job.error))
      : notice("neutral", badge(job.status), " This job was stopped before it had a result.");
  return { top, body: [outcome, trialsCard(trials), options(job)] };
}

function jobHeading(job, ...actions) {
  const about = [
    `Job ${shortId(job.id)} · ${job.dataset_name ?? "generated inputs"} · `,
    job.tuned_model_name ? `check of ${job.tuned_model_name}` : job.spec.objective,
    ` on ${format.deployment(job.spec)}`,
    job.finished_at && [" · ", ago(job.finished_at)],
    related("retry of", job.retry_of),
    related("from", job.from_job_id),
    ![job.retry_of, job.from_job_id].includes(job.parent_id) && related("rerun of", job.parent_id),
  ];
  about.push(job.model_id && [" · ", h("a", { href: link("models", job.model_id) }, "history")]);
  return [heading(modelOf(job), about, actions), labelEditor("jobs", job)];
}

function related(relation, id) {
  return id && [` · ${relation} `, h("a", { href: link("jobs", id) }, shortId(id))];
}

function removal(job, errors) {
  const where = api.path("jobs", job.id);
  return deleteButton({ what: `job ${shortId(job.id)}`, where, errors, then: () => go("jobs") });
}

function options(job) {
  return disclosure("Options", optionFacts(job.spec));
}

function menu(label, ...items) {
  const list = h("div.menu", { popover: true, onclick: () => list.hidePopover() }, items);
  const opener = button(label, null, { class: "opens" });
  opener.popoverTargetElement = list;
  list.addEventListener("beforetoggle", () => {
    const { bottom, left } = opener.getBoundingClientRect();
    list.style.top = `${bottom + scrollY + 4}px`;
    list.style.left = `min(${left}px, 100vw - 270px)`;
  });
  return [opener, list];
}

/** The job's log, fetched only while it is open. */
class Log {
  #text = h("pre.log", { tabindex: 0, role: "log", "aria-label": "Log" });
  #last = 0;
  #fetchPart;
  element = disclosure("Log", this.#text);

  constructor(fetchPart, errors) {
    this.#fetchPart = fetchPart;
    this.element.ontoggle = () => this.readOn().catch((error) => showError(errors, error));
  }

  async readOn() {
    if (!this.element.open) return;
    const lines = await this.#fetchPart(`log?after=${this.#last}`);
    const text = this.#text;
    const follows = text.scrollHeight - text.scrollTop - text.clientHeight < 20;
    for (const { number, time, message } of lines.filter((line) => line.number > this.#last)) {
      text.append(h("span.muted", new Date(time).toLocaleTimeString("en-GB")), `  ${message}\n`);
      this.#last = number;
    }
    if (follows) text.scrollTop = text.scrollHeight;
  }
}
