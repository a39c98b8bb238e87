// A cell for each op, in graph order. The whole map is one stop for the keyboard.

import { fill, h } from "../common/dom.js";
import * as format from "../common/format.js";
import { precisionTag } from "../common/widgets.js";

const NOTABLE_ERROR = 0.05;
const WIDEST_FIRST = ["fp32", "bf16", "fp16", "int16", "fp8", "int8", "int4"];
const HINT =
  "Point at an op to read about it, or use the arrow keys. Click or Enter finds its row.";

export const isLowered = (op) => op.recipe !== "unchanged";
export const hasChoice = (op) => isLowered(op) || op.precisions.some((each) => each !== "fp32");
export const precisionRank = (precision) => WIDEST_FIRST.indexOf(precision);

export function opMap(ops, onOpen) {
  const cells = ops.map((op, index) =>
    h("i", {
      "data-index": index,
      "data-precision": shade(op),
      class: op.error_share >= NOTABLE_ERROR && "notable",
    }),
  );
  const readout = h("p.readout", h("span.muted", HINT));
  let current = 0;

  function moveTo(index) {
    cells[current].classList.remove("current");
    current = Math.max(0, Math.min(index, ops.length - 1));
    cells[current].classList.add("current");
    const op = ops[current];
    const choice = isLowered(op) ? op.recipe : op.precision;
    fill(readout, h("code", op.name), h("span.muted", ` ${op.op_type}, ${choice}: ${op.reason}`));
    map.setAttribute("aria-valuenow", current + 1);
    map.setAttribute("aria-valuetext", readout.textContent);
  }

  function onkeydown(event) {
    const row = getComputedStyle(map).gridTemplateColumns.split(" ").length;
    const steps = { ArrowRight: 1, ArrowLeft: -1, ArrowDown: row, ArrowUp: -row };
    const step = { ...steps, Home: -Infinity, End: Infinity }[event.key];
    if (step) moveTo(current + step);
    else if (event.key === "Enter") onOpen(ops[current]);
    else return;
    event.preventDefault();
  }

  const atCell = (action) => (event) => {
    const { index } = event.target.dataset;
    if (index !== undefined) action(Number(index));
  };
  const map = h(
    "div.op-map",
    {
      class: ops.length > 2000 ? "dense" : ops.length < 100 && "sparse",
      tabindex: 0,
      role: "slider",
      "aria-label": "Ops in graph order",
      "aria-valuemin": 1,
      "aria-valuemax": ops.length,
      "aria-valuenow": 1,
      onkeydown,
      onfocus: () => moveTo(current),
      onpointerover: atCell(moveTo),
      onclick: atCell((index) => onOpen(ops[index])),
    },
    cells,
  );
  return [legend(ops), map, readout];
}

/** An fp32 op that nothing could lower fades, so that those kept in fp32 by choice stand out. */
function shade(op) {
  return op.precision === "fp32" && !hasChoice(op) ? "fixed" : op.precision;
}

function legend(ops) {
  const tally = (name) => ops.filter((op) => shade(op) === name).length;
  const amount = (name) => h("span.muted", format.count(tally(name)));
  const key = (swatch, ...text) => h("span.precision", swatch, text);
  return h(
    "p.legend",
    WIDEST_FIRST.filter(tally)
      .toReversed()
      .map((name) => precisionTag(name, amount(name))),
    tally("fixed") > 0 &&
      key(h("i.swatch", { "data-precision": "fixed" }), "fp32, no other choice", amount("fixed")),
    ops.some((op) => op.error_share >= NOTABLE_ERROR) &&
      key(
        h("i.swatch.notable", { "data-precision": "fp32" }),
        `${NOTABLE_ERROR * 100}% of the error or more`,
      ),
  );
}
