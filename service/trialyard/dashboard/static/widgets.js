// The elements that pages use to show things. Those that take input are in controls.js.

import { h } from "./dom.js";
import { ago, words } from "./format.js";

const TONES = {
  good: ["completed", "active", "delivered", "allowed", "ok", "closed"],
  busy: ["running"],
  warn: ["paused", "draining", "drained", "retrying", "timed_out", "untested"],
  bad: ["failed", "unhealthy", "lost", "denied", "error", "open"],
};

export function badge(state, label = words(state)) {
  return h("span.badge", { class: Object.keys(TONES).find((tone) => TONES[tone].includes(state)) }, label);
}

export const muted = (...content) => h("span.muted", content);
export const time = (at) => h("time", { datetime: at, title: new Date(at).toLocaleString() }, ago(at));
export const joined = (parts, between = " · ") =>
  parts.filter(Boolean).flatMap((part, at) => [at ? between : "", part]);
export const callout = (tone, ...content) => h(".callout", { class: tone }, content);
export const command = (text) => h("pre.command", { tabindex: 0 }, text);
export const empty = (title, ...content) => h(".empty", h("h3", title), content);

export function heading(view, title, { above, beside, below, actions } = {}) {
  view.title = title;
  return h(
    ".heading",
    { key: "heading" },
    h("", h(".crumbs", joined(above ?? [], " / ")), h(".title", h("h1", title), beside), h("p.muted", below)),
    h(".actions", actions),
  );
}

export function card(title, content, tools) {
  const head = h(".card-head", h("h2", title), h(".actions", tools));
  return h("section.card", { key: title, "aria-label": title }, head, content);
}

export function stat(label, value, ...below) {
  return h(".stat", { key: label }, h(".label", label), h(".value", value), h(".muted", below));
}

export const statsCard = (key, stats, below) => h(".card", { key }, h(".stats", stats), below);

/** A definition list of an object's entries, without the empty ones. */
export function facts(pairs) {
  const given = Object.entries(pairs).filter(([, value]) => value != null && value !== false && value.length !== 0);
  const entries = given.map(([name, value]) => [h("dt", name), h("dd", value)]);
  return h("dl.facts", entries);
}

/**
 * A table. Each column is [heading, cell function, class], and a narrow screen leaves out those of the class `wide`.
 * `keyField` names the field that identifies a row.
 */
export function table(columns, rows, keyField) {
  const shown = columns.filter(Boolean);
  const cells = (row) => shown.map(([, cell, kind]) => h("td", { class: kind }, cell(row)));
  const head = shown.map(([name, , kind]) => h("th", { class: kind, scope: "col" }, name));
  const body = rows.map((row) => h("tr", { key: keyField && row[keyField] }, cells(row)));
  return h(".scrolls", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export function findingText({ file, task, line, field, message }) {
  return [[file ?? task, line && `line ${line}`].filter(Boolean).join(", "), field, message].filter(Boolean).join(": ");
}

export function errorBox(error) {
  const findings = (error.findings ?? []).map(findingText);
  // The detail repeats the first findings.
  const title = findings.length ? error.message.split(`: ${findings[0]}`)[0] : error.message;
  return h(".callout.bad", { role: "alert" }, h("strong", title), list(findings));
}

const listItem = (item) => h("li", item);
export const list = (items) => items.length > 0 && h("ul", items.map(listItem));

/** Shows `draw(data)` once a source has loaded, and until then a placeholder or its error. */
export function loaded(source, draw) {
  if (source.error) return errorBox(source.error);
  return source.data === undefined ? h("p.loading", "Loading…") : draw(source.data);
}
