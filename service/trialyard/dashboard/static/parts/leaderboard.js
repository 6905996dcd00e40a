// A version's leaderboard: the ranked runs, and why the others are not ranked.

import { cursorPager, dropdown } from "../controls.js";
import { h } from "../dom.js";
import { dotted, number, percent, range, score, sentence, shortId } from "../format.js";
import { card, command, empty, joined, loaded, table, time } from "../widgets.js";
import { errorBar, scaleFor, scoreAgainstCost } from "./charts.js";
import { costCell, runLink } from "./results.js";

const POLICIES = [
  ["", "Standard policy"],
  ["strict", "Strict policy"],
];
const COVERAGES = [
  ["", "All trials graded"],
  ["0.95", "95% graded"],
  ["0.9", "90% graded"],
];

const agentAndModel = (entry) => dotted([entry.agent, entry.model]);

function runCell({ name, job_id, evaluation_id, origin, created_at, ...entry }) {
  const about = joined([name ?? shortId(evaluation_id), origin !== "job" && origin, time(created_at)]);
  return [h("a.strong", { href: runLink(job_id, evaluation_id) }, agentAndModel(entry)), h(".muted", about)];
}

const runTable = (columns, entries) => h(".stacks", table(columns, entries, "evaluation_id"));

export function leaderboard(view, route, version) {
  const { policy, coverage, reward_key, page } = view.query;
  const params = { policy, min_coverage: coverage, reward_key, cursor: page };
  const source = view.get(`${route}/leaderboard`, { params, every: 10_000 });
  const rules = [dropdown(view, "policy", "Policy", POLICIES), dropdown(view, "coverage", "Least coverage", COVERAGES)];
  return loaded(source, ({ items, next }) => {
    const keys = [...new Set([reward_key, ...items.map((entry) => entry.reward_key)].filter(Boolean))].sort();
    const scores = [["", "Default reward"], ...keys.map((key) => [key, `Scored by ${key}`])];
    const ranked = items.filter((entry) => entry.rank != null);
    const unranked = items.filter((entry) => entry.rank == null);
    const scale = scaleFor(ranked.flatMap((entry) => [entry.score, entry.interval?.low, entry.interval?.high]));
    const priced = ranked.filter((entry) => entry.cost_per_trial_usd != null);
    const point = (entry) => ({
      cost: entry.cost_per_trial_usd,
      value: entry.score,
      interval: entry.interval,
      label: entry.rank,
      title: agentAndModel(entry),
    });
    const emptyState = empty(
      "No run is ranked yet",
      h("p", "A run is ranked once it has graded every task of this version, with the tasks' own budgets:"),
      command(`trialyard run -d ${version.benchmark}@${version.number} -a AGENT -m PROVIDER/MODEL`),
    );
    const reasons = [
      ["Run", runCell, "lead"],
      ["Why not", (entry) => sentence(entry.reasons.map((reason) => reason.message).join("; ")), "lead"],
      ["Score", (entry) => score(entry.score), "number wide"],
    ];
    const caption = "Each point is labelled with its rank. The line joins the runs that nothing cheaper beats.";
    const chart = priced.length > 0 && [scoreAgainstCost(priced.map(point), scale), h("p.muted", caption)];
    const notRanked = unranked.length > 0 && card("Not ranked", runTable(reasons, unranked));
    const tools = [rules, keys.length > 0 && dropdown(view, "reward_key", "Reward key", scores)];
    return [
      card("Leaderboard", ranked.length ? runTable(columns(scale, ranked[0]), ranked) : emptyState, tools),
      h(".columns", chart && card("Score against cost", chart), notRanked),
      cursorPager(view, next),
    ];
  });
}

function columns(scale, best) {
  const against = (entry) =>
    entry !== best && h("a", { href: `#/compare?a=${entry.evaluation_id}&b=${best.evaluation_id}` }, "Compare");
  const scoreCell = (entry) => [h("strong", score(entry.score)), entry.interval && h(".muted", range(entry.interval))];
  return [
    ["Rank", (entry) => h("span.rank", entry.rank)],
    ["Run", runCell, "grows"],
    ["Score", scoreCell, "number"],
    ["95% interval", (entry) => errorBar(entry.score, entry.interval, scale), "plot trials"],
    ["Coverage", (entry) => percent(entry.coverage), "number wide"],
    ["Rollouts", (entry) => number(entry.rollouts), "number wide"],
    ["Cost a trial", (entry) => costCell(entry.cost_per_trial_usd), "number wide"],
    [h("span.sr-only", "Compare with the best"), against, "number wide"],
  ];
}
