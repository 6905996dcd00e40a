// An ATIF trajectory as a conversation. Only one page of its steps is ever in the document.

import { collapsible, dropdown, offsetOf, pager, searchBox } from "../controls.js";
import { h } from "../dom.js";
import { asText, compactNumber, dollars, dotted, number, plainText, plural, timeOfDay } from "../format.js";
import { badge, callout, empty, joined, loaded, muted } from "../widgets.js";
import { withFiles } from "./files.js";

const STEPS = 50;
const SHORT_TEXT = 2000;
const LONG_TEXT = 200_000;
const SPEAKERS = { user: "User", agent: "Agent", system: "System" };
const TRANSCRIPT = /^(?:steps\/([^/]+)\/)?agent\/trajectory\.json$/;

/** Shows a run's transcript. `side` is a suffix that keeps apart the query parameters of two on one page. */
export function transcript(view, run, side = "") {
  return withFiles(view, run, TRANSCRIPT, (files) => {
    const found = files.map((file) => file.path.match(TRANSCRIPT));
    if (!found.length && !run.live) return empty("This trial has no transcript");
    if (!found.length)
      return empty("The transcript appears when the agent has ended", h("p", "Until then, see the log."));
    const stages = found.map(([, stage]) => stage).filter(Boolean);
    const stage = stages.find((name) => name === view.query[`stage${side}`]) ?? stages[0];
    const params = { attempt: run.attempt, stage };
    const source = view.get(`${run.route}/transcript`, { params, slot: `${run.attempt} ${stage}` });
    const stagePicker = stages.length > 1 && dropdown(view, `stage${side}`, "Stage", stages, stage, [`step${side}`]);
    return loaded(source, (trajectory) =>
      trajectoryPanel(view, trajectory, side, stagePicker, `${run.route} ${stage}`),
    );
  });
}

function trajectoryPanel(view, trajectory, side, stagePicker, key) {
  const [findName, pageName] = [`find${side}`, `step${side}`];
  const steps = matching(trajectory, view.query[findName]?.toLowerCase());
  const totals = trajectory.final_metrics ?? {};
  const about = [
    plural(trajectory.steps.length, "step"),
    trajectory.agent.model_name,
    usage(totals.total_prompt_tokens, totals.total_completion_tokens, totals.total_cost_usd),
  ];
  const referred = new Set(trajectory.steps.flatMap(resultsOf).flatMap(subagentIds));
  const unreferred = (trajectory.subagent_trajectories ?? []).filter((child) => !referred.has(child.trajectory_id));
  const subagents = unreferred.slice(0, STEPS).map((child) => subagent(view, child, key));
  const pages = (key) => h("", { key }, pager(view, "Steps", steps.length, STEPS, pageName));
  const search = searchBox(view, "Find in the transcript", findName, pageName);
  const shown = steps.slice(offsetOf(view, pageName)).slice(0, STEPS);
  return [
    h(".toolbar", muted(joined(about)), h(".actions", stagePicker, search)),
    trajectory.notes && callout("warn", trajectory.notes),
    pages("above"),
    steps.length ? conversation(view, trajectory, shown, key) : empty("No step matches"),
    pages("below"),
    subagents.length > 0 && h(".folds", subagents),
  ];
}

const searchable = new WeakMap();

function matching({ steps }, wanted) {
  if (!wanted) return steps;
  const textsOf = (value) => (value && typeof value === "object" ? Object.values(value).flatMap(textsOf) : [value]);
  const textOf = (step) =>
    textsOf([step.message, step.reasoning_content, step.tool_calls, step.observation]).join("\n").toLowerCase();
  if (!searchable.has(steps)) searchable.set(steps, steps.map(textOf));
  return steps.filter((_, at) => searchable.get(steps)[at].includes(wanted));
}

const resultsOf = (step) => step.observation?.results ?? [];
const textOf = (content) =>
  Array.isArray(content) ? content.map((part) => part.text ?? `[${part.type}]`).join("\n") : (content ?? "");
const failed = (result) => result.extra?.is_error === true || result.extra?.tool_result_is_error === true;

const subagentIds = (result) => (result.subagent_trajectory_ref ?? []).map((ref) => ref.trajectory_id);
const usage = (input, output, cost) =>
  dotted([input != null && `${compactNumber(input)} in, ${compactNumber(output)} out`, cost != null && dollars(cost)]);

function conversation(view, trajectory, steps, key) {
  const items = steps.map((step) => stepItem(view, trajectory, step, `${key} ${step.step_id}`));
  return h("ol.conversation", items);
}

function stepItem(view, trajectory, step, key) {
  const { prompt_tokens, completion_tokens, cost_usd } = step.metrics ?? {};
  const used = usage(prompt_tokens, completion_tokens, cost_usd);
  const about = joined([`#${step.step_id}`, step.timestamp && timeOfDay(step.timestamp), used]);
  const results = Object.groupBy(resultsOf(step), (result) => result.source_call_id ?? "");
  const shown = (found, at) => found.map((result, index) => toolResult(view, trajectory, result, `${at} ${index}`));
  const summary = (name, value) => [h("strong", name), h("code.excerpt", excerpt(value))];
  const calls = (step.tool_calls ?? []).map((call, index) => {
    const own = results[call.tool_call_id] ?? [];
    const head = [summary(call.function_name, call.arguments), own.some(failed) && badge("error")];
    const content = () => [callArguments(view, call, `${key} ${index}`), shown(own, `${key} ${index}`)];
    return collapsible(view, `${key} call ${index}`, head, content);
  });
  if (results[""]) {
    const head = summary("Output", textOf(results[""][0].content));
    calls.push(collapsible(view, `${key} results`, head, () => shown(results[""], key)));
  }
  const reasoning = () => expandableText(view, "p.prose", step.reasoning_content, `${key} reasoning`);
  return h(
    "li",
    { class: step.source in SPEAKERS && step.source, key },
    h(".speaker", h("strong", SPEAKERS[step.source] ?? step.source), muted(about)),
    step.reasoning_content && h(".folds", collapsible(view, `${key} reasoning`, muted("Reasoning"), reasoning)),
    expandableText(view, "p.prose", textOf(step.message), key),
    calls.length > 0 && h(".folds", calls),
  );
}

function excerpt(value) {
  const first = typeof value === "string" ? value : Object.values(value)[0];
  return (asText(first) ?? "").slice(0, 200);
}

function callArguments(view, call, key) {
  return Object.entries(call.arguments).map(([name, value]) => [
    h(".label", name),
    expandableText(view, "pre", asText(value, 2), `${key} argument ${name}`),
  ]);
}

function toolResult(view, trajectory, result, key) {
  const ids = subagentIds(result);
  const children = (trajectory.subagent_trajectories ?? []).filter((child) => ids.includes(child.trajectory_id));
  return [
    children.map((child) => subagent(view, child, key)),
    h(".label", failed(result) ? "error" : "result"),
    expandableText(view, "pre", textOf(result.content) || "(nothing)", `${key} result`),
  ];
}

function subagent(view, child, parentKey) {
  const key = `${parentKey} ${child.trajectory_id}`;
  const count = view.state[`steps ${key}`] ?? STEPS;
  const more = h("button", { onclick: () => view.set({ [`steps ${key}`]: count + STEPS }) }, "More steps");
  const summary = [h("strong", "Subagent"), muted(`${child.trajectory_id} · ${plural(child.steps.length, "step")}`)];
  const steps = () => conversation(view, child, child.steps.slice(0, count), key);
  return collapsible(view, key, summary, () => [steps(), child.steps.length > count && more]);
}

function expandableText(view, selector, text, key) {
  const limit = view.state[`text ${key}`] ?? SHORT_TEXT;
  const more = () => view.set({ [`text ${key}`]: limit + LONG_TEXT });
  return [
    text.trim() && h(selector, plainText(text.slice(0, limit)).trimEnd()),
    text.length > limit && h("button.link", { onclick: more }, `Show more (${number(text.length - limit)} characters)`),
  ];
}
