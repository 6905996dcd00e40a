// A short way to write Preact elements. A string only ever becomes a text node or an attribute's value.

import { createElement, isValidElement, render } from "./vendor/preact.mjs";

/**
 * Makes an element, as in h("a.button.primary", { href }, "Text"). The tag defaults to div, and props are optional.
 * A `key` keeps the element's focus, scroll position and input when its siblings change. It is also set as `data-key`.
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const props = rest[0]?.constructor === Object ? { ...rest.shift() } : {};
  // Preact would write "false", which a selector such as [aria-current] matches.
  for (const name in props) if (name.startsWith("aria-") && props[name] === false) delete props[name];
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return createElement(tag || "div", { ...props, "data-key": props.key }, flatten(rest));
}

/** Makes `parent` show `children`, and changes only what differs from the last call. */
export const update = (parent, children) => render(flatten([children]), parent);

function flatten(children) {
  const shown = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  return shown.map((child) => (isValidElement(child) ? child : String(child)));
}
