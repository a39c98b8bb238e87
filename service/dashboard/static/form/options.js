// A job's options. An empty field leaves the choice to the server, whose default it shows.

import { parseTags } from "../app/labels.js";
import * as format from "../common/format.js";
import { card, disclosure } from "../common/widgets.js";
import {
  flag,
  group,
  kept,
  menu,
  number,
  oneOf,
  precisions,
  repeated,
  text,
  whole,
} from "./fields.js";

const commaList = (typed) =>
  typed
    .split(",")
    .map((part) => part.trim())
    .filter(Boolean);
const sides = (value) => [value].flat().join("x");
const yesOrNo = (label) =>
  menu(label, [
    [null, "Default"],
    [true, "Yes"],
    [false, "No"],
  ]);
const DEFAULT_TOLERANCE = 0.01;

const LABELS = {
  label_column: text("Label column", { hint: "A name or a number, or none." }),
  classes: text("Classes", { hint: "Their names, in the order of the model's scores." }),
};
const TABLES = {
  columns: text("Input columns", { hint: "Names or numbers, with commas." }),
  ...LABELS,
  max_length: whole("Tokens per text", { min: 2 }),
};
const IMAGES = {
  resize: text("Resize", { write: sides, hint: "The shorter side, or 480x640." }),
  crop: text("Centre crop", { write: sides }),
  mean: text("Mean", { hint: "Per channel, with commas." }),
  std: text("Standard deviation"),
  scale: number("Pixel scale", { min: 0, hint: "1/255 unless the data says otherwise." }),
  max_side: whole("Longest side", { min: 1 }),
  interpolation: menu("Interpolation", [
    [null, "Default"],
    ...["nearest", "bilinear", "bicubic", "lanczos"].map((name) => [name, name]),
  ]),
  letterbox: yesOrNo("Letterbox"),
  bgr: yesOrNo("Blue first (BGR)"),
  ...LABELS,
};
const PREPROCESSING = { table: TABLES, records: TABLES, images: IMAGES, audio: LABELS };
const NAMING = {
  model_name: text("Model's name", {
    hint: "The file becomes a version of this name. No stored model is renamed.",
  }),
};
const READING = { columns: TABLES.columns, ...IMAGES, ...TABLES };

const goalFields = (metrics) => ({
  objective: oneOf("Objective", [
    ["latency", "Latency", "The fastest model within the tolerance."],
    ["size", "Size", "The smallest model within the tolerance."],
    ["coverage", "Coverage", "The most arithmetic in low precision."],
    ["accuracy", "Accuracy", "The least loss within a size or a speed-up."],
  ]),
  metric: menu("Metric", [[null, "Automatic"], ...metrics], { hint: "How accuracy is scored." }),
  tolerance: number("Tolerance", { min: 0, hint: "The loss that you accept: 0.01 is 1%." }),
  max_size: text("Largest size", {
    placeholder: "No limit",
    hint: "Such as 30MB, or a share of the original: 0.25.",
  }),
  min_speedup: number("Least speed-up", { min: 0, placeholder: "No limit", hint: "Such as 1.5." }),
  precisions,
  target: oneOf("Target", [
    ["cpu", "CPU", "ONNX Runtime's CPU provider."],
    ["cuda", "CUDA", "Needs a CUDA worker, unless you tick Emulate."],
    ["tensorrt", "TensorRT", "Needs a TensorRT worker, unless you tick Emulate."],
    ["webgpu", "WebGPU", "Needs a WebGPU worker, unless you tick Emulate."],
  ]),
  emulate: flag("Emulate", { hint: "Imitate the GPU on a CPU: no speed, and never confirmed." }),
  runtime_version: text("Oldest ONNX Runtime", {
    placeholder: "No limit",
    hint: "That must run the result, from 1.17 on.",
  }),
  batch_size: whole("Batch size", {
    min: 1,
    placeholder: "Any, timed at 1",
    hint: "As you will deploy it. With 1, the result may hold for single samples only.",
  }),
  threads: whole("Threads", { min: 1, placeholder: "All cores", hint: "As you will deploy it." }),
  context: whole("Context", {
    min: 1,
    placeholder: "The data's median",
    hint: "For generated text: the tokens in a prompt.",
  }),
  new_tokens: whole("New tokens", {
    min: 1,
    placeholder: "Usually 64",
    hint: "For generated text: the tokens in a reply.",
  }),
  exact_plan: kept("Keep the picked plan", { hint: "It is delivered whatever it loses." }),
});

const furtherFields = (metrics, jobs) => ({
  from_job_id: menu("Start from", [[null, "No earlier job"], ...jobs], {
    hint: "Take that job's options. Its plan is kept if it holds, and else searched from.",
  }),
  output: text("Output", { placeholder: "Automatic", hint: "A name, or a slice: y[..., 4:]" }),
  ignore_output: text("Outputs to ignore", {
    placeholder: "None",
    hint: "Names, with commas. Every other output is held to fp32's.",
    parse: commaList,
    write: (names) => names.join(", "),
  }),
  accept: menu(
    "Accept",
    [
      [null, "Only strong evidence"],
      ["likely", "Any likely verdict"],
      ["unverified", "Any verdict but rejected"],
    ],
    { hint: "What counts as passed." },
  ),
  confidence: number("Confidence", {
    min: 0.5,
    max: 1,
    hint: "Accept only what is confirmed at this level.",
  }),
  holdout: number("Held-out share", {
    min: 0,
    max: 1,
    placeholder: "All that the search can spare",
  }),
  group_column: text("Group column", {
    placeholder: "Usual names",
    hint: "Each sample's query or other group, or none.",
  }),
  buckets: text("Buckets", {
    placeholder: "auto",
    hint: "auto, none, or longest lengths: short=16, long=128",
    parse: parseBuckets,
    write: writePairs,
  }),
  state: text("State", {
    placeholder: "Usual names",
    hint: "none, or outputs that are fed back: new_h=h, new_c=c",
    parse: commaList,
    write: writePairs,
  }),
  timeout: number("Time limit, seconds", { min: 0 }),
  max_trials: whole("Most trials", { min: 1 }),
  seed: whole("Seed", { min: 0, placeholder: "0" }),
  priority: whole("Priority", {
    min: -100,
    max: 100,
    placeholder: "0",
    hint: "Higher runs first.",
  }),
  tags: text("Job's tags", { parse: parseTags, hint: "Retention spares a tagged job." }),
  device: text("Device", {
    placeholder: "Any",
    hint: "A worker's label or hardware, such as A100.",
  }),
  absolute: flag("Absolute tolerance", { hint: "Not relative to the fp32 score." }),
  full_range_int8: flag("Full-range int8", { hint: "For CPUs that do not saturate." }),
  keep_fp32_weights: flag("Keep fp32 weights", {
    hint: "Cast them to half precision at run time.",
  }),
  lower_io: flag("Lower inputs and outputs", { hint: "They may become half precision." }),
  quote_samples: flag("Quote samples", {
    hint: "Put their text and names in the downloaded report too.",
  }),
  metrics: repeated("metric", "Every metric must hold.", {
    name: menu("Further metric", metrics),
    tolerance: number("Its tolerance", { min: 0, placeholder: "0.01" }),
    output: text("Its output", { placeholder: "Automatic" }),
    absolute: flag("Absolute"),
  }),
  rules: repeated("rule", "Restricts the ops that match to some precisions.", {
    name: text("Node name"),
    pattern: text("Name pattern", { placeholder: "*/attention/*" }),
    op_type: text("Op type", { placeholder: "MatMul" }),
    precisions: text("Allowed precisions", {
      required: true,
      placeholder: "fp32, fp16",
      parse: commaList,
    }),
  }),
});

/** Pairs of an option's key, such as `rules.op_type`, and the label of its field. */
export function fieldLabels(
  makers = { ...NAMING, ...READING, ...goalFields([]), ...furtherFields([], []) },
) {
  return Object.entries(makers).flatMap(([key, { label, makers: inner = {} }]) => [
    [key, label],
    ...fieldLabels(inner).map(([name, text]) => [`${key}.${name}`, text]),
  ]);
}

/** `initial` is shaped like a job's body. `jobs` are pairs of an id and a title. */
export function optionsForm(choices, jobs, initial) {
  const metrics = choices.metrics.map(({ name }) => [name, name]);
  // A stored job spells out the default tolerance, which would bind a search for the least loss.
  const isDefault = initial.tolerance === DEFAULT_TOLERANCE && initial.objective !== "accuracy";
  const goal = group(goalFields(metrics))({ ...initial, ...(isDefault && { tolerance: null }) });
  const further = group(furtherFields(metrics, jobs))(initial);
  const { objective, tolerance, target, precisions: offered, metric } = goal.fields;
  const followGoal = () => {
    tolerance.control.placeholder = objective.read() === "accuracy" ? "None" : DEFAULT_TOLERANCE;
    offered.offer(choices.precisions[target.read()]);
  };
  for (const { element } of [objective, target]) element.addEventListener("input", followGoal);
  followGoal();

  // These fields are only ever hidden, so that they keep their text and the focus.
  const reading = group(READING)(initial.preprocessing);
  const about = "An empty field takes its value from the data's own files or from the model.";
  const readingCard = card({ title: "Reading the data", about }, reading.element);
  const naming = NAMING.model_name(initial.model_name);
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
        element.hidden = control.disabled = !offered?.[name];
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

function parseBuckets(typed) {
  if (!typed.includes("=")) return typed;
  const pairs = commaList(typed).map((part) => part.split("=").map((half) => half.trim()));
  return Object.fromEntries(pairs.map(([name, length]) => [name, Number(length)]));
}

function writePairs(pairs) {
  if (typeof pairs === "string") return pairs;
  const listed = Array.isArray(pairs) ? pairs : Object.entries(pairs).map((pair) => pair.join("="));
  return listed.join(", ");
}
