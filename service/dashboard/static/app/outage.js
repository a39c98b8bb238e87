// The one way to meet an outage: a banner, and reads that try again.

import { fill } from "../common/dom.js";
import { notice } from "../common/widgets.js";

const RETRY_MS = 2000;
const banner = document.getElementById("connection");
let waiting = 0;

/** Calls `read` until the server answers it, or `signal` aborts. */
export async function untilAnswered(read, signal) {
  let hasFailed = false;
  try {
    for (;;) {
      try {
        return await read();
      } catch (error) {
        if (!error.isPassing) throw error;
      }
      if (!hasFailed && waiting++ === 0) {
        fill(banner, notice("warning", "The server does not answer. Retrying…"));
      }
      hasFailed = true;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      signal?.throwIfAborted();
    }
  } finally {
    if (hasFailed && --waiting === 0) fill(banner);
  }
}
