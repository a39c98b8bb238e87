// Keeps a page fresh while it is open and visible, and outlasts a server's restart.

import { fill } from "../common/dom.js";
import { notice } from "../common/widgets.js";

const RETRY_MS = 3000;

/** Calls `step` every `ms` until it returns true, or `signal` aborts. */
export async function poll(signal, ms, step) {
  const banner = document.getElementById("connection");
  try {
    for (;;) {
      let wait = ms;
      try {
        if (await step()) return;
        fill(banner);
      } catch (error) {
        if (!error.isPassing) throw error;
        if (!banner.firstChild)
          fill(banner, notice("warning", "The server does not answer. Retrying…"));
        wait = RETRY_MS;
      }
      await new Promise((resolve) => setTimeout(resolve, wait));
      if (document.hidden) await nextEvent("visibilitychange");
      signal.throwIfAborted();
    }
  } finally {
    fill(banner);
  }
}

function nextEvent(name) {
  return new Promise((resolve) => document.addEventListener(name, resolve, { once: true }));
}
