// Starts a job: a model, its data and the options, checked by the server as they change.

import * as api from "../app/api.js";
import { fileUnder } from "../app/labels.js";
import { attempt, go, shortId, showError } from "../app/parts.js";
import { fill, h } from "../common/dom.js";
import { bullets, disclosure, heading, notice } from "../common/widgets.js";
import { isForData, isForModel } from "../form/files.js";
import { optionsForm } from "../form/options.js";
import { Picker } from "../form/picker.js";
import { Uploader } from "../form/uploader.js";
import { inFormWords } from "../form/words.js";
import { Rerun, deletedInputs } from "./rerun.js";

const TYPING_PAUSE_MS = 400;
const TUNED = {
  noun: "tuned model",
  title: "Tuned model",
  hint: "From any tool. It is judged against the model above, on all the samples.",
};

/** Each entry of the browser's history keeps its form, for Back and for after a sign-in. */
const forms = new Map();

export async function newJobPage({ query, signal, show, mayWrite }) {
  if (!mayWrite)
    throw new api.ApiError(403, "This API key is read-only: sign in with a read-write key.");
  const key = history.state?.form ?? Math.random();
  history.replaceState({ form: key }, "");
  if (!forms.has(key)) forms.set(key, await newForm(query, signal));
  const { form, check } = forms.get(key);
  show("New job", heading("New job"), form);
  check();
}

async function newForm(query, signal) {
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
  const options = optionsForm(choices, withPlans, await optionsOf(earlier, query, signal));
  const uploader = new Uploader();
  const allowsHub = choices.allows_hub;
  const model = new Picker("models", models, uploader, inputsChanged, { allowsHub });
  const dataset = new Picker("datasets", datasets, uploader, inputsChanged);
  const tuned = new Picker("models", models, uploader, inputsChanged, { allowsHub, ...TUNED });
  model.sift = passOn(dataset, isForData);
  dataset.sift = passOn(model, isForModel);
  model.element.append(options.naming);
  const isSettled = (picker) => !picker.isBusy && !picker.hasFailed;
  const checking = disclosure("Check a tuned model instead of searching", tuned.element);
  checking.open = Boolean(earlier.tuned_model_name);
  const fit = h("div.fit", { role: "status" });
  const isReady = () => model.stored && [model, dataset, tuned].every(isSettled);
  const request = () => ({
    ...options.read(),
    parent_id: earlier.id,
    model_id: model.stored.id,
    dataset_id: dataset.stored?.id,
    tuned_model_id: tuned.stored?.id,
  });
  let asking = new AbortController();

  function inputsChanged() {
    if (isSettled(dataset)) options.suit(dataset.stored?.info);
    options.showModel(model.stored);
    check();
  }

  async function check(pauseMs = 0) {
    asking.abort();
    const own = (asking = new AbortController()).signal;
    start.disabled = !isReady();
    if (!isReady()) return fill(fit, h("p.muted", whatIsMissing(model, dataset, tuned)));
    fill(fit, h("p.muted", "Checking…"));
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
    if (own.aborted) return;
    const invalid = form.querySelector(":is(input, select):invalid");
    if (invalid)
      return fill(fit, notice("bad", `${invalid.ariaLabel}: ${invalid.validationMessage}`));
    try {
      const admission = await api.ask(api.path("jobs", "check"), request(), own);
      options.showChosenMetric(admission.metric);
      fill(fit, fitNotice(admission, dataset.stored));
    } catch (error) {
      showError(fit, error);
    }
  }

  const onsubmit = attempt(fit, async () => {
    asking.abort();
    const [body, name] = [request(), options.readName()];
    if (name) body.model_id = await fileUnder(name, model.stored);
    go("jobs", (await api.queue(api.path("jobs"), body)).id);
  });
  const start = h("button.primary", "Start job");
  const form = h(
    "form.stack",
    { onsubmit },
    earlier && deletedInputs(earlier),
    h("div.columns", model.element, dataset.element),
    checking,
    h("div.stack", { oninput: () => check(TYPING_PAUSE_MS) }, options.elements),
    h("div.card.launch", fit, start),
  );
  // The browser cannot point at a bad field that is folded away.
  form.addEventListener(
    "invalid",
    (event) => event.target.closest("details")?.toggleAttribute("open", true),
    true,
  );
  inputsChanged();
  model.choose(earlier ? earlier.model_id : query.get("model_id"));
  dataset.choose(earlier ? earlier.dataset_id : query.get("dataset_id"));
  tuned.choose(earlier.tuned_model_id);
  return { form, check };
}

/** Makes a `sift` that gives the files which were dropped on the wrong zone to the `other`. */
function passOn(other, belongsThere) {
  return (files) => {
    other.receive(files.filter((each) => belongsThere(each, files)));
    return files.filter((each) => !belongsThere(each, files));
  };
}

/** The earlier job's options, with the point and the pins that were picked on its page. */
async function optionsOf(job, query, signal) {
  if (!job) return {};
  const report = query.has("point") && (await api.get(api.path("jobs", job.id, "report"), signal));
  const request = new Rerun(job, report, Object.fromEntries(query)).request();
  return { ...job, ...request, from_job_id: request.exact_plan ? null : job.from_job_id };
}

function whatIsMissing(model, ...others) {
  if ([model, ...others].some((each) => each.isBusy)) return "Waiting for the upload.";
  if (!model.stored && !model.hasFailed) return "Choose a model to begin.";
  return "Retry, replace or remove the upload that failed.";
}

function fitNotice({ metric, notes, warnings }, dataset) {
  const rest = bullets(notes.filter((note) => !warnings.includes(note)).map(inFormWords));
  const doubts = warnings.map((warning) => h("p", inFormWords(warning)));
  if (!dataset)
    return notice("warning", "Without data, the result will be unverified.", doubts, rest);
  if (doubts.length > 0)
    return notice("warning", doubts, `As it is, the job would be scored by ${metric}.`, rest);
  return notice("good", `The data fits the model, and will be scored by ${metric}.`, rest);
}
