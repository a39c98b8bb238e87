// Names the user's own choice that stands between a job and its limits.

import * as format from "../common/format.js";

const MOST_NAMED = 3;

/** A sentence, or null if the job met its limits or was free to. */
export function causeOfMiss({ spec, limits, verdict }) {
  const missed = limits.filter((limit) => !limit.met);
  if (verdict && verdict !== "rejected" && missed.length === 0) return null;
  if (spec.exact_plan) {
    return "The picked plan was kept, so nothing was searched. Rerun without it for a new search.";
  }
  // Where another limit binds, only a pin that forces an op out of fp32 can be at fault.
  const isBoundElsewhere = missed.length > 0 && missed.every(({ bound_by }) => isLimit(bound_by));
  const rules = spec.rules.filter((rule) => !isBoundElsewhere || !rule.precisions.includes("fp32"));
  if (rules.length === 0) return null;
  const named = rules.slice(0, MOST_NAMED).map(describe);
  if (rules.length > MOST_NAMED) named.push(`${format.count(rules.length - MOST_NAMED)} more`);
  return `Pins held the search back: ${named.join("; ")}. Unpin them and rerun to give it more room.`;
}

function isLimit(bound) {
  return bound != null && bound !== "recipes";
}

function describe({ name, pattern, op_type, precisions }) {
  return `${name ?? pattern ?? op_type} to ${precisions.join(" or ")}`;
}
