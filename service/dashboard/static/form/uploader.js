// Uploads for one form, and deletes again what it stored on the way to the final set of files.

import * as api from "../app/api.js";
import { KINDS } from "./contents.js";

export class Uploader {
  /** The pickers of the form. What one of them holds is not deleted. */
  pickers = [];
  /** The collection of each upload that the server did not have before, by its id. */
  #made = new Map();
  #tidying = null;

  async upload(collection, parts, onProgress, signal) {
    await this.#tidying;
    const [newest] = await api.recent(collection, signal, { limit: 1 });
    const stored = await api.upload(collection, parts, onProgress, signal);
    if (!newest || stored.id > newest.id) this.#made.set(stored.id, collection);
    return stored;
  }

  tidy() {
    // The same files give the same record, so an upload under way may yet turn out to be one.
    if (this.pickers.some((picker) => picker.isBusy)) return;
    const spare = [...this.#made].filter(([id]) => !this.pickers.some((each) => each.holds(id)));
    this.#tidying = Promise.allSettled([this.#tidying, ...spare.map(this.#discard)]);
  }

  #discard = async ([id, collection]) => {
    this.#made.delete(id);
    const filters = { [`${KINDS[collection].noun}_id`]: id, limit: 1 };
    // No filter finds the jobs that checked a model, so the newest of all are looked at too.
    const lists = await Promise.all(
      [filters, { limit: 25 }].map((f) => api.recent("jobs", null, f)),
    );
    const uses = (job) => [job.model_id, job.dataset_id, job.tuned_model_id].includes(id);
    if (!lists.flat().some(uses)) await api.remove(api.path(collection, id));
  };
}
