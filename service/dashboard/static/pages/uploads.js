// Stored models and datasets: their lists, and the page of one with its versions and history.

import * as api from "../app/api.js";
import { isDraft, labelEditor, tagLinks, versionOf } from "../app/labels.js";
import { Listing, ago, deleteButton, go, link, shortId } from "../app/parts.js";
import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { table } from "../common/table.js";
import { card, heading } from "../common/widgets.js";
import { KINDS } from "../form/contents.js";
import { historyCard } from "./history.js";

export async function uploadsPage({ query, signal, show }, collection) {
  const title = format.sentence(collection);
  const tag = query.get("tag");
  const listing = uploadsListing(title, collection, signal, { tag });
  show(title, heading(title, tag && `Tagged ${tag}`), h("section.card", listing.element));
  await listing.keepFresh(10_000);
}

export async function uploadPage({ id, signal, show }, collection) {
  const upload = await api.get(api.path(collection, id), signal);
  const { name, version } = upload;
  const jobs =
    collection === "models" &&
    (await api.list("jobs", { name, status: "succeeded", limit: 200 }, signal));
  const versions = uploadsListing("Versions", collection, signal, { name });
  const errors = h("div.errors");
  const size = format.bytes(upload.size_bytes);
  const redraw = () => dispatchEvent(new HashChangeEvent("hashchange"));
  show(
    name,
    heading(
      name,
      [
        isDraft(upload) ? "A draft that no job has used" : `Version ${version}`,
        ` · ${size} · uploaded `,
        ago(upload.created_at),
      ],
      jobs && h("a.button", { href: link("jobs", { name }) }, "Jobs of all versions"),
      actions(collection, upload, errors, () => go(collection)),
    ),
    labelEditor(collection, upload, redraw),
    errors,
    jobs && historyCard(jobs),
    h(
      "section.card",
      KINDS[collection].describe(upload.info),
      h("p.muted", "SHA-256 ", h("code", upload.sha256)),
    ),
    card({ title: "Versions" }, versions.element),
  );
  await versions.keepFresh(10_000);
}

function uploadsListing(title, collection, signal, filters) {
  const isNarrowed = Object.values(filters).some(Boolean);
  const nothing = isNarrowed ? "None." : `No ${collection} yet. A new job uploads them.`;
  const render = (uploads) =>
    uploads.length === 0
      ? h("p.empty", nothing)
      : table(title, columns, uploads, { mark: (upload) => ({ "data-key": upload.id }) });
  const listing = new Listing(collection, signal, render, filters);
  const name = (upload) => [
    h("a", { href: link(collection, upload.id) }, h("strong", upload.name)),
    tagLinks(collection, upload.tags),
    h("small", `${versionOf(upload)} · ${shortId(upload.id)}`),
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
  return listing;
}

function actions(collection, upload, errors, then) {
  const reference = { [`${KINDS[collection].noun}_id`]: upload.id };
  const what = upload.version > 1 ? `${upload.name} v${upload.version}` : upload.name;
  return [
    h("a.button.writes", { href: link("new", reference) }, "Use in a job"),
    h("a.button", { href: link("jobs", reference) }, "Its jobs"),
    deleteButton({ what, where: api.path(collection, upload.id), errors, then }),
  ];
}
