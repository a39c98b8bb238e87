// Makes a field of each option that the server declares, from its JSON Schema.

import * as format from "../common/format.js";
import { JOB } from "../common/schema.js";
import { flag, kept, menu, number, oneOf, repeated, text, whole } from "./fields.js";

const YES_OR_NO = [
  [true, "Yes"],
  [false, "No"],
];

const commaList = (typed) =>
  typed
    .split(",")
    .map((part) => part.trim())
    .filter(Boolean);
const formsOf = (option) => (option.anyOf ?? [option]).filter(({ type }) => type !== "null");
const recordOf = ({ $ref }) => JOB.$defs[$ref.split("/").at(-1)];

/**
 * The makers of a record's fields, by name. Where the page knows more than the schema, `own` has
 * a function of the option that gives the maker, or null for an option that gets no field.
 */
export function fieldsOf({ properties, required = [] }, own = {}) {
  const names = Object.keys(properties).filter((name) => own[name] !== null);
  const make = (name) => ({ ...properties[name], required: required.includes(name) });
  return Object.fromEntries(names.map((name) => [name, (own[name] ?? fieldOf)(make(name))]));
}

export const fieldsWithin = (option, own) => fieldsOf(recordOf(option.items ?? option), own);

/** A field for any number of records. `own` is as for `fieldsOf`. */
export function rowsOf(option, own) {
  return repeated(option.title.toLowerCase(), option.description, fieldsWithin(option, own));
}

function fieldOf(option) {
  const { title, description: hint, required } = option;
  const forms = formsOf(option);
  const form = forms.length === 1 ? forms[0] : {};
  const otherwise = format.sentence(option["x-otherwise"] ?? "");
  const optional = (choices) => menu(title, [[null, otherwise || "Default"], ...choices], { hint });
  const placeholder = otherwise || (typeof option.default === "object" ? "" : option.default);

  if (form.enum) {
    const choices = option["x-choices"] ?? form.enum.map((value) => [value, value]);
    return option.default === null ? optional(choices) : oneOf(title, choices, option.default);
  }
  if (form.type === "boolean")
    return option.default === null ? optional(YES_OR_NO) : flag(title, { hint });
  if (form.type === "integer" || form.type === "number") {
    const min = form.minimum ?? form.exclusiveMinimum;
    const max = form.maximum ?? form.exclusiveMaximum;
    return (form.type === "integer" ? whole : number)(title, { hint, placeholder, min, max });
  }
  if (form.$ref) return kept(title, { hint });
  if (form.items?.$ref) return rowsOf(option);
  const isList = form.type === "array" || option["x-repeats"];
  const listHint = option["x-repeats"] && `${hint} Put commas between several.`;
  const separator = forms.some((each) => each.prefixItems) ? "x" : ", ";
  const write = (value) => asTyped(value).join(separator);
  const parse = isList ? commaList : undefined;
  return text(title, { hint: listHint ?? hint, placeholder, required, write, parse });
}

/** The parts of a value, as its flag takes them. */
function asTyped(value) {
  if (typeof value !== "object" || Array.isArray(value)) return [value].flat();
  return Object.entries(value).map(([name, each]) => `${name}=${[each].flat().join("x")}`);
}
