// Signs in, then shows the page that the address names.

import { fill, h } from "../common/dom.js";
import { button, heading } from "../common/widgets.js";
import { comparePage } from "../pages/compare.js";
import { jobPage } from "../pages/job.js";
import { jobsPage } from "../pages/jobs.js";
import { newJobPage } from "../pages/new_job.js";
import { signInPage } from "../pages/sign_in.js";
import { uploadPage, uploadsPage } from "../pages/uploads.js";
import { workersPage } from "../pages/workers.js";
import * as api from "./api.js";
import { attempt, showError } from "./parts.js";

const PAGES = {
  jobs: (page) => (page.id ? jobPage : jobsPage)(page),
  models: (page) => (page.id ? uploadPage : uploadsPage)(page, "models"),
  datasets: (page) => (page.id ? uploadPage : uploadsPage)(page, "datasets"),
  workers: workersPage,
  new: newJobPage,
  compare: comparePage,
};

const main = document.querySelector("main");
const otherTabs = new BroadcastChannel("session");
let visit = new AbortController();
let caller = null;
/** The cookie is out of a page's reach and goes when it expires, so this remembers it. */
const SIGNED_IN = "narrowcast.signed-in";
let hasLapsed = false;

async function route(event) {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, id] = (path || "jobs").split("/");
  let isFirstView = true;

  /** Pages draw through this, so that a slow one cannot draw over its successor. */
  function show(title, ...content) {
    signal.throwIfAborted();
    document.title = `${title} · Narrowcast`;
    fill(main, content);
    if (isFirstView && event) scrollTo(0, 0);
    if (event || !isFirstView) main.querySelector("h1")?.focus({ preventScroll: true });
    isFirstView = false;
  }

  for (const each of document.querySelectorAll("nav a")) {
    each.ariaCurrent = each.hash === `#/${name}` ? "page" : null;
  }
  // The last page goes at once: it would pass for this one, and write to this one's history.
  fill(main, h("p.empty.loading", "Loading…"));
  try {
    if (!caller) setCaller(await api.get("v1/session", signal));
    const page = { id, query: new URLSearchParams(query), signal, show };
    if (!caller.access) signInPage(page, hasLapsed, changeCaller);
    else if (!Object.hasOwn(PAGES, name)) throw new api.ApiError(404, "There is no such page.");
    else await PAGES[name]({ ...page, mayWrite: caller.access === "read-write" });
  } catch (error) {
    if (signal.aborted) return;
    const place = h("div");
    showError(place, error);
    const title = error.status === 404 ? "Not found" : "This page did not load";
    const retry = ![403, 404].includes(error.status) && button("Try again", route);
    show(title, heading(title, null, retry), place);
  }
}

function setCaller(known) {
  caller = known;
  if (caller.key_name) localStorage.setItem(SIGNED_IN, "yes");
  hasLapsed = !caller.access && !caller.hasSignedOut && localStorage.getItem(SIGNED_IN) !== null;
  document.body.dataset.access = caller.access ?? "none";
  const signOut = attempt(document.getElementById("account-errors"), async () => {
    await api.remove("v1/session");
    localStorage.removeItem(SIGNED_IN);
    changeCaller({ access: null, hasSignedOut: true });
  });
  const name = `${caller.key_name}${caller.access === "read-only" ? " (read-only)" : ""}`;
  fill(
    document.getElementById("account"),
    caller.key_name && [h("span.muted", name), button("Sign out", signOut, { class: "quiet" })],
  );
}

/** The tabs share one cookie, so a sign-in or a sign-out in one holds for all. */
function changeCaller(known) {
  otherTabs.postMessage(known);
  setCaller(known);
  route(true);
}

function forgetCaller() {
  if (!caller?.access) return;
  setCaller({ access: null });
  route();
}

api.events.addEventListener("unauthorized", forgetCaller);
otherTabs.onmessage = ({ data }) => {
  setCaller(data);
  route();
};
addEventListener("hashchange", route);
// A file that misses its drop zone would otherwise replace the page.
for (const name of ["dragover", "drop"]) {
  addEventListener(
    name,
    (event) => event.dataTransfer.types.includes("Files") && event.preventDefault(),
  );
}
route();
