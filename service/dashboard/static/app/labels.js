// Names, versions and tags: showing them, and changing them.

import { fill, h } from "../common/dom.js";
import * as format from "../common/format.js";
import { button } from "../common/widgets.js";
import * as api from "./api.js";
import { attempt, date, link, shortId } from "./parts.js";

/** "sentiment v3". A job whose model was deleted before there were versions has none. */
export function modelOf({ model_name, model_version }) {
  return model_version ? `${model_name} v${model_version}` : model_name;
}

/** A draft is an upload of the form's that nothing has used, named or tagged. */
export const isDraft = (upload) => upload.version === 0;

export function versionOf(upload) {
  return isDraft(upload) ? "draft" : `v${upload.version}`;
}

/** All that tells one job from another in a menu. */
export function jobTitle(job) {
  const { id, spec, tags, tuned_model_name, created_at } = job;
  const tolerance = spec.tolerance == null ? [] : [`tolerance ${spec.tolerance}`];
  const task = `${tuned_model_name ? "check" : spec.objective} on ${spec.target}`;
  const goal = [task, ...tolerance, ...format.limits(spec)].join(", ");
  const parts = [modelOf(job), goal, tags.join(", "), date(created_at), shortId(id)];
  return parts.filter(Boolean).join(" · ");
}

export function expiryOf({ expires_at }) {
  return expires_at && `Will be deleted on ${date(expires_at)}`;
}

export function parseTags(typed) {
  return typed.split(/[\s,]+/).filter(Boolean);
}

/** Each tag leads to all of the collection that have it. */
export function tagLinks(collection, tags) {
  return tags.map((tag) => [" ", h("a.badge.neutral", { href: link(collection, { tag }) }, tag)]);
}

/** A record's tags and expiry, with a form that changes them. With `onRename` it changes the name too. */
export function labelEditor(collection, record, onRename) {
  const element = h("div.actions");
  const errors = h("div.errors");
  const opener = button(onRename ? "Edit name and tags" : "Edit tags", edit, {
    class: "quiet writes",
  });
  const expiry = () => record.expires_at && h("small", `${expiryOf(record)}, unless it is tagged.`);
  const view = () => fill(element, tagLinks(collection, record.tags), opener, expiry());

  function close() {
    view();
    opener.focus();
  }

  function edit() {
    const field = (label, value) => h("input", { "aria-label": label, placeholder: label, value });
    const [name, tags] = [field("Name", record.name), field("Tags", record.tags.join(", "))];
    const onsubmit = attempt(errors, async () => {
      // Only the difference is sent, since others may have changed the tags meanwhile.
      const [shown, typed] = [new Set(record.tags), new Set(parseTags(tags.value))];
      const change = {
        add_tags: [...typed.difference(shown)],
        remove_tags: [...shown.difference(typed)],
      };
      if (onRename && name.value !== record.name) change.name = name.value.trim();
      const before = record;
      record = await api.change(api.path(collection, record.id), change);
      close();
      if (record.name !== before.name || record.version !== before.version) await onRename();
    });
    const buttons = [h("button.primary", "Save"), button("Cancel", close, { class: "quiet" })];
    fill(errors);
    fill(element, h("form.actions", { onsubmit }, onRename && name, tags, buttons, errors));
    element.querySelector("input").focus();
  }

  view();
  return element;
}
