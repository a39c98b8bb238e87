// Where a queued or running job is.

import * as api from "../app/api.js";
import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { badge, progressBar } from "../common/widgets.js";

const STAGES = [
  "normalise",
  "split",
  "observe",
  "list",
  "price",
  "probe",
  "solve",
  "verify",
  "confirm",
];
// Before this share, starting up is most of the time spent, and says nothing about the rest.
const FORECAST_FROM = 0.1;

export function progressCard(job) {
  const isRunning = job.status === "running";
  const stages = job.needs_export ? STAGES.toSpliced(1, 0, "export") : STAGES;
  const reached = isRunning ? stages.indexOf(job.stage) : -1;
  const stage = (name, index) =>
    h(
      "li",
      { class: index < reached && "done", "aria-current": index === reached && "step" },
      name,
    );
  const times = isRunning
    ? [
        format.percent(job.progress),
        ...forecast(job),
        job.attempts > 1 && `attempt ${job.attempts}`,
      ]
    : [`Waiting for ${wholeSeconds(api.secondsSince(job.created_at))}`];
  return h(
    "section.card",
    { "aria-label": "Progress" },
    h("p.verdict", badge(job.status), " ", format.sentence(job.message)),
    progressBar("Progress", isRunning ? job.progress : 0),
    h("p.muted", times.filter(Boolean).join(" · ")),
    h("ol.stages", { "aria-label": "Stages" }, stages.map(stage)),
  );
}

function forecast({ started_at, progress }) {
  const spent = api.secondsSince(started_at);
  const soFar = `${wholeSeconds(spent)} so far`;
  if (progress < FORECAST_FROM) return [soFar, "estimating the time left"];
  const left = (spent * (1 - progress)) / progress;
  const rough = left > 90 ? `${Math.round(left / 60)} min` : `${Math.ceil(left / 5) * 5} s`;
  return [soFar, `about ${rough} left`];
}

function wholeSeconds(seconds) {
  return seconds < 10 ? `${Math.floor(seconds)} s` : format.duration(seconds);
}
