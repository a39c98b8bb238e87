// Parts that several of the dashboard's pages share.

import { fill, h, patch } from "../common/dom.js";
import * as format from "../common/format.js";
import { button, notice } from "../common/widgets.js";
import { inFormWords } from "../form/words.js";
import * as api from "./api.js";
import { poll } from "./poll.js";

const PAGE_SIZE = 25;
const AGO = new Intl.RelativeTimeFormat("en", { style: "short" });

/** `link("jobs", id)` or `link("new", { from: id })`: the address of a page. */
export function link(page, rest = {}) {
  if (typeof rest === "string") return `#/${page}/${encodeURIComponent(rest)}`;
  const query = String(new URLSearchParams(Object.entries(rest).filter(([, value]) => value)));
  return `#/${page}${query && `?${query}`}`;
}

export function go(page, rest) {
  location.hash = link(page, rest);
}

/** Ids start with their time, so it is the end that tells two apart. */
export function shortId(id) {
  return id.slice(-6);
}

export function ago(time) {
  const seconds = api.secondsSince(time);
  const units = [
    ["day", 86400],
    ["hour", 3600],
    ["minute", 60],
  ];
  const [unit, size] = units.find(([, size]) => seconds >= size) ?? [];
  const text = unit ? AGO.format(-Math.floor(seconds / size), unit) : "just now";
  return h("time", { datetime: time, title: new Date(time).toLocaleString() }, text);
}

export function date(time) {
  return new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
}

export function showError(place, error) {
  if (error.name === "AbortError") return;
  if (!(error instanceof api.ApiError)) reportError(error);
  fill(place, notice("bad", inFormWords(error.message)));
}

/** Makes a listener that runs `work` one at a time, and shows its failure in `errors`. */
export function attempt(errors, work) {
  let busy = false;
  return async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    fill(errors);
    try {
      await work();
    } catch (error) {
      showError(errors, error);
      errors.scrollIntoView({ block: "nearest" });
    } finally {
      busy = false;
    }
  };
}

/** Asks first, since nothing that is deleted comes back. */
export function deleteButton({ label = "Delete", what, where, errors, then }) {
  const work = async () => {
    if (!confirm(`${label} ${what}? This cannot be undone.`)) return;
    await api.remove(where);
    await then();
  };
  const attributes = { class: "quiet writes", "aria-label": `${label} ${what}` };
  return button(label, attempt(errors, work), attributes);
}

/** A collection, a page at a time. `render(items)` draws a page; `filters` may change. */
export class Listing {
  #collection;
  #render;
  #filters;
  #signal;
  // Kept in the browser's history, so that Back and a reload return to the same page.
  #cursors = history.state?.cursors ?? [null];
  #next = null;
  #requests = 0;
  #items = h("div");
  errors = h("div.errors");

  constructor(collection, signal, render, filters = {}) {
    [this.#collection, this.#signal, this.#render, this.#filters] = [
      collection,
      signal,
      render,
      filters,
    ];
    const turn = (label, move) =>
      button(
        label,
        attempt(this.errors, async () => {
          if (!move()) return;
          // Not when the answer comes: by then, the history's entry may be another page's.
          history.replaceState({ cursors: this.#cursors }, "");
          await this.refresh();
        }),
      );
    this.newer = turn("Newer", () => this.#cursors.length > 1 && this.#cursors.pop());
    this.older = turn("Older", () => this.#next && this.#cursors.push(this.#next));
    this.position = h("span.muted");
    this.pager = h("div.pager", { hidden: true }, this.position, this.newer, this.older);
    this.element = h("div", this.errors, this.#items, this.pager);
  }

  get isOnFirstPage() {
    return this.#cursors.length === 1;
  }

  keepFresh(ms) {
    return poll(this.#signal, ms, this.refresh);
  }

  /** Goes back to the first page, after the filters have changed. */
  restart() {
    this.#cursors = [null];
    this.#next = null;
    this.older.ariaDisabled = true;
    this.refresh().catch((error) => showError(this.errors, error));
  }

  refresh = async () => {
    const request = ++this.#requests;
    const query = { ...this.#filters, limit: PAGE_SIZE, cursor: this.#cursors.at(-1) };
    const page = await api.list(this.#collection, query, this.#signal);
    if (request !== this.#requests) return;
    const isFirst = this.isOnFirstPage;
    this.#next = page.next_cursor;
    patch(this.#items, this.#render(page.items));
    patch(this.position, `Page ${format.count(this.#cursors.length)}`);
    this.newer.ariaDisabled = isFirst;
    this.older.ariaDisabled = !this.#next;
    this.pager.hidden = isFirst && !this.#next;
  };
}
