// Starts a job: a model, its data and the options, checked by the server as they change.

import * as api from "../app/api.js";
import { isDraft, jobTitle } from "../app/labels.js";
import { attempt, go, showError } from "../app/parts.js";
import { fill, h } from "../common/dom.js";
import { bullets, disclosure, heading, notice } from "../common/widgets.js";
import { isForData, isForModel } from "../form/files.js";
import { optionsForm } from "../form/options.js";
import { Picker } from "../form/picker.js";
import { inFormWords } from "../form/words.js";
import { Rerun, deletedInputs } from "./rerun.js";

const TYPING_PAUSE_MS = 400;
const INPUTS = ["model_id", "dataset_id", "tuned_model_id"];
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
  const { form: key = Math.random(), saved } = history.state ?? {};
  history.replaceState({ form: key, saved }, "");
  // An upload may end while another page is open, whose entry this must not write to.
  const save = (saved) =>
    history.state?.form === key && history.replaceState({ form: key, saved }, "");
  if (!forms.has(key)) forms.set(key, await newForm(query, signal, saved, save));
  const { form, check } = forms.get(key);
  show("New job", heading("New job"), form);
  check();
}

/** `saved` is what `save` was last given before a reload. */
async function newForm(query, signal, saved, save) {
  const [choices, models, datasets, jobs, earlier] = await Promise.all([
    api.get(api.path("choices"), signal),
    api.recent("models", signal),
    api.recent("datasets", signal),
    api.recent("jobs", signal, { status: "succeeded", limit: 50 }),
    query.has("from") && api.get(api.path("jobs", query.get("from")), signal),
  ]);
  const withPlans = jobs.filter((job) => job.result.accepted && !job.tuned_model_name);
  const allowsHub = choices.allows_hub;
  const model = new Picker("models", models, inputsChanged, { allowsHub });
  const dataset = new Picker("datasets", datasets, inputsChanged);
  const tuned = new Picker("models", models, inputsChanged, { allowsHub, ...TUNED });
  model.sift = passOn(dataset, isForData);
  dataset.sift = passOn(model, isForModel);
  const naming = model.element.appendChild(h("div", { oninput: () => check(TYPING_PAUSE_MS) }));
  const fields = h("div.stack", { oninput: () => check(TYPING_PAUSE_MS) });
  const checking = disclosure("Check a tuned model instead of searching", tuned.element);
  const fit = h("div.fit", { role: "status" });
  const isSettled = (picker) => !picker.isBusy && !picker.hasFailed;
  const isReady = () => model.stored && [model, dataset, tuned].every(isSettled);
  // A retrained file goes on from the model of the job that is rerun.
  const inheritedName = () =>
    model.isBrought || model.id === saved?.brought ? earlier.model_name : undefined;
  const request = () => {
    const body = options.request();
    return {
      ...body,
      parent_id: earlier.id,
      model_id: model.stored.id,
      model_name: body.model_name ?? inheritedName(),
      dataset_id: dataset.stored?.id,
      tuned_model_id: tuned.stored?.id,
    };
  };
  let asking = new AbortController();
  let options, untouched;

  /** `typed` is what the user has changed, which outweighs the options that are `given`. */
  function showOptions(given, typed) {
    const entries = withPlans.map((job) => [job.id, jobTitle(job)]);
    untouched = optionsForm(choices, entries, given).values();
    options = optionsForm(choices, entries, { ...given, ...typed });
    options.startFrom.control.addEventListener("change", startFrom);
    fill(naming, options.naming);
    fill(fields, options.elements);
  }

  function startFrom() {
    const job = withPlans.find(({ id }) => id === options.startFrom.read());
    if (!job) return;
    const { priority, device, spec } = job;
    const typed = { ...changesTo(untouched, options.values()), from_job_id: job.id };
    showOptions({ ...spec, priority, device }, { ...typed, exact_plan: null });
    options.startFrom.control.focus();
    inputsChanged();
  }

  function inputsChanged() {
    if (isSettled(dataset)) options.suit(dataset.stored?.info);
    options.showName(model.stored && (inheritedName() ?? usualName(model.stored)));
    check();
  }

  async function check(pauseMs = 0) {
    save({
      given: untouched,
      typed: changesTo(untouched, options.values()),
      ids: [model, dataset, tuned].map((picker) => picker.id),
      brought: inheritedName() ? model.id : null,
    });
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
      fill(fit, fitNotice(admission, dataset.stored, tuned.stored));
    } catch (error) {
      showError(fit, error);
    }
  }

  const onsubmit = attempt(fit, async () => {
    asking.abort();
    go("jobs", (await api.queue(api.path("jobs"), request())).id);
  });
  const start = h("button.primary", "Start job");
  const form = h(
    "form.stack",
    { onsubmit },
    earlier && deletedInputs(earlier),
    h("div.columns", model.element, dataset.element),
    checking,
    fields,
    h("div.card.launch", fit, start),
  );
  // The browser cannot point at a bad field that is folded away.
  form.addEventListener(
    "invalid",
    (event) => event.target.closest("details")?.toggleAttribute("open", true),
    true,
  );
  const ids = saved?.ids ?? INPUTS.map((name) => (earlier ? earlier[name] : query.get(name)));
  showOptions(saved?.given ?? (await optionsOf(earlier, query, signal)), saved?.typed);
  [model, dataset, tuned].forEach((picker, index) => picker.choose(ids[index]));
  checking.open = Boolean(tuned.id || earlier.tuned_model_name);
  inputsChanged();
  return { form, check };
}

function changesTo(before, after) {
  const differs = ([name, value]) => JSON.stringify(value) !== JSON.stringify(before[name]);
  return Object.fromEntries(Object.entries(after).filter(differs));
}

function usualName(stored) {
  return isDraft(stored) ? stored.name : `${stored.name} (version ${stored.version})`;
}

/** Makes a `sift` that gives the files which were dropped on the wrong zone to the `other`. */
function passOn(other, belongsThere) {
  return (files) => {
    other.receive(files.filter((each) => belongsThere(each, files)));
    return files.filter((each) => !belongsThere(each, files));
  };
}

/**
 * The earlier job's options, with the point and the pins that were picked on its page. Its tags
 * stay behind, or the rerun would pass for the job that was released.
 */
async function optionsOf(job, query, signal) {
  if (!job) return {};
  const report = query.has("point") && (await api.get(api.path("jobs", job.id, "report"), signal));
  const request = new Rerun(job, report, Object.fromEntries(query)).request();
  return { ...request, from_job_id: request.exact_plan ? null : job.from_job_id };
}

function whatIsMissing(model, ...others) {
  if ([model, ...others].some((each) => each.isBusy)) return "Waiting for the upload.";
  if (!model.stored && !model.hasFailed) return "Choose a model to begin.";
  return "Retry, replace or remove the upload that failed.";
}

function fitNotice({ metric, notes, warnings }, dataset, tuned) {
  const rest = bullets(notes.filter((note) => !warnings.includes(note)).map(inFormWords));
  const doubts = warnings.map((warning) => h("p", inFormWords(warning)));
  if (!dataset)
    return notice("warning", "Without data, the result will be unverified.", doubts, rest);
  const task = tuned && `This job is a check of ${tuned.name}, and searches for nothing. `;
  if (doubts.length > 0)
    return notice("warning", doubts, task, `As it is, the job would be scored by ${metric}.`, rest);
  return notice("good", task, `The data fits the model, and will be scored by ${metric}.`, rest);
}
