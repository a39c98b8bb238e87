// Stored models and datasets: their lists, and the page of one.

import * as api from "../app/api.js";
import { Listing, ago, deleteButton, go, link, shortId } from "../app/parts.js";
import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { table } from "../common/table.js";
import { heading } from "../common/widgets.js";
import { KINDS } from "../form/contents.js";

export async function uploadsPage({ signal, show }, collection) {
  const title = format.sentence(collection);
  const listing = new Listing(collection, signal, (uploads) => {
    if (uploads.length === 0) return h("p.empty", `No ${collection} yet. A new job uploads them.`);
    return table(title, columns, uploads, { mark: (upload) => ({ "data-key": upload.id }) });
  });
  const name = (upload) => [
    h("a", { href: link(collection, upload.id) }, h("strong", upload.name)),
    h("small", shortId(upload.id)),
  ];
  const columns = [
    { title: "Name", kind: "name", cell: name },
    {
      title: "SHA-256",
      kind: "muted",
      cell: ({ sha256 }) => h("code", { title: sha256 }, sha256.slice(0, 12)),
    },
    { title: "Size", kind: "figure", cell: (upload) => format.bytes(upload.size_bytes) },
    { title: "Uploaded", kind: "figure muted", cell: (upload) => ago(upload.created_at) },
    {
      title: "",
      kind: "controls",
      cell: (upload) =>
        h("div.actions", actions(collection, upload, listing.errors, listing.refresh)),
    },
  ];
  show(title, heading(title), h("section.card", listing.element));
  await listing.keepFresh(10_000);
}

export async function uploadPage({ id, signal, show }, collection) {
  const upload = await api.get(api.path(collection, id), signal);
  const errors = h("div.errors");
  const about = [`${format.bytes(upload.size_bytes)} · uploaded `, ago(upload.created_at)];
  show(
    upload.name,
    heading(
      upload.name,
      about,
      actions(collection, upload, errors, () => go(collection)),
    ),
    errors,
    h(
      "section.card",
      KINDS[collection].describe(upload.info),
      h("p.muted", "SHA-256 ", h("code", upload.sha256)),
    ),
  );
}

function actions(collection, upload, errors, then) {
  const reference = { [`${KINDS[collection].noun}_id`]: upload.id };
  return [
    h("a.button.writes", { href: link("new", reference) }, "Use in a job"),
    h("a.button", { href: link("jobs", reference) }, "Its jobs"),
    deleteButton({ what: upload.name, where: api.path(collection, upload.id), errors, then }),
  ];
}
