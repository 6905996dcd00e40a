import { path } from "../api.js";
import { dropdown, tabs } from "../controls.js";
import { h } from "../dom.js";
import {
  asText,
  captioned,
  dotted,
  modelOf,
  number,
  plural,
  range,
  runName,
  score,
  shortId,
  signed,
  words,
} from "../format.js";
import { verdict } from "../parts/attempt.js";
import { errorBar } from "../parts/charts.js";
import { verifierOutput } from "../parts/files.js";
import { outcomeLabel } from "../parts/outcomes.js";
import { transcript } from "../parts/transcript.js";
import {
  badge,
  callout,
  card,
  command,
  empty,
  facts,
  heading,
  list,
  loaded,
  muted,
  stat,
  statsCard,
  table,
} from "../widgets.js";

const VERDICTS = {
  better: ["good", "B is better than A"],
  worse: ["bad", "B is worse than A"],
  inconclusive: ["", "No difference is shown"],
  nothing_paired: ["warn", "No task could be paired"],
};
const CHANGES = { "Worse in B": ["broken", "worsened"], "Better in B": ["fixed", "improved"] };
const BADGES = {
  broken: ["failed", "broken"],
  fixed: ["ok", "fixed"],
  worsened: ["", "lower"],
  improved: ["", "higher"],
};
const NAMES_SHOWN = 12;

const bothEnded = ({ a, b }) => a.state !== "running" && b.state !== "running";

export function comparePage(view) {
  const { a, b } = view.query;
  const runs = view.get("evaluations", { params: { limit: 100 } }).data?.items;
  const label = (run) => dotted([runName(run), run.pin.agent.name, modelOf(run.pin), score(run.metrics.avg_reward)]);
  const choices = [["", "Choose an evaluation"], ...(runs ?? []).map((run) => [run.id, label(run)])];
  const picker = (side, hint) => {
    const control = dropdown(view, side, `Evaluation ${side.toUpperCase()}`, choices, view.query[side], [
      "stepa",
      "stepb",
    ]);
    return h("label.field", `${side.toUpperCase()}, ${hint}`, control);
  };
  const swap = h("a.button", { href: view.link({ a: b, b: a, stepa: null, stepb: null }) }, "Swap");
  const hint =
    runs?.length < 2
      ? "It takes two evaluations. Run a benchmark twice, or import a run."
      : "Tasks are paired by name, and only if they have not changed.";
  const emptyState = () => h(".card", empty("Choose two evaluations", h("p", hint), command("trialyard compare A B")));
  const source = a && b && view.get(path`evaluations/${a}/compare/${b}`, { every: 15_000, until: bothEnded });
  return [
    heading(view, "Compare"),
    h(".pickers", { key: "pickers" }, picker("a", "the baseline"), swap, picker("b", "the candidate")),
    source ? loaded(source, (found) => comparison(view, found)) : emptyState(),
  ];
}

function comparison(view, found) {
  const [tone, conclusion] = VERDICTS[found.verdict] ?? ["", words(found.verdict)];
  const all = Object.values(CHANGES).flatMap((kinds) => kinds.flatMap((kind) => found[kind].items));
  const chosen = all.find(({ task }) => task === view.query.task) ?? all[0];
  const value = (given) => (given == null ? muted("none") : h("code", asText(given)));
  const pinColumns = [
    ["Field", (each) => each.field],
    ["A", (each) => value(each.a)],
    ["B", (each) => value(each.b)],
  ];
  const pins = found.pin_differences.length > 0 && table(pinColumns, found.pin_differences);
  const pinsCard = card(
    "What differs between the pins",
    pins || h("p.muted", "Nothing: both measured the same thing."),
  );
  const changes = found.paired > 0 && Object.keys(CHANGES).map((title) => changeCard(view, title, found, chosen));
  return [
    h("", { key: "verdict" }, callout(tone, h("strong", `${conclusion}.`), list(found.notes))),
    found.difference && difference(found),
    changes && h(".columns", { key: "changes" }, changes),
    chosen && sideBySide(view, found, chosen),
    h(".columns", { key: "pins" }, pinsCard, leftOutCard(found.left_out)),
  ];
}

function leftOutCard(leftOut) {
  const label = (reason) => words(reason).replace(/ [ab]$/, (side) => side.toUpperCase());
  const names = ({ items, count }) =>
    items.slice(0, NAMES_SHOWN).join(", ") + (count > NAMES_SHOWN ? ` and ${number(count - NAMES_SHOWN)} more` : "");
  const groups = Object.entries(leftOut).filter(([, tasks]) => tasks.count > 0);
  const rows = groups.map(([reason, tasks]) => [label(reason), names(tasks)]);
  return rows.length > 0 && card("Tasks left out", facts(Object.fromEntries(rows)));
}

function difference({ a, b, paired, difference: { mean, mean_a, mean_b, interval, p_value } }) {
  const reach = Math.max(Math.abs(interval.low), Math.abs(interval.high)) * 1.15 || 1;
  const link = (side) => h("a", { href: `#/evaluations/${side.id}` }, side.name ?? shortId(side.id));
  const p = p_value < 0.0001 ? "< 0.0001" : Number(p_value.toPrecision(2));
  const stats = [
    stat("A", score(mean_a), link(a)),
    stat("B", score(mean_b), link(b)),
    stat("B minus A", signed(mean), `95% interval ${range(interval, signed)}`),
    stat("p-value", p, `Over ${plural(paired, "paired task")}`),
  ];
  const bar = errorBar(mean, interval, { low: -reach, high: reach }, { zero: true });
  const axis = h(".axis.muted", h("span", "A is better"), h("span", "0"), h("span", "B is better"));
  return statsCard("difference", stats, h(".difference", bar, axis));
}

function changeCard(view, title, found, chosen) {
  const kinds = CHANGES[title];
  const items = kinds.flatMap((kind) => found[kind].items.map((change) => ({ ...change, kind })));
  const count = found[kinds[0]].count + found[kinds[1]].count;
  const onclick = () =>
    requestAnimationFrame(() => document.querySelector('[data-key="Side by side"]')?.scrollIntoView());
  const link = ({ task }) => {
    const href = view.link({ task, stepa: null, stepb: null });
    return h("a", { href, onclick, "aria-current": task === chosen.task && "true" }, task);
  };
  const columns = [
    ["Task", link],
    ["Change", ({ kind }) => badge(...BADGES[kind])],
    ["A", (change) => score(change.a.mean), "number"],
    ["B", (change) => score(change.b.mean), "number"],
  ];
  const content = count ? h(".tall", table(columns, items, "task")) : h("p.muted", "No task.");
  return card(
    title,
    [content, count > items.length && h("p.muted", `The ${items.length} largest changes are listed.`)],
    muted(kinds.map((kind) => `${number(found[kind].count)} ${BADGES[kind][1]}`).join(", ")),
  );
}

function sideBySide(view, found, change) {
  const panel = view.query.tab === "transcript" ? "transcript" : "verifier";
  const column = (side) => {
    const route = path`evaluations/${found[side].id}/samples/${change[side].positions[0]}`;
    const draw = (sample) => [
      h(
        ".toolbar",
        h("span.outcome", h("strong", side.toUpperCase()), outcomeLabel(sample.info.state, sample.reward)),
        h("a", { href: `#/${route}` }, `Open rollout ${sample.rollout}`),
      ),
      panel === "verifier"
        ? [verifierOutput(view, { route }), verdict({ ...sample, ...sample.info }, sample.info)]
        : transcript(view, { route }, side),
    ];
    return h(".panel", { key: route }, loaded(view.get(route), draw));
  };
  const tools = tabs(view, "tab", ["verifier", "transcript"].map(captioned), panel, { kind: "segments" });
  return card("Side by side", [h("h3", change.task), h(".columns", column("a"), column("b"))], tools);
}
