// Trades an API key for a cookie. The key itself is not kept.

import * as api from "../app/api.js";
import { attempt } from "../app/parts.js";
import { h } from "../common/dom.js";
import { notice } from "../common/widgets.js";

export function signInPage({ show }, hasLapsed, onSignedIn) {
  const key = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const errors = h("div.errors");
  const onsubmit = attempt(errors, async () => {
    onSignedIn(await api.post("v1/session", { api_key: key.value }));
  });
  show(
    "Sign in",
    h(
      "form.card.sign-in",
      { onsubmit },
      h("h1", "Sign in"),
      hasLapsed && notice("warning", "Your sign-in has expired, or its key was revoked."),
      h(
        "p.muted",
        "This server needs an API key. ",
        h("code", "narrowcast keys create"),
        " makes one.",
      ),
      h("label.field", h("span", "API key"), key),
      errors,
      h("button.primary", "Sign in"),
    ),
  );
  key.focus();
}
