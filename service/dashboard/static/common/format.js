// Figures as text. A missing figure is a dash.

import { FIXED_TARGETS, GPU_TARGETS } from "./schema.js";

export const EMULATED = "emulated, latency not measured";
const SOFTWARE = "software adapter, latency not measured";
export const WEIGHTS_ONLY = "Weights only";
export const MISSING = "–";
const LOCALE = "en-US";

const orMissing =
  (format) =>
  (value, ...options) =>
    value == null ? MISSING : format(value, ...options).replace(/^-/, "−");

export const count = orMissing((value) => value.toLocaleString(LOCALE));

export const number = orMissing((value, digits = 3) => {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-5 || size >= 1e9)) return value.toExponential(1);
  if (size >= 10 ** digits) return count(Math.round(value));
  return value.toLocaleString(LOCALE, { maximumSignificantDigits: digits });
});

export const percent = orMissing((share) => {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${(share * 100).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`;
});

export const times = orMissing((factor) => `${factor.toFixed(2)}×`);

export const milliseconds = orMissing((ms) =>
  ms !== 0 && Math.abs(ms) < 0.1 ? `${number(ms * 1000, 2)} µs` : `${number(ms)} ms`,
);

export const bytes = orMissing((size) => {
  for (const [unit, scale] of [
    ["GB", 1e9],
    ["MB", 1e6],
    ["kB", 1e3],
  ]) {
    if (Math.abs(size) >= scale) return `${(size / scale).toFixed(1)} ${unit}`;
  }
  return `${size} B`;
});

export const duration = orMissing((seconds) => {
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
});

export function plural(amount, noun) {
  return `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

export function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function shape(dims) {
  return dims ? `[${dims.map((dim) => dim ?? "?").join(", ")}]` : "any shape";
}

/** Why a report has no times, or nothing if its machine was timed. */
export function whyUntimed({ emulated, environment }) {
  if (emulated) return EMULATED;
  return environment.software_adapter ? SOFTWARE : null;
}

/** Where a job's figures were measured: "cpu, batch 8, 1 thread". */
export function deployment({ target, batch_size, threads }) {
  if (FIXED_TARGETS.includes(target)) return `${target}, fixed shapes`;
  const cores = threads ? plural(threads, "thread") : "all cores";
  const batch = batch_size ? `batch ${batch_size}` : "any batch, timed at 1";
  return `${target}, ${batch}${GPU_TARGETS.includes(target) ? "" : `, ${cores}`}`;
}

/** What a model needs where it is deployed, a phrase each. */
export function needs(requires) {
  const { runtime, onnxruntime, graph_optimizations, compute_capability, batch_size } = requires;
  return [
    runtime ?? `ONNX Runtime ${onnxruntime} or later`,
    !runtime && graph_optimizations && "graph optimizations on",
    compute_capability && `compute capability ${compute_capability} or later`,
    batch_size && `batches of ${batch_size} only`,
    ...Object.entries(requires.shapes ?? {}).map(([name, sizes]) => `${name} ${shape(sizes)}`),
  ].filter(Boolean);
}

/** An op with narrow weights may still compute in fp32. */
export function arithmetic({ coverage, plan }) {
  return coverage === 0 && Object.keys(plan.recipes).length > 0 ? WEIGHTS_ONLY : percent(coverage);
}

/** A job's limits on size and speed: "at most 30.0 MB". */
export function limits({ max_size, min_speedup }) {
  const size = max_size > 1 ? bytes(max_size) : `${percent(max_size)} of the size`;
  const given = [max_size && `at most ${size}`, min_speedup && `at least ${times(min_speedup)}`];
  return given.filter(Boolean);
}

/** Any option's value, on one line. */
export function option(value) {
  if (value == null) return MISSING;
  if (typeof value !== "object") return String(value);
  if (Array.isArray(value)) {
    return value.map(option).join(typeof value[0] === "object" ? "; " : ", ") || MISSING;
  }
  const given = Object.entries(value).filter(([, each]) => option(each) !== MISSING);
  return given.map(([name, each]) => `${name} ${option(each)}`).join(", ") || MISSING;
}
