// Takes a model or a dataset: dropped, chosen from disk, or already stored.

import * as api from "../app/api.js";
import { shortId, showError } from "../app/parts.js";
import { fill, h, patch } from "../common/dom.js";
import * as format from "../common/format.js";
import { button, card, progressBar, select } from "../common/widgets.js";
import { KINDS } from "./contents.js";
import { chosenFiles, droppedFiles, isCompanion, joined } from "./files.js";
import { asOneFile } from "./zip.js";

export class Picker {
  /** The server's record of what was taken. */
  stored = null;
  isBusy = false;
  #files = [];
  #collection;
  #pageSignal;
  #onChange;
  #work = new AbortController();
  #status = h("div.stack");
  #hint;
  #menu;
  #add = this.#chooser("Add files", { multiple: true }, (files) => joined(this.#files, files));
  #remove = button("Remove", () => this.#clear(), { class: "quiet" });

  constructor(collection, recent, pageSignal, onChange, kind = KINDS[collection]) {
    [this.#collection, this.#pageSignal, this.#onChange] = [collection, pageSignal, onChange];
    const { noun, title, hint } = kind;
    const choices = [
      ["", `Stored ${collection}`],
      ...recent.map(({ id, name }) => [id, `${name} (${shortId(id)})`]),
    ];
    this.#menu = select(`Stored ${noun}`, choices, "", (id) =>
      id ? this.choose(id) : this.#clear(),
    );
    this.#menu.hidden = recent.length === 0;
    this.#hint = h("p", h("strong", `Drop the ${title.toLowerCase()} here`), h("small", hint));
    const zone = h(
      "div.drop-zone",
      this.#hint,
      h(
        "div.actions",
        this.#chooser("Choose files", { multiple: true }),
        this.#chooser("Choose a folder", { webkitdirectory: true }),
        this.#add,
        this.#menu,
      ),
    );
    this.element = card({ title, tools: this.#remove }, zone, this.#status);
    this.element.classList.add("picker");
    this.#acceptDrops(zone);
    this.#showControls();
  }

  /** False while files are on their way, and after they were refused. */
  get isSettled() {
    return !this.isBusy && (this.stored !== null || this.#files.length === 0);
  }

  choose(id) {
    if (id) this.#take([], (signal) => api.get(api.path(this.#collection, id), signal));
  }

  #clear() {
    this.#take([], async () => null);
    this.element.querySelector(".drop-zone button").focus();
  }

  #upload(files) {
    const size = format.bytes(files.reduce((sum, { file }) => sum + file.size, 0));
    const report = (verb, share) => {
      const text =
        verb === "Uploading" && share === 1
          ? "Checking the upload…"
          : `${verb} ${size}: ${format.percent(share)}`;
      patch(this.#status, h("p.muted", text), progressBar("Upload", share));
    };
    this.#take(files, async (signal) => {
      const file = await asOneFile(files, (share) => report("Packing", share), signal);
      report("Uploading", 0);
      return api.upload(this.#collection, file, (share) => report("Uploading", share), signal);
    });
  }

  /** Replaces what was there, and whatever was under way, by the result of `obtain`. */
  async #take(files, obtain) {
    this.#work.abort();
    const signal = AbortSignal.any([(this.#work = new AbortController()).signal, this.#pageSignal]);
    [this.#files, this.stored, this.isBusy] = [files, null, true];
    fill(this.#status);
    this.#showControls();
    this.#onChange();
    try {
      const stored = await obtain(signal);
      signal.throwIfAborted();
      this.stored = stored;
      fill(this.#status, stored && this.#describe(stored));
    } catch (error) {
      if (signal.aborted) return;
      showError(this.#status, error);
    }
    this.isBusy = false;
    this.#menu.value = "";
    if (this.stored && files.length === 0) this.#menu.value = this.stored.id;
    if (this.#menu.selectedIndex < 0) this.#menu.value = "";
    this.#showControls();
    this.#onChange();
  }

  #describe({ name, size_bytes, info }) {
    const parts = this.#files.length > 1 && `, from ${format.plural(this.#files.length, "file")}`;
    return [
      h("p", h("strong", name), h("span.muted", ` ${format.bytes(size_bytes)}`, parts)),
      KINDS[this.#collection].describe(info),
    ];
  }

  #showControls() {
    const isEmpty = !this.stored && this.#files.length === 0;
    this.#add.hidden = this.#files.length === 0;
    this.#hint.hidden = !isEmpty;
    this.#remove.hidden = isEmpty;
  }

  /** A tokenizer or labels that come on their own are meant to join the samples. */
  #replaceOrJoin = (files) => (files.every(isCompanion) ? joined(this.#files, files) : files);

  #chooser(label, attributes, combine = (files) => this.#replaceOrJoin(files)) {
    const onchange = () => {
      if (input.files.length > 0) this.#upload(combine(chosenFiles(input)));
      input.value = "";
    };
    const input = h("input", { type: "file", hidden: true, onchange, ...attributes });
    return h(
      "span",
      button(label, () => input.click()),
      input,
    );
  }

  #acceptDrops(zone) {
    const listen = (name, listener) => this.element.addEventListener(name, listener);
    listen("dragover", () => zone.classList.add("over"));
    listen("dragleave", () => zone.classList.remove("over"));
    listen("drop", async ({ dataTransfer }) => {
      zone.classList.remove("over");
      const files = await droppedFiles(dataTransfer).catch((error) =>
        showError(this.#status, error),
      );
      if (files?.length > 0) this.#upload(this.#replaceOrJoin(files));
    });
  }
}
