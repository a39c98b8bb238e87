// Keeps a page fresh while it is open and visible.

/** Calls `step` every `ms` until it returns true, or `signal` aborts. */
export async function poll(signal, ms, step) {
  while (!(await step())) {
    await new Promise((resolve) => setTimeout(resolve, ms));
    if (document.hidden) await nextEvent("visibilitychange");
    signal.throwIfAborted();
  }
}

function nextEvent(name) {
  return new Promise((resolve) => document.addEventListener(name, resolve, { once: true }));
}
