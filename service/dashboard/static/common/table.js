// Tables. A column is { title, cell(row), kind, sort(row) }, where `kind` is a class name.

import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { button } from "./widgets.js";

const PAGE_SIZE = matchMedia("(max-width: 720px)").matches ? 6 : 12;

/** `mark(row)` gives a row's attributes. On a phone, the rows of a `stacked` table become blocks. */
export function table(label, columns, rows, { mark, stacked = true } = {}) {
  const shown = columns.filter(Boolean);
  const headers = shown.map((column) => header(column, column.title));
  return frame(label, stacked, headers, h("tbody", bodyRows(shown, rows, mark)));
}

/** A table that sorts and shows a page at a time, so that thousands of rows cost nothing. */
export class PagedTable {
  #columns;
  #mark;
  #headers;
  #body = h("tbody");
  #position = h("span.muted", { role: "status" });
  #back = button("Previous", () => this.#turnTo(this.#page - 1));
  #on = button("Next", () => this.#turnTo(this.#page + 1));
  #given = [];
  #rows = [];
  #page = 0;
  #sortedBy;
  #descending;

  constructor(label, columns, { mark, sortedBy } = {}) {
    this.#columns = columns.filter(Boolean);
    this.#mark = mark;
    this.#sortedBy = this.#columns.find((column) => column.title === sortedBy);
    this.#descending = this.#sortedBy?.largestFirst;
    this.#headers = this.#columns.map((column) =>
      header(column, column.sort ? button(column.title, () => this.#sort(column)) : column.title),
    );
    this.element = h(
      "div",
      frame(label, true, this.#headers, this.#body),
      h("div.pager", this.#position, this.#back, this.#on),
    );
  }

  show(rows) {
    const [column, sign] = [this.#sortedBy, this.#descending ? -1 : 1];
    this.#given = rows;
    this.#rows = rows;
    if (column) this.#rows = rows.toSorted((a, b) => sign * order(column.sort(a), column.sort(b)));
    this.#headers.forEach((cell, index) => {
      const direction = this.#descending ? "descending" : "ascending";
      if (this.#columns[index] === column) cell.setAttribute("aria-sort", direction);
      else cell.removeAttribute("aria-sort");
    });
    this.#turnTo(0);
  }

  /** Turns to the page of `row` and returns its element; null if the table lacks it. */
  reveal(row) {
    const index = this.#rows.indexOf(row);
    if (index < 0) return null;
    this.#turnTo(Math.floor(index / PAGE_SIZE));
    return this.#body.children[index % PAGE_SIZE];
  }

  redraw() {
    this.#turnTo(this.#page);
  }

  #sort(column) {
    this.#descending = column === this.#sortedBy ? !this.#descending : column.largestFirst;
    this.#sortedBy = column;
    this.show(this.#given);
  }

  #turnTo(page) {
    const total = this.#rows.length;
    const last = Math.max(Math.ceil(total / PAGE_SIZE) - 1, 0);
    this.#page = Math.max(0, Math.min(page, last));
    const start = this.#page * PAGE_SIZE;
    const rows = this.#rows.slice(start, start + PAGE_SIZE);
    fill(this.#body, bodyRows(this.#columns, rows, this.#mark));
    const range = `${format.count(start + 1)}–${format.count(start + rows.length)}`;
    fill(this.#position, total ? `${range} of ${format.count(total)}` : "Nothing matches.");
    // A disabled button would drop the keyboard's focus.
    this.#back.ariaDisabled = this.#page === 0;
    this.#on.ariaDisabled = this.#page === last;
    this.#back.hidden = this.#on.hidden = last === 0;
  }
}

const NATURAL = new Intl.Collator("en", { numeric: true });

function order(a, b) {
  return typeof a === "string" ? NATURAL.compare(a, b) : a - b;
}

function frame(label, stacked, headers, body) {
  const attributes = { "aria-label": label, class: stacked && "stacked" };
  return h("div.scroller", h("table", attributes, h("thead", h("tr", headers)), body));
}

function header(column, content) {
  return h("th", { scope: "col", class: column.kind }, content);
}

function bodyRows(columns, rows, mark) {
  const cell = (row, { kind, title, cell }) =>
    h("td", { class: kind, "data-title": title }, cell(row));
  return rows.map((row) =>
    h(
      "tr",
      mark?.(row) ?? {},
      columns.map((each) => cell(row, each)),
    ),
  );
}
