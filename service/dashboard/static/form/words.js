// The server names an option by its flag or by its key. Here it gets the label of its field.

import { fieldLabels } from "./options.js";

const LABELS = new Map([
  ...fieldLabels(),
  ["tokenizer", "Add files"],
  ["preprocessor", "Add files"],
  ["data", "Data"],
]);
// What is in quotation marks is the user's own. A key is told from a word by its place or its "_".
const MENTION =
  /"[^"]*"|(?<!\S)--[a-z][\w-]*|(?<=^|; )[a-z][\w.]*(?=: )|(?<![\w./])[a-z]+_\w+\b(?!\.\w)/g;

export function inFormWords(message) {
  return message.replace(MENTION, (mention) => {
    const path = mention.replace(/^--/, "").replaceAll("-", "_").split(".");
    const key = path.filter((part) => part !== "preprocessing" && isNaN(part)).join(".");
    if (!LABELS.has(key)) return mention;
    const row = LABELS.has(`${path[0]}.name`) && path.length > 1 && Number(path[1]) + 1;
    return `“${LABELS.get(key)}”${row ? ` (number ${row})` : ""}`;
  });
}
