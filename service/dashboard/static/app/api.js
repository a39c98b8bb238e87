// Calls the HTTP API. A refusal becomes an ApiError with the server's own words.

const UNREACHABLE = "The server cannot be reached. Check the connection and try again.";

/** Dispatches `unauthorized` when the server no longer knows the caller. */
export const events = new EventTarget();
let clockOffset = 0;
let unanswered = null;

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get isPassing() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

export const get = (path, signal) => call("GET", path, { signal });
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

/** With XMLHttpRequest, because `fetch` reports no progress. */
export function upload(collection, file, onProgress, signal) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const form = new FormData();
    form.append("file", file);
    const request = new XMLHttpRequest();
    request.open("POST", path(collection));
    request.responseType = "json";
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    request.onerror = () => reject(new ApiError(0, `The upload broke off. ${UNREACHABLE}`));
    request.onabort = () => reject(signal.reason);
    request.onload = () => {
      if (request.status === 201) resolve(request.response);
      else reject(refusal(request.status, request.response));
    };
    signal.addEventListener("abort", () => request.abort());
    request.send(form);
  });
}

/** Seconds since a time that the server gave, by the server's clock. */
export function secondsSince(time) {
  return Math.max(Date.now() + clockOffset - Date.parse(time), 0) / 1000;
}

async function call(method, where, { body, signal, headers = {} }) {
  if (body) headers["Content-Type"] = "application/json";
  let response, text;
  try {
    response = await fetch(where, { method, signal, headers, body: body && JSON.stringify(body) });
    text = await response.text();
  } catch {
    signal?.throwIfAborted();
    throw new ApiError(0, UNREACHABLE);
  }
  // The header counts whole seconds, so it can only show a large difference.
  const offset = Date.parse(response.headers.get("Date")) - Date.now();
  clockOffset = Math.abs(offset) > 5000 ? offset : 0;
  const answer = response.headers.get("Content-Type")?.includes("json") && text && JSON.parse(text);
  if (!response.ok) throw refusal(response.status, answer);
  return answer;
}

function refusal(status, problem) {
  if (status === 401) events.dispatchEvent(new Event("unauthorized"));
  return new ApiError(status, problem?.detail ?? `The server answered with status ${status}.`);
}
