// A reply of a model that generates text: how fast it comes, and what it says.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { table } from "../common/table.js";
import { card } from "../common/widgets.js";

export function generationCard({ generation }) {
  const { context, new_tokens, fp32, tuned, full_context, texts } = generation;
  const start = context ? `a prompt of ${format.plural(context, "token")}` : "the encoder's run";
  const about = `A reply is ${format.plural(new_tokens, "new token")} after ${start}.`;
  return card(
    { title: "Generation", about },
    fp32 && tuned && speeds(fp32, tuned),
    full_context && closeness(full_context),
    texts.length > 0 && textsTable(texts),
  );
}

function figure(name, value, ...remark) {
  return h("div", h("dt", name), h("dd.value", value), h("dd.muted", ...remark));
}

function closeness({ length, fp32_perplexity, tuned_perplexity, kl, top1_agreement }) {
  const where = `in texts of ${format.plural(length, "token")}`;
  const original = `fp32: ${format.number(fp32_perplexity)}`;
  return h(
    "dl.figures",
    figure("Same next token as fp32", format.percent(top1_agreement), where),
    figure("KL divergence", format.number(kl), where),
    figure("Perplexity", format.number(tuned_perplexity), original),
  );
}

function speeds(fp32, tuned) {
  const speed = (name, write, before, after, gain) =>
    figure(
      name,
      write(after),
      `fp32: ${write(before)}`,
      gain > 0 && ` · ${format.times(gain)} the speed`,
    );
  const waits = [fp32.first_token_ms, tuned.first_token_ms];
  const rates = [fp32.tokens_per_second, tuned.tokens_per_second];
  return h(
    "dl.figures",
    speed("Time to first token", format.milliseconds, ...waits, waits[1] && waits[0] / waits[1]),
    speed("Tokens a second", format.number, ...rates, rates[0] && rates[1] / rates[0]),
  );
}

function textsTable(texts) {
  const column = (title, cell) => ({ title, kind: "generated", cell });
  return table(
    "Generated texts",
    [
      column("Prompt", ({ prompt }) => h("span.muted", prompt)),
      column("fp32", ({ fp32 }) => fp32),
      column("Tuned", ({ fp32, tuned }) => markDeparture(fp32, tuned)),
    ],
    texts,
  );
}

/** After one different word a text goes its own way, so only that place is of interest. */
function markDeparture(expected, actual) {
  const [theirs, ours] = [expected, actual].map((text) => text.match(/\S+|\s+/g) ?? []);
  const at = ours.findIndex((word, index) => word !== theirs[index]);
  if (at < 0) return actual;
  const mark = h("mark", { title: "The first word that differs from fp32's" }, ours[at]);
  return [ours.slice(0, at).join(""), mark, ours.slice(at + 1).join("")];
}
