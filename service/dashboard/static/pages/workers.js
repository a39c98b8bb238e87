// The workers, with their devices and what they are doing.

import * as api from "../app/api.js";
import { Listing, ago, deleteButton, link, shortId } from "../app/parts.js";
import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { table } from "../common/table.js";
import { badge, heading } from "../common/widgets.js";

export async function workersPage({ signal, show }) {
  const listing = new Listing("workers", signal, (workers) => {
    if (workers.length === 0) {
      return h(
        "p.empty",
        "No worker has started, so jobs will wait. Run ",
        h("code", "narrowcast worker"),
        ".",
      );
    }
    return table("Workers", columns, workers, { mark: (worker) => ({ "data-key": worker.id }) });
  });
  const forget = (worker) =>
    deleteButton({
      label: "Forget",
      what: `the worker for ${worker.device} on ${worker.host}`,
      where: api.path("workers", worker.id),
      errors: listing.errors,
      then: listing.refresh,
    });
  const columns = [
    {
      title: "Worker",
      kind: "name",
      cell: (worker) => [
        h("strong", worker.host),
        h("small", `${worker.id} · version ${worker.version}`),
      ],
    },
    {
      title: "Device",
      kind: "lead",
      cell: (worker) => [worker.hardware, h("small", worker.device)],
    },
    { title: "Status", cell: status },
    { title: "Targets", cell: targets },
    { title: "Labels", cell: (worker) => worker.labels.join(", ") },
    {
      title: "Memory",
      kind: "figure",
      cell: (worker) => format.bytes(worker.memory_bytes || null),
    },
    { title: "Last seen", kind: "figure muted", cell: (worker) => ago(worker.last_seen_at) },
    { title: "", kind: "controls", cell: (worker) => worker.status === "away" && forget(worker) },
  ];
  show("Workers", heading("Workers"), h("section.card", listing.element));
  await listing.keepFresh(3000);
}

function targets({ targets, faults }) {
  const reasons = Object.entries(faults).map(([name, why]) => h("small", `Not ${name}: ${why}`));
  return [targets.join(", "), reasons];
}

function status({ status, job_id: id }) {
  return [badge(status), id && [" ", h("a", { href: link("jobs", id) }, `job ${shortId(id)}`)]];
}
