// Says what a stored model or dataset holds.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { table } from "../common/table.js";
import { bullets } from "../common/widgets.js";
import { isCompanion, isSetting } from "./files.js";

const MOST_LISTED = 8;
const UNFOLDED = 3;
const FORMATS = {
  arrays: "arrays",
  feeds: "a file each",
  npy_feeds: "a file each",
  onnx_tests: "ONNX test data",
  images: "images",
  audio: "audio clips",
  records: "JSON records",
  table: "rows of a table",
};

/** Files for which `awaitsMore` holds are not worth an upload on their own. */
export const KINDS = {
  models: {
    noun: "model",
    title: "Model",
    hint: "An .onnx file with any external data, a model folder, a checkpoint, or a zip.",
    describe: describeModel,
    awaitsMore: isCompanion,
  },
  datasets: {
    noun: "dataset",
    title: "Data",
    hint: "A few hundred samples: .npz, CSV, JSON Lines, text, images or audio.",
    describe: describeDataset,
    awaitsMore: isSetting,
    keepsSettings: true,
  },
};

function describeModel({ members, config }) {
  const checkpoint = `A checkpoint of ${config?.architecture ?? "Transformers"}, which the job exports`;
  return [
    members.length === 0 && h("p.muted", checkpoint),
    config?.companions.length > 0 && h("p.muted", `With ${config.companions.join(", ")}`),
    members.map((member) => describeMember(member, members.length > 1)),
  ];
}

function describeMember({ name, inputs, outputs, opset, op_counts, parameters }, isOneOfSeveral) {
  const nodes = Object.values(op_counts).reduce((sum, each) => sum + each, 0);
  const totals = [
    format.plural(parameters, "parameter"),
    format.plural(nodes, "node"),
    opset && `opset ${opset}`,
  ];
  const rows = (values) =>
    values.map(({ name, kind, dtype, shape, optional }) => [
      optional ? `${name} (optional)` : name,
      kind === "tensor" ? dtype : `${kind} of ${dtype ?? "values"}`,
      format.shape(shape),
    ]);
  return [
    h("p.muted", isOneOfSeveral && [h("strong", name), ": "], totals.filter(Boolean).join(" · ")),
    listing(["Input", "Type", "Shape"], rows(inputs)),
    listing(["Output", "Type", "Shape"], rows(outputs)),
  ];
}

function describeDataset({
  format: kind,
  samples,
  has_labels,
  layouts,
  columns,
  attachments,
  notes,
}) {
  const totals = [
    `${format.plural(samples, "sample")} (${FORMATS[kind] ?? kind})`,
    // Which of several columns holds labels may only be settled with the model and the options.
    has_labels ? "with labels" : columns.length < 2 && "no labels",
    layouts.length > 1 && "shapes vary",
    ...attachments,
  ];
  const arrays = Object.entries(layouts[0]?.arrays ?? {});
  const content = (column) => (column.numeric ? "numbers" : "text");
  return [
    h("p.muted", totals.filter(Boolean).join(" · ")),
    listing(
      ["Array", "Type", "Shape"],
      arrays.map(([name, { dtype, shape }]) => [name, dtype, format.shape(shape)]),
    ),
    listing(
      ["Column", "Type", columns.some((column) => column.values) ? "Values" : ""],
      columns.map((column) => [
        column.name,
        content(column),
        column.values?.slice(0, MOST_LISTED).join(", "),
      ]),
    ),
    bullets(notes),
  ];
}

/** A language model has dozens of inputs, so all but the first few are folded away. */
function listing(titles, rows) {
  if (rows.length === 0) return null;
  const columns = titles.map((title, index) => ({ title, cell: (row) => h("code", row[index]) }));
  const part = (some) =>
    h("div.signature", table(`${titles[0]}s`, columns, some, { stacked: false }));
  const rest = rows.length > MOST_LISTED ? rows.slice(UNFOLDED) : [];
  return [
    part(rows.slice(0, rows.length - rest.length)),
    rest.length > 0 && h("details", h("summary", `${format.count(rest.length)} more`), part(rest)),
  ];
}
