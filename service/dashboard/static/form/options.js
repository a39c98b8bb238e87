// Lays out a job's options, which the server declares. An empty field leaves the choice to it.

import { parseTags } from "../app/labels.js";
import * as format from "../common/format.js";
import { JOB } from "../common/schema.js";
import { card, disclosure } from "../common/widgets.js";
import { fieldsOf, fieldsWithin, rowsOf } from "./declared.js";
import { checkboxes, group, menu, text } from "./fields.js";

const GOAL = [
  ...["objective", "metric", "tolerance", "max_size", "min_speedup", "precisions"],
  ...["target", "emulate", "runtime_version", "batch_size", "shape", "threads"],
  ...["context", "new_tokens", "exact_plan"],
];
/** An option that is listed nowhere goes between these two. */
const FIRST_OF_MORE = [
  ...["from_job_id", "output", "ignore_output", "accept", "confidence", "holdout", "group_column"],
  ...["buckets", "state", "timeout", "max_trials", "seed", "priority", "tags", "device"],
];
const LAST_OF_MORE = ["metrics", "rules"];
/** Other parts of the page give these. */
const ELSEWHERE = ["model_id", "dataset_id", "tuned_model_id", "parent_id", "from_plan"];

const LABELS = ["label_column", "classes"];
const TABLES = ["columns", ...LABELS, "max_length"];
const IMAGES = [
  ...["resize", "crop", "mean", "std", "scale", "max_side", "interpolation", "letterbox", "bgr"],
  ...LABELS,
];
const PREPROCESSING = { table: TABLES, records: TABLES, images: IMAGES, audio: LABELS };
const DEFAULT_TOLERANCE = JOB.properties.tolerance.default;

const pick = (makers, names) => Object.fromEntries(names.map((name) => [name, makers[name]]));

/** The fields' makers, by the part of the form. `metrics` and `jobs` are choices for menus. */
function layout(metrics, jobs) {
  const menuOf = (choices) => (option) => menu(option.title, choices, { hint: option.description });
  const { preprocessing, model_name, ...makers } = fieldsOf(JOB, {
    ...Object.fromEntries(ELSEWHERE.map((name) => [name, null])),
    metric: menuOf([[null, "Automatic"], ...metrics]),
    from_job_id: ({ title, description }) =>
      menu(title, [[null, "No earlier job"], ...jobs], {
        hint: `${description} Its options are filled in.`,
      }),
    precisions: ({ title, description }) => checkboxes(title, { hint: description }),
    tags: ({ title, description }) => text(title, { hint: description, parse: parseTags }),
    metrics: (option) => rowsOf(option, { name: menuOf(metrics) }),
    rules: (option) => rowsOf(option, { attributes: null }),
    preprocessing: fieldsWithin,
  });
  const placed = [...GOAL, ...FIRST_OF_MORE, ...LAST_OF_MORE];
  const unplaced = Object.keys(makers).filter((name) => !placed.includes(name));
  return {
    naming: { model_name },
    reading: pick(preprocessing, ["columns", ...IMAGES, ...TABLES]),
    goal: pick(makers, GOAL),
    more: pick(makers, [...FIRST_OF_MORE, ...unplaced, ...LAST_OF_MORE]),
  };
}

/** Pairs of an option's key, such as `rules.op_type`, and the label of its field. */
export function fieldLabels(makers = Object.assign({}, ...Object.values(layout([], [])))) {
  return Object.entries(makers).flatMap(([key, { label, makers: inner = {} }]) => [
    [key, label],
    ...fieldLabels(inner).map(([name, text]) => [`${key}.${name}`, text]),
  ]);
}

/** `initial` is shaped like a job's body. `jobs` are pairs of an id and a title. */
export function optionsForm(choices, jobs, initial) {
  const metrics = choices.metrics.map(({ name }) => [name, name]);
  const makers = layout(metrics, jobs);
  // A stored job spells out the default tolerance, which would bind a search for the least loss.
  const isDefault = initial.tolerance === DEFAULT_TOLERANCE && initial.objective !== "accuracy";
  const goal = group(makers.goal)({ ...initial, ...(isDefault && { tolerance: null }) });
  const further = group(makers.more)(initial);
  const { objective, tolerance, target, precisions: offered, metric } = goal.fields;
  const followGoal = () => {
    tolerance.control.placeholder = objective.read() === "accuracy" ? "None" : DEFAULT_TOLERANCE;
    offered.offer(choices.precisions[target.read()]);
  };
  for (const { element } of [objective, target]) element.addEventListener("input", followGoal);
  followGoal();

  // These fields are only ever hidden, so that they keep their text and the focus.
  const reading = group(makers.reading)(initial.preprocessing);
  const about = "An empty field takes its value from the data's own files or from the model.";
  const readingCard = card({ title: JOB.properties.preprocessing.title, about }, reading.element);
  const naming = makers.naming.model_name(initial.model_name);
  const values = () => ({
    ...goal.read(),
    ...further.read(),
    model_name: naming.read(),
    preprocessing: reading.read(),
  });
  const more = disclosure("More options", further.element);
  more.open = initial.rules?.length > 0 || Boolean(initial.from_job_id);

  return {
    elements: [card({ title: "Goal" }, goal.element), readingCard, more],
    naming: naming.element,
    startFrom: further.fields.from_job_id,
    /** What the fields hold, hidden ones too. As `initial`, it gives this form again. */
    values,

    request() {
      const shown = Object.entries(reading.fields).filter(([, { control }]) => !control.disabled);
      const preprocessing = Object.fromEntries(shown.map(([name, field]) => [name, field.read()]));
      return { ...values(), preprocessing };
    },

    /** `usual` is what the model is called if no name is typed. Without a model it is null. */
    showName(usual) {
      naming.element.hidden = !usual;
      naming.control.placeholder = usual ?? "";
    },

    /** Offers the preprocessing that this kind of data has, with what its files say as defaults. */
    suit(dataset) {
      const offered = PREPROCESSING[dataset?.format];
      for (const [name, { element, control }] of Object.entries(reading.fields)) {
        element.hidden = control.disabled = !offered?.includes(name);
        const known = dataset?.defaults[name];
        control.placeholder = known == null ? "" : format.option(known);
      }
      readingCard.hidden = !offered;
    },

    showChosenMetric(name) {
      if (!metric.read()) metric.control.options[0].text = `Automatic: ${name}`;
    },
  };
}
