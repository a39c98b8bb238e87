// Form fields. Each maker takes an initial value and gives { element, read }, where `read` gives
// undefined for a field that is left to the server's default. A maker has its field's `label`.

import { fill, h } from "../common/dom.js";
import * as format from "../common/format.js";
import { button, segmented } from "../common/widgets.js";

let hints = 0;

const maker = (label, make) => Object.assign(make, { label });

function labelled(label, hint, control) {
  const id = `hint-${++hints}`;
  control.ariaLabel = label;
  if (hint) control.setAttribute("aria-describedby", id);
  return h("div.field", h("label", h("span", label), control), hint && h("small", { id }, hint));
}

export function text(
  label,
  { hint, parse = (typed) => typed, write = format.option, ...attributes } = {},
) {
  return maker(label, (initial) => {
    const input = h("input", { value: initial == null ? "" : write(initial), ...attributes });
    const written = input.value;
    const read = () => {
      if (input.value.trim() === "") return undefined;
      // Parsing would split a name that has a comma in it.
      return input.value === written ? initial : parse(input.value.trim());
    };
    return { element: labelled(label, hint, input), control: input, read };
  });
}

export function number(label, attributes) {
  return text(label, { type: "number", step: "any", parse: Number, ...attributes });
}

export function whole(label, attributes) {
  return number(label, { step: 1, ...attributes });
}

/** `choices` are pairs of a value and its text. */
export function menu(label, choices, { hint } = {}) {
  return maker(label, (initial) => {
    const option = ([value, name]) => h("option", { selected: value === initial }, name);
    const control = h("select", choices.map(option));
    const read = () => choices[control.selectedIndex][0] ?? undefined;
    return { element: labelled(label, hint, control), control, read };
  });
}

export function flag(label, { hint } = {}) {
  return maker(label, (initial) => {
    const input = h("input", { type: "checkbox", checked: Boolean(initial) });
    const element = h("div.field.flag", h("label.choice", input, label), hint && h("small", hint));
    return { element, read: () => input.checked || undefined };
  });
}

/** A value that cannot be typed, but kept or given up. Without one, there is no field. */
export function kept(label, options) {
  return maker(label, (initial) => {
    const { element, read } = flag(label, options)(initial);
    element.hidden = !initial;
    return { element, read: () => read() && initial };
  });
}

/** Each of `choices` is a value, its text and what it means. */
export function oneOf(label, choices, usual) {
  return maker(label, (initial) => {
    const hint = h("small");
    const explain = (chosen) => fill(hint, choices.find(([value]) => value === chosen)[2]);
    const group = segmented(label, choices, initial ?? usual, explain);
    const read = () => group.querySelector(":checked").value;
    explain(read());
    return { element: h("div.field", h("span", label), group, hint), read };
  });
}

/** Checkboxes, for whichever values `offer` was last given. */
export function checkboxes(label, { hint }) {
  return maker(label, (initial) => boxesFor(label, hint, initial));
}

function boxesFor(label, hint, initial) {
  const boxes = h("div.boxes");
  const refused = new Set();
  let allowed = initial;
  const box = (value) => {
    if (allowed && !allowed.includes(value)) refused.add(value);
    const oninput = ({ target }) => refused[target.checked ? "delete" : "add"](value);
    return h(
      "label.choice",
      h("input", { type: "checkbox", value, checked: !refused.has(value), oninput }),
      value,
    );
  };
  const ticked = () => [...boxes.querySelectorAll(":checked")].map((input) => input.value);
  return {
    element: h(
      "div.field",
      { role: "group", "aria-label": label },
      h("span", label),
      boxes,
      h("small", hint),
    ),
    read: () => (ticked().length === boxes.children.length ? undefined : ticked()),
    offer(names) {
      fill(boxes, names.map(box));
      allowed = null;
    },
  };
}

/** Fields side by side, by the names of their values. */
export function group(makers) {
  return (initial) => {
    const entries = Object.entries(makers).map(([name, make]) => [name, make(initial?.[name])]);
    return {
      fields: Object.fromEntries(entries),
      element: h(
        "div.fields",
        entries.map(([, field]) => field.element),
      ),
      read: () => Object.fromEntries(entries.map(([name, field]) => [name, field.read()])),
    };
  };
}

/** Any number of groups. What a group has no field for is passed through. */
export function repeated(noun, hint, makers) {
  const make = (initial) => {
    const rows = new Map();
    const list = h("div.stack");
    function add(values) {
      const fields = group(makers)(values);
      const row = h("div.repeated", { role: "group", "aria-label": noun }, fields.element);
      const remove = () => {
        rows.delete(row);
        row.remove();
        more.focus();
        list.dispatchEvent(new Event("input", { bubbles: true }));
      };
      row.append(button("Remove", remove, { class: "quiet" }));
      rows.set(row, () => ({ ...values, ...fields.read() }));
      list.append(row);
      return row;
    }
    const more = button(`Add a ${noun}`, () => add().querySelector("input, select").focus());
    for (const values of initial ?? []) add(values);
    return {
      element: h("div.field.wide", list, h("div.actions", more, h("small", hint))),
      read: () => [...rows.values()].map((read) => read()),
    };
  };
  return Object.assign(make, { label: format.sentence(noun), makers });
}
