// Keeps a page fresh while it is open and visible.

/** Calls `step` every `ms` until it returns something, which is the result, or `signal` aborts. */
export async function poll(signal, ms, step) {
  for (;;) {
    const result = await step();
    if (result) return result;
    await new Promise((resolve) => setTimeout(resolve, ms));
    if (document.hidden) await nextEvent("visibilitychange");
    signal.throwIfAborted();
  }
}

function nextEvent(name) {
  return new Promise((resolve) => document.addEventListener(name, resolve, { once: true }));
}
