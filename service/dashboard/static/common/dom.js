// Builds and updates elements. Strings only ever become text nodes, never markup.

const PROPERTIES = new Set(["value", "checked"]);

/** `h("a.button", { href, onclick }, "Text")`. Null and false are left out everywhere. */
export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  // Children first: a select takes its value only once it has options.
  element.append(...present(content));
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (PROPERTIES.has(name)) element[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  return element;
}

export function fill(parent, ...content) {
  parent.replaceChildren(...present(content));
}

/**
 * Like `fill`, but keeps the nodes that have not changed, so that polling takes away neither the
 * focus nor a selection. Elements with a `data-key` are matched by it, the others by position.
 */
export function patch(parent, ...content) {
  const fresh = present(content).map((each) => (each instanceof Node ? each : new Text(each)));
  const keyOf = (node, index) => `${node.nodeName} ${node.dataset?.key ?? index}`;
  const known = new Map([...parent.childNodes].map((node, index) => [keyOf(node, index), node]));
  const wanted = fresh.map((node, index) => reuse(known.get(keyOf(node, index)), node));
  const kept = new Set(wanted);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  wanted.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index]);
  });
}

function reuse(old, fresh) {
  if (!old) return fresh;
  if (old.isEqualNode(fresh)) return old;
  // A changed control may have other listeners.
  if (!(old instanceof Element) || old.matches("button, input, select")) return fresh;
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  patch(old, ...fresh.childNodes);
  return old;
}

function present(content) {
  return content.flat(Infinity).filter((each) => each != null && each !== false && each !== "");
}

export function saveJson(name, value) {
  const blob = new Blob([JSON.stringify(value, null, 2)], { type: "application/json" });
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
