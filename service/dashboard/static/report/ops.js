// The choice for each op: the map, and the table that explains it.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { PagedTable } from "../common/table.js";
import { card, precisionTag, segmented, select, withBar } from "../common/widgets.js";
import { hasChoice, isLowered, opMap, precisionRank } from "./op_map.js";

const SCOPES = {
  choice: { name: "With a choice", includes: hasChoice },
  lowered: { name: "Lowered", includes: isLowered },
  all: { name: "All", includes: () => true },
};

export function opsCard(report, rerun) {
  const { ops } = report;
  let scope = ops.some(hasChoice) ? "choice" : "all";
  let opened = null;
  const grid = new PagedTable("Ops", columns(report, rerun), {
    sortedBy: "Error share",
    mark: (op) => ({ class: op === opened && "opened", tabindex: op === opened && -1 }),
  });
  const search = h("input", {
    type: "search",
    placeholder: "Name, type, precision or reason",
    "aria-label": "Filter ops",
    oninput: filter,
  });
  const choices = Object.entries(SCOPES).map(([value, { name, includes }]) => [
    value,
    [name, " ", h("span.muted", format.count(ops.filter(includes).length))],
  ]);
  const scopes = segmented("Ops to list", choices, scope, (chosen) => {
    scope = chosen;
    filter();
  });

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/);
    const matches = (op) => {
      const text = [op.name, op.op_type, op.precision, op.recipe, op.reason]
        .join(" ")
        .toLowerCase();
      return words.every((word) => text.includes(word));
    };
    grid.show(ops.filter(SCOPES[scope].includes).filter(matches));
  }

  function open(op) {
    opened = op;
    if (!grid.reveal(op)) {
      search.value = "";
      if (!SCOPES[scope].includes(op)) scopes.querySelector("[value=all]").click();
      filter();
    }
    grid.reveal(op).focus();
  }

  filter();
  rerun?.addEventListener("discard", () => grid.redraw());
  const about = `In graph order, by precision.${rerun ? " Pin an op to rerun with it fixed." : ""}`;
  return card(
    { title: "Ops", about },
    opMap(ops, open),
    h("div.toolbar", scopes, search),
    grid.element,
  );
}

function columns(report, rerun) {
  const { ops } = report;
  const places = new Map(ops.map((op, index) => [op, index + 1]));
  const largestShare = ops.reduce((most, op) => Math.max(most, op.error_share), 0) || 1;
  const gain = (title, value, text) => ({
    title,
    kind: "figure",
    largestFirst: true,
    sort: (op) => (isLowered(op) ? (value(op) ?? 0) : -Number.MAX_VALUE),
    cell: (op) => isLowered(op) && text(value(op)),
  });
  const errorShare = (share) => withBar(format.percent(share), share / largestShare);
  return [
    {
      title: "#",
      kind: "figure muted optional",
      sort: (op) => places.get(op),
      cell: (op) => places.get(op),
    },
    { title: "Op", kind: "name op", sort: (op) => op.name, cell: name },
    { title: "Type", sort: (op) => op.op_type, cell: (op) => op.op_type },
    {
      title: "Precision",
      largestFirst: true,
      sort: (op) => precisionRank(op.precision),
      cell: recipe,
    },
    gain("Error share", (op) => op.error_share, errorShare),
    !format.whyUntimed(report) && gain("Time saved", (op) => op.time_saved_ms, format.milliseconds),
    gain("Size saved", (op) => op.bytes_saved, format.bytes),
    { title: "Reason", kind: "prose", sort: (op) => op.reason, cell: (op) => op.reason },
    rerun && { title: "Pin", cell: (op) => hasChoice(op) && pin(op, rerun) },
  ];
}

/** A recipe's name starts with its precision, which the tag has said already. */
export function recipe(op) {
  const method = isLowered(op) && op.recipe.replace(new RegExp(`^${op.precision}-?`), "");
  return [precisionTag(op.precision), method && h("small", { title: op.recipe }, method)];
}

function name(op) {
  const merged = op.merged.map((each) => each.split("/").at(-1)).join(", ");
  return [
    op.name,
    merged && [
      " ",
      h("span.muted", { title: `Absorbs ${op.merged.join(", ")}` }, `+\u00a0${merged}`),
    ],
    op.provider && h("small", `ran on ${op.provider}`),
  ];
}

function pin(op, rerun) {
  const pinned = rerun.pinOf(op);
  const own = op.precisions.length ? op.precisions : ["fp32"];
  const offered = [...new Set([...own, pinned])].filter(Boolean);
  offered.sort((a, b) => precisionRank(a) - precisionRank(b));
  const choices = [["", "auto"], ...offered.map((precision) => [precision, precision])];
  return select(`Pin ${op.name}`, choices, pinned, (precision) => rerun.pin(op, precision));
}
