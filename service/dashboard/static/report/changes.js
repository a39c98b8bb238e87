// The ops whose recipes differ from those of the plan that a job started from.

import { table } from "../common/table.js";
import { card } from "../common/widgets.js";

export function changesCard({ message, changes }) {
  const title = "Changes to the given plan";
  const columns = [
    { title: "Op", kind: "name", cell: (change) => change.op },
    { title: "Before", cell: (change) => change.before },
    { title: "After", cell: (change) => change.after },
  ];
  return card({ title, about: message }, table(title, columns, changes));
}
