// Names, versions and tags: showing them, and changing them.

import { fill, h } from "../common/dom.js";
import { button } from "../common/widgets.js";
import * as api from "./api.js";
import { attempt, link } from "./parts.js";

/** "sentiment v3". A job whose model was deleted before there were versions has none. */
export function modelOf({ model_name, model_version }) {
  return model_version ? `${model_name} v${model_version}` : model_name;
}

export function parseTags(typed) {
  return typed.split(/[\s,]+/).filter(Boolean);
}

/** Each tag leads to all of the collection that have it. */
export function tagLinks(collection, tags) {
  return tags.map((tag) => [" ", h("a.badge.neutral", { href: link(collection, { tag }) }, tag)]);
}

/** A record's tags, with a form that changes them. With `onRename` it changes the name too. */
export function labelEditor(collection, record, onRename) {
  const element = h("div.actions");
  const errors = h("div.errors");
  const opener = button(onRename ? "Edit name and tags" : "Edit tags", edit, {
    class: "quiet writes",
  });
  const view = () => fill(element, tagLinks(collection, record.tags), opener);

  function close() {
    view();
    opener.focus();
  }

  function edit() {
    const field = (label, value) => h("input", { "aria-label": label, placeholder: label, value });
    const [name, tags] = [field("Name", record.name), field("Tags", record.tags.join(", "))];
    const onsubmit = attempt(errors, async () => {
      const change = { tags: parseTags(tags.value) };
      if (onRename && name.value !== record.name) change.name = name.value.trim();
      record = await api.change(api.path(collection, record.id), change);
      close();
      if (change.name) await onRename();
    });
    const buttons = [h("button.primary", "Save"), button("Cancel", close, { class: "quiet" })];
    fill(errors);
    fill(element, h("form.actions", { onsubmit }, onRename && name, tags, buttons, errors));
    element.querySelector("input").focus();
  }

  view();
  return element;
}

/** Resolves to the id of this model as a version of `name`, which it may be already. */
export async function fileUnder(name, { id, sha256 }) {
  const [twin] = (await api.list("models", { name, sha256 })).items;
  return (twin ?? (await api.change(api.path("models", id), { name }))).id;
}
