// Takes a model or a dataset: files that are dropped or chosen, and what they join on the server.

import * as api from "../app/api.js";
import { isDraft, versionOf } from "../app/labels.js";
import { shortId, showError } from "../app/parts.js";
import { fill, h, patch } from "../common/dom.js";
import * as format from "../common/format.js";
import { button, card, progressBar, select } from "../common/widgets.js";
import { KINDS } from "./contents.js";
import { byEntry, chosenFiles, droppedFiles, isCompanion, isSetting, joined } from "./files.js";

const MOST_LISTED = 200;

export class Picker {
  /** The server's record of what was taken. */
  stored = null;
  isBusy = false;
  hasFailed = false;
  /** Is given the files that come, and returns those that are meant for this picker. */
  sift = (files) => files;
  /** Null, or what the files join: `{ stored: id }` or `{ address }`. */
  #base = null;
  #files = [];
  #collection;
  #kind;
  #onChange;
  #names;
  #work = new AbortController();
  #list = h("ul.pieces", { "aria-label": "Files" });
  #status = h("div.stack");
  #hint;
  #menu;
  #add = this.#chooser("Add files", { multiple: true }, (files) => this.add(files));
  #remove = button("Remove", () => this.#drop(null, []), { class: "quiet" });

  constructor(collection, recent, onChange, { allowsHub, ...kind } = {}) {
    [this.#collection, this.#onChange] = [collection, onChange];
    const { noun, title, hint } = (this.#kind = { ...KINDS[collection], ...kind });
    this.#names = new Map(recent.map((stored) => [stored.id, nameOf(stored)]));
    const choices = [["", `Stored ${collection}`], ...this.#names];
    this.#menu = select(`Stored ${noun}`, choices, "", (id) =>
      id ? this.choose(id) : this.#take(null, this.#files),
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
      allowsHub && hubField((address) => this.#replace({ address }, [])),
    );
    this.element = card({ title, tools: this.#remove }, zone, this.#list, this.#status);
    this.element.classList.add("picker");
    this.#acceptDrops(zone);
    this.#showPieces();
  }

  /** The id to `choose` after a reload. Files that are not yet on the server cannot be kept. */
  get id() {
    return this.stored?.id ?? this.#base?.stored;
  }

  /** Whether the user brought the file, and did not pick one that has a history of its own. */
  get isBrought() {
    return Boolean(this.stored) && (!this.#base?.stored || isDraft(this.stored));
  }

  choose(id) {
    if (id) this.#replace({ stored: id }, []);
  }

  add(files) {
    if (files.length > 0) this.#take(this.#base, joined(this.#files, files));
  }

  /** A tokenizer or labels that come on their own are meant to join what is there. */
  receive(files) {
    if (files.every(isCompanion)) this.add(files);
    else this.#replace(null, files);
  }

  /** Companions that came first stay. So do the settings of data, which are the model's. */
  #replace(base, files) {
    const hadMain = this.#base || !this.#files.every(isCompanion);
    const stays = (each) => !hadMain || (this.#kind.keepsSettings && isSetting(each));
    const brought = new Set(files.map(({ path }) => path.split("/").at(-1)));
    const kept = this.#files.filter((each) => stays(each) && !brought.has(each.path));
    this.#take(base, [...kept, ...files]);
  }

  #drop(base, files) {
    this.#take(base, files);
    this.element.querySelector(".drop-zone button").focus();
  }

  /** Replaces what was there, and whatever was under way. */
  async #take(base, files) {
    this.#work.abort();
    const { signal } = (this.#work = new AbortController());
    [this.#base, this.#files] = [base, files];
    this.stored = null;
    [this.isBusy, this.hasFailed] = [true, false];
    fill(this.#status);
    this.#showPieces();
    this.#onChange();
    try {
      const stored = await this.#obtain(signal);
      signal.throwIfAborted();
      this.stored = stored;
      fill(this.#status, this.#describe());
    } catch (error) {
      if (!signal.aborted) this.#showFailure(error);
    }
    if (!signal.aborted) {
      this.isBusy = false;
      this.#showPieces();
      this.#onChange();
    }
  }

  async #obtain(signal) {
    const [base, files] = [this.#base, this.#files];
    if (!base && files.every(this.#kind.awaitsMore)) return null;
    if (base?.stored && files.length === 0) {
      const stored = await api.get(api.path(this.#collection, base.stored), signal);
      this.#names.set(stored.id, nameOf(stored));
      return stored;
    }
    const size = format.bytes(files.reduce((sum, { file }) => sum + file.size, 0));
    const rest = base?.address ? "Downloading from the Hub…" : "Checking the upload…";
    const report = (share) => {
      const text = share === 1 ? rest : `Uploading ${size}: ${format.percent(share)}`;
      if (!signal.aborted) patch(this.#status, h("p.muted", text), progressBar("Upload", share));
    };
    report(0);
    return api.upload(this.#collection, { fields: base, files }, report, signal);
  }

  #showFailure(error) {
    this.hasFailed = true;
    showError(this.#status, error);
    if ([404, 413, 422].includes(error.status)) return;
    const retry = button("Retry", () => this.#drop(this.#base, this.#files));
    this.#status.append(h("div.actions", h("span.muted", "The upload did not finish."), retry));
  }

  #describe() {
    if (!this.stored) {
      const { title } = this.#kind;
      return (
        this.#files.length > 0 && h("p.muted", `Waiting for the ${title.toLowerCase()} itself.`)
      );
    }
    const { name, size_bytes, info } = this.stored;
    return [
      h("p", h("strong", name), h("span.muted", ` ${format.bytes(size_bytes)}`)),
      this.#kind.describe(info),
    ];
  }

  #showPieces() {
    const [base, files] = [this.#base, this.#files];
    const piece = (name, size, remove) =>
      h(
        "li",
        h("span", name),
        h("span.muted", size),
        button("Remove", remove, { class: "quiet", "aria-label": `Remove ${name}` }),
      );
    const entry = ([name, held]) => {
      const size = name.endsWith("/")
        ? format.plural(held.length, "file")
        : format.bytes(held[0].file.size);
      const others = () => [...new Set(files).difference(new Set(held))];
      return piece(name, size, () => this.#drop(base, others()));
    };
    // Among thousands of images, the few other files must still be within reach.
    const rank = ([name]) => Number(!isCompanion({ path: name.split("/").at(-1) }));
    const entries = [...byEntry(files)].sort((a, b) => rank(a) - rank(b));
    const baseName = base?.address ?? this.#names.get(base?.stored) ?? "The stored upload";
    fill(
      this.#list,
      base && piece(baseName, null, () => this.#drop(null, files)),
      entries.slice(0, MOST_LISTED).map(entry),
      entries.length > MOST_LISTED &&
        h("li.muted", `and ${format.count(entries.length - MOST_LISTED)} more`),
    );
    const count = files.length + (base ? 1 : 0);
    this.#list.hidden = count === 0 || (count === 1 && Boolean(this.stored));
    this.#add.hidden = this.#remove.hidden = count === 0;
    this.#hint.hidden = Boolean(base) || !files.every(this.#kind.awaitsMore);
    this.#menu.value = base?.stored ?? "";
    if (this.#menu.selectedIndex < 0) this.#menu.value = "";
  }

  #chooser(label, attributes, take = (files) => this.receive(files)) {
    const onchange = () => {
      take(this.sift(chosenFiles(input)));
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
      this.receive(this.sift(files ?? []));
    });
  }
}

/** Many files are called model.onnx, and it is by their size that people know them. */
function nameOf(stored) {
  const { id, name, size_bytes } = stored;
  return `${name} ${versionOf(stored)}, ${format.bytes(size_bytes)} (${shortId(id)})`;
}

function hubField(onFetch) {
  const fetch = (event) => {
    event.preventDefault(); // Enter would start the job
    const path = input.value
      .trim()
      .replace(/^(hf:\/\/|https:\/\/huggingface\.co\/)/, "")
      .replace(/^([^/]+\/[^/]+)\/(tree|blob|resolve)\//, "$1@");
    if (path) onFetch(`hf://${path}`);
  };
  const input = h("input", {
    "aria-label": "Hub address",
    placeholder: "hf://OWNER/REPO",
    onkeydown: (event) => event.key === "Enter" && fetch(event),
  });
  return h("div.hub", input, button("Fetch", fetch));
}
