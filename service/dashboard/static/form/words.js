// The server names an option by its flag or by its key. Here it gets the label of its field.

import { fieldLabels } from "./options.js";

const LABELS = new Map([
  ...fieldLabels(),
  ["tokenizer", "Add files"],
  ["preprocessor", "Add files"],
  ["data", "Data"],
  ["dataset_id", "Data"],
  ["model_id", "Model"],
  ["tuned_model_id", "Tuned model"],
  ["from_plan", "Start from"],
  ["preprocessing", "Reading the data"],
  ["name", "Name"],
  ["add_tags", "Tags"],
]);
// What is in quotation marks is the user's own. A key is told from a word by its place or its "_".
const MENTION =
  /"[^"]*"|`[^`]*`|(?<![^\s(])--[a-z][\w-]*( NAME\b)?|(?<=^|; )[a-z][\w.]*(?=: )|(?<![\w./])[a-z]+_\w+\b(?!\.\w)/g;
// The folders in which the server and its workers keep a file while they read it.
const SCRATCH = /[^\s"'(]*\/run\/[\w-]+\/scratch\/([^\s/]+\/)*/g;

export const withoutScratch = (message) => message.replace(SCRATCH, "");
export const labelOf = (key) => LABELS.get(key) ?? key;

export function inFormWords(message) {
  return withoutScratch(message).replace(MENTION, (mention) => {
    const bare = mention.replace(/^`|`$/g, "");
    const [name, ...value] = bare.startsWith("--") ? bare.split(" ") : [bare];
    const label = fieldOf(name);
    if (label) return [label, ...value.filter((word) => word !== "NAME")].join(" ");
    return bare === mention ? mention : `“${bare}”`;
  });
}

/** A report whose sentences name the form's fields. */
export function reportInFormWords(report) {
  const { summary, notes, warnings, from_plan } = report;
  return {
    ...report,
    summary: inFormWords(summary),
    notes: notes.map(inFormWords),
    warnings: warnings.map(inFormWords),
    from_plan: from_plan && { ...from_plan, message: inFormWords(from_plan.message) },
  };
}

function fieldOf(name) {
  const path = name.replace(/^--/, "").replaceAll("-", "_").split(".");
  const key = path.filter((part) => part !== "preprocessing" && isNaN(part)).join(".");
  if (!LABELS.has(key)) return null;
  const row = LABELS.has(`${path[0]}.name`) && path.length > 1 && Number(path[1]) + 1;
  return `“${LABELS.get(key)}”${row ? ` (number ${row})` : ""}`;
}
