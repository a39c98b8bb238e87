// Starts a job: a model, its data and the options, checked by the server as they change.

import * as api from "../app/api.js";
import { fileUnder } from "../app/labels.js";
import { attempt, go, shortId, showError } from "../app/parts.js";
import { fill, h } from "../common/dom.js";
import { bullets, disclosure, heading, notice } from "../common/widgets.js";
import { optionsForm } from "../form/options.js";
import { Picker } from "../form/picker.js";

const TYPING_PAUSE_MS = 400;
const TUNED = {
  noun: "tuned model",
  title: "Tuned model",
  hint: "From any tool. It is judged against the model above, on all the samples.",
};

export async function newJobPage({ query, signal, show, mayWrite }) {
  if (!mayWrite)
    throw new api.ApiError(403, "This API key is read-only: sign in with a read-write key.");
  const [choices, models, datasets, jobs, earlier] = await Promise.all([
    api.get(api.path("choices"), signal),
    api.recent("models", signal),
    api.recent("datasets", signal),
    api.recent("jobs", signal, { status: "succeeded", limit: 50 }),
    query.has("from") && api.get(api.path("jobs", query.get("from")), signal),
  ]);
  const withPlans = jobs
    .filter((job) => job.result.accepted && !job.tuned_model_name)
    .map((job) => [job.id, `${job.model_name} (${shortId(job.id)})`]);
  const options = optionsForm(choices, withPlans, { ...earlier, ...earlier.spec });
  const model = new Picker("models", models, signal, inputsChanged);
  const dataset = new Picker("datasets", datasets, signal, inputsChanged);
  const tuned = new Picker("models", models, signal, inputsChanged, TUNED);
  const checking = disclosure("Check a tuned model instead of searching", tuned.element);
  checking.open = Boolean(earlier.tuned_model_name);
  const fit = h("div.fit", { role: "status" });
  const isReady = () => model.stored && [model, dataset, tuned].every((each) => each.isSettled);
  const request = () => ({
    ...options.read(),
    name: undefined,
    parent_id: earlier.id,
    model_id: model.stored.id,
    dataset_id: dataset.stored?.id,
    tuned_model_id: tuned.stored?.id,
  });
  let asking = new AbortController();

  function inputsChanged() {
    options.suit(dataset.stored?.info);
    check();
  }

  async function check() {
    asking.abort();
    const own = AbortSignal.any([(asking = new AbortController()).signal, signal]);
    start.disabled = !isReady();
    if (!isReady()) return fill(fit, h("p.muted", whatIsMissing(model, dataset, tuned)));
    await new Promise((resolve) => setTimeout(resolve, TYPING_PAUSE_MS));
    if (own.aborted) return;
    const invalid = form.querySelector(":is(input, select):invalid");
    if (invalid)
      return fill(fit, notice("bad", `${invalid.ariaLabel}: ${invalid.validationMessage}`));
    try {
      const admission = await api.post(api.path("jobs", "check"), request(), own);
      options.showChosenMetric(admission.metric);
      fill(fit, fitNotice(admission, dataset.stored));
    } catch (error) {
      showError(fit, error);
    }
  }

  const onsubmit = attempt(fit, async () => {
    asking.abort();
    const [body, { name }] = [request(), options.read()];
    if (name) body.model_id = await fileUnder(name, model.stored);
    go("jobs", (await api.queue(api.path("jobs"), body)).id);
  });
  const start = h("button.primary", "Start job");
  const form = h(
    "form.stack",
    { onsubmit },
    h("div.columns", model.element, dataset.element),
    checking,
    h("div.stack", { oninput: check }, options.elements),
    h("div.card.launch", fit, start),
  );
  // The browser cannot point at a bad field that is folded away.
  form.addEventListener(
    "invalid",
    (event) => event.target.closest("details")?.toggleAttribute("open", true),
    true,
  );
  show("New job", heading("New job"), form);
  inputsChanged();
  model.choose(earlier ? earlier.model_id : query.get("model_id"));
  dataset.choose(earlier ? earlier.dataset_id : query.get("dataset_id"));
  tuned.choose(earlier.tuned_model_id);
}

function whatIsMissing(model, ...others) {
  if ([model, ...others].some((each) => each.isBusy)) return "Waiting for the upload.";
  return model.stored ? "Replace or remove the file that was refused." : "Choose a model to begin.";
}

function fitNotice({ metric, notes }, dataset) {
  if (!dataset)
    return notice("warning", "Without data, the result will be unverified.", bullets(notes));
  return notice(
    "good",
    `The data fits the model, and will be scored by ${metric}.`,
    bullets(notes),
  );
}
