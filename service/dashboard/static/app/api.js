// Calls the HTTP API. A refusal becomes an ApiError with the server's own words.

import { untilAnswered } from "./outage.js";

const UNREACHABLE = "The server cannot be reached. Check the connection and try again.";
/** How long the server may be silent: before a read's answer or a write's, and within a body. */
const PATIENCE_MS = { read: 10_000, write: 30_000, body: 120_000, inspection: 1_800_000 };

/** Dispatches `unauthorized` when the server no longer knows the caller. */
export const events = new EventTarget();
let clockOffset = 0;
let unanswered = null;
let watching = null;

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get isPassing() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

/** A read waits out an outage. So does `ask`, which is for a POST that changes nothing. */
export const get = (path, signal) => untilAnswered(() => call("GET", path, { signal }), signal);
export const ask = (path, body, signal) => untilAnswered(() => post(path, body, signal), signal);
export const post = (path, body, signal) => call("POST", path, { body, signal });
export const change = (path, body) => call("PATCH", path, { body });
export const remove = (path) => call("DELETE", path, {});

export function path(collection, id, part) {
  return ["v1", collection, id && encodeURIComponent(id), part].filter(Boolean).join("/");
}

export function list(collection, filters, signal) {
  const given = Object.entries(filters).filter(([, value]) => value);
  return get(`${path(collection)}?${new URLSearchParams(given)}`, signal);
}

/** The newest items, as many as a menu can offer. */
export async function recent(collection, signal, filters = {}) {
  return (await list(collection, { limit: 200, ...filters }, signal)).items;
}

/** Queues a job. Sending it again after a lost answer cannot queue it twice. */
export async function queue(where, body) {
  const request = JSON.stringify([where, body]);
  if (unanswered?.request !== request) {
    unanswered = { request, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  }
  const job = await call("POST", where, { body, headers: { "Idempotency-Key": unanswered.key } });
  unanswered = null;
  return job;
}

/**
 * Stores a draft, which the server expires if it is never used. With XMLHttpRequest, because
 * `fetch` reports no progress.
 */
export function upload(collection, { fields, files }, onProgress, signal) {
  const request = new XMLHttpRequest();
  let timer;
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const form = new FormData();
    for (const field of Object.entries(fields ?? {})) form.append(...field);
    for (const { path, file } of files) form.append("file", file, path);
    const breakOff = () => {
      reject(failure(0, { detail: `The upload broke off. ${UNREACHABLE}` }));
      request.abort();
    };
    const wait = (ms) => {
      clearTimeout(timer);
      timer = setTimeout(breakOff, ms);
    };
    request.open("POST", `${path(collection)}?draft=true`);
    request.responseType = "json";
    request.upload.onprogress = ({ loaded, total }) => {
      wait(loaded < total ? PATIENCE_MS.write : PATIENCE_MS.inspection);
      onProgress(loaded / total);
    };
    request.onerror = breakOff;
    request.onabort = () => reject(signal.reason);
    request.onload = () => {
      if (request.status === 201) resolve(request.response);
      else reject(failure(request.status, request.response));
    };
    signal.addEventListener("abort", () => request.abort());
    wait(PATIENCE_MS.write);
    request.send(form);
  }).finally(() => clearTimeout(timer));
}

/** Throws unless the file can be had. A browser would report that where few look, if at all. */
export async function checkDownload(where) {
  try {
    await call("GET", where, { headers: { Range: "bytes=0-0" }, patience: PATIENCE_MS.write });
  } catch (error) {
    throw new ApiError(error.status, `The download failed: ${error.message}`);
  }
}

/** Seconds since a time that the server gave, by the server's clock. */
export function secondsSince(time) {
  return Math.max(Date.now() + clockOffset - Date.parse(time), 0) / 1000;
}

async function call(method, where, { body, signal, headers = {}, patience }) {
  if (body) headers["Content-Type"] = "application/json";
  const overdue = new AbortController();
  const wait = (ms) => setTimeout(() => overdue.abort(), ms);
  let timer = wait(patience ?? PATIENCE_MS[method === "GET" ? "read" : "write"]);
  let response, text;
  try {
    const either = AbortSignal.any([overdue.signal, signal].filter(Boolean));
    const content = body && JSON.stringify(body);
    response = await fetch(where, { method, signal: either, headers, body: content });
    clearTimeout(timer);
    timer = wait(PATIENCE_MS.body);
    text = await response.text();
  } catch {
    signal?.throwIfAborted();
    throw failure(0, { detail: UNREACHABLE });
  } finally {
    clearTimeout(timer);
  }
  // The header counts whole seconds, so it can only show a large difference.
  const offset = Date.parse(response.headers.get("Date")) - Date.now();
  clockOffset = Math.abs(offset) > 5000 ? offset : 0;
  const answer = response.headers.get("Content-Type")?.includes("json") && text && JSON.parse(text);
  if (!response.ok) throw failure(response.status, answer);
  return answer;
}

function failure(status, problem) {
  if (status === 401) events.dispatchEvent(new Event("unauthorized"));
  const detail = problem?.detail ?? `The server answered with status ${status}.`;
  const error = new ApiError(status, detail);
  // Whatever met the outage, this read keeps the banner up until it is over.
  if (error.isPassing) {
    watching ??= recent("workers", null, { limit: 1 })
      .catch(() => null)
      .finally(() => (watching = null));
  }
  return error;
}
