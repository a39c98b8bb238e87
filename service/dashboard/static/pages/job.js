// One job: while it waits or runs, when it has failed, and with its report.

import * as api from "../app/api.js";
import { labelEditor, modelOf } from "../app/labels.js";
import { ago, attempt, deleteButton, go, link, shortId, showError } from "../app/parts.js";
import { poll } from "../app/poll.js";
import { h, patch } from "../common/dom.js";
import * as format from "../common/format.js";
import { badge, button, disclosure, heading, notice } from "../common/widgets.js";
import { inFormWords, labelOf, reportInFormWords, withoutScratch } from "../form/words.js";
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
  const job = await watch(page, fetchPart, errors, log);
  const content = job.result
    ? succeeded(job, await fetchPart("report?quote_samples=true"), errors, page.mayWrite)
    : stopped(job, await fetchPart("trials"), errors);
  const body = [deletedInputs(job), content.body];
  page.show(job.model_name, content.top, errors, body, log.element, content.bottom);
  await log.readOn();
}

/** Shows the job while it waits or runs, and resolves to it once it has ended. */
function watch(page, fetchPart, errors, log) {
  const live = h("div.stack");
  const cancelled = Promise.withResolvers();
  const cancel = async () => {
    patch(canceller, "Cancelling…");
    try {
      cancelled.resolve(await api.post(api.path("jobs", page.id, "cancel")));
    } finally {
      patch(canceller, "Cancel job");
    }
  };
  const canceller = button("Cancel job", attempt(errors, cancel), { class: "writes" });
  let isShown = false;
  const ended = poll(page.signal, 1000, async () => {
    const job = await fetchPart();
    if (job.finished_at) return job;
    patch(live, progressCard(job), trialsCard(await fetchPart("trials")));
    if (!isShown) {
      page.show(
        job.model_name,
        jobHeading(job, canceller),
        errors,
        live,
        options(job),
        log.element,
      );
    }
    isShown = true;
    await log.readOn();
  });
  return Promise.race([cancelled.promise, ended]);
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
    hasNewModel &&
      job.spec.layout === "hub" && [
        download("model?layout=triton", "Download for Triton"),
        download("model?layout=mlflow", "Download for MLflow"),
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
  const body = reportView(reportInFormWords(report), { rerun, labelOf });
  return { top, body, bottom: rerun && rerunBar(rerun) };
}

function stopped(job, trials, errors) {
  const retry = attempt(errors, async () => {
    go("jobs", (await api.queue(api.path("jobs", job.id, "retry"))).id);
  });
  const outcome =
    job.status === "failed"
      ? notice("bad", badge(job.status), " ", inFormWords(job.error))
      : notice("neutral", badge(job.status), " This job was stopped before it had a result.");
  // Not in the heading, where a second click on Cancel would land on one of them.
  const next = h(
    "div.actions",
    !deletedInputs(job) && button("Retry", retry, { class: "primary writes" }),
    new Rerun(job).editLink(EDIT, "button"),
    removal(job, errors),
  );
  return { top: jobHeading(job), body: [outcome, next, trialsCard(trials), options(job)] };
}

function jobHeading(job, ...actions) {
  const about = [
    `Job ${shortId(job.id)} · ${job.dataset_name ?? "generated inputs"} · `,
    job.tuned_model_name ? ["check of ", checked(job)] : job.spec.objective,
    ` on ${format.deployment(job.spec)}`,
    job.finished_at && [" · ", ago(job.finished_at)],
    related("from", job.from_job_id),
    job.parent_id !== job.from_job_id && related("rerun of", job.parent_id),
  ];
  about.push(job.model_id && [" · ", h("a", { href: link("models", job.model_id) }, "history")]);
  return [heading(modelOf(job), about, actions), labelEditor("jobs", job)];
}

function checked({ tuned_model_id: id, tuned_model_name: name }) {
  return id ? h("a", { href: link("models", id) }, name) : name;
}

function related(relation, id) {
  return id && [` · ${relation} `, h("a", { href: link("jobs", id) }, shortId(id))];
}

function removal(job, errors) {
  const where = api.path("jobs", job.id);
  return deleteButton({ what: `job ${shortId(job.id)}`, where, errors, then: () => go("jobs") });
}

function options(job) {
  return disclosure("Options", optionFacts(job.spec, labelOf));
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
      text.append(
        h("span.muted", new Date(time).toLocaleTimeString("en-GB")),
        `  ${withoutScratch(message)}\n`,
      );
      this.#last = number;
    }
    if (follows) text.scrollTop = text.scrollHeight;
  }
}
