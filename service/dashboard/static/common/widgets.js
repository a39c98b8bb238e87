// The small parts that pages are made of.

import { h } from "./dom.js";

// Of all that is said about a job, only "passed" is green.
const TONES = {
  good: ["passed", "idle"],
  active: ["running", "busy", "chosen"],
  warning: ["weak evidence", "away"],
  bad: ["failed", "rejected", "limit missed"],
};

export function badge(word, tone = Object.keys(TONES).find((each) => TONES[each].includes(word))) {
  return h(`span.badge.${tone ?? "neutral"}`, word);
}

/** In a word or two, for a report or for the result of a job. */
export function outcomeOf({ passed, accepted, verdict, limits = [], missed_limits = [] }) {
  if (passed) return "passed";
  if (missed_limits.length > 0 || limits.some((limit) => !limit.met)) return "limit missed";
  if (!verdict) return "no gain";
  return accepted && verdict !== "rejected" ? "weak evidence" : "failed";
}

/** The outcome, and the verdict that it rests on. */
export function outcomeBadges(result) {
  const words = new Set([outcomeOf(result), result.verdict ?? "no gain"]);
  return [...words].map((word) => [badge(word), " "]);
}

export function precisionTag(precision, ...after) {
  return h("span.precision", h("i.swatch", { "data-precision": precision }), precision, after);
}

export function heading(title, about, ...actions) {
  return h(
    "header.heading",
    h("div", h("h1", { tabindex: -1 }, title), about && h("p.muted", about)),
    h("div.actions", actions),
  );
}

export function card({ title, about, tools }, ...content) {
  return h(
    "section.card",
    { "aria-label": title },
    h("header", h("div", h("h2", title), about && h("p.muted", about)), tools),
    content,
  );
}

export function disclosure(title, ...content) {
  return h("details.card", h("summary", h("h2", title)), content);
}

/** `tone` is good, warning, bad or neutral. */
export function notice(tone, ...content) {
  return h(`div.notice.${tone}`, { role: tone === "bad" && "alert" }, content);
}

/** Pairs of a name and a value. A pair without a value is left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value != null && value !== "");
  return h(
    "dl.facts",
    given.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

export function bullets(lines) {
  return (
    lines.length > 0 &&
    h(
      "ul.bullets",
      lines.map((line) => h("li", line)),
    )
  );
}

/** A figure with a bar beside it that is `share` full. */
export function withBar(text, share) {
  const width = `${Math.max(0, Math.min(share, 1)) * 100}%`;
  return h("span.with-bar", text, h("span.bar", h("i", { style: { width } })));
}

export function progressBar(label, share) {
  return h(
    "span.bar.progress",
    {
      role: "progressbar",
      "aria-label": label,
      "aria-valuenow": Math.round(share * 100),
    },
    h("i", { style: { width: `${share * 100}%` } }),
  );
}

export function button(label, onclick, attributes = {}) {
  return h("button", { type: "button", onclick, ...attributes }, label);
}

/** `choices` are pairs of a value and its text. */
export function select(label, choices, value, onChoose) {
  return h(
    "select",
    { "aria-label": label, value, onchange: (event) => onChoose(event.target.value) },
    choices.map(([each, text]) => h("option", { value: each }, text)),
  );
}

let groups = 0;

/** Radio buttons in a row. `choices` are pairs of a value and its text. */
export function segmented(label, choices, chosen, onChoose) {
  const name = `group-${++groups}`;
  const radio = (value) => h("input", { type: "radio", name, value, checked: value === chosen });
  return h(
    "div.segmented",
    { role: "radiogroup", "aria-label": label, onchange: (event) => onChoose(event.target.value) },
    choices.map(([value, text]) => h("label", radio(value), h("span", text))),
  );
}
