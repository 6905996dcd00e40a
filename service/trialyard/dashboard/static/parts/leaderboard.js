// A version's runs: those that can be ranked, and why the others cannot.

import { h } from "../dom.js";
import { dollars, number, percent, range, score, sentence, shortId } from "../format.js";
import { card, choice, command, cursorPager, empty, joined, loaded, muted, table, time } from "../widgets.js";
import { errorBar, scaleFor, scoreAgainstCost } from "./charts.js";
import { runLink } from "./results.js";

const POLICIES = [
  ["", "Standard policy"],
  ["strict", "Strict policy"],
];
const COVERAGES = [
  ["", "All trials graded"],
  ["0.95", "95% graded"],
  ["0.9", "90% graded"],
];

const contestant = (entry) => joined([entry.agent, entry.model]).join("");

function named(entry) {
  const about = [
    entry.name ?? shortId(entry.evaluation_id),
    entry.origin !== "job" && entry.origin,
    time(entry.created_at),
  ];
  return [
    h("a.strong", { href: runLink(entry.job_id, entry.evaluation_id) }, contestant(entry)),
    h(".muted", joined(about)),
  ];
}

export function leaderboard(view, route, version) {
  const { policy, coverage, reward_key, page } = view.query;
  const source = view.get(`${route}/leaderboard`, {
    params: { policy, min_coverage: coverage, reward_key, cursor: page },
    every: 10_000,
  });
  const rules = [choice(view, "policy", "Policy", POLICIES), choice(view, "coverage", "Least coverage", COVERAGES)];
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
      title: contestant(entry),
    });
    const nothing = empty(
      "No run is ranked yet",
      h("p", "A run is ranked once it has graded every task of this version, with the tasks' own budgets:"),
      command(`trialyard run -d ${version.benchmark}@${version.number} -a AGENT -m PROVIDER/MODEL`),
    );
    const reasons = [
      ["Run", named, "lead"],
      ["Why not", (entry) => sentence(entry.reasons.map((reason) => reason.message).join("; ")), "lead"],
      ["Score", (entry) => score(entry.score), "number wide"],
    ];
    const key = h(
      "p.muted",
      "Each point is labelled with its rank. The line joins the runs that nothing cheaper beats.",
    );
    return [
      card(
        "Leaderboard",
        ranked.length
          ? h(
              ".stacks",
              table(columns(scale, ranked[0]), ranked, (entry) => entry.evaluation_id),
            )
          : nothing,
        [rules, keys.length > 0 && choice(view, "reward_key", "Reward key", scores)],
      ),
      h(
        ".columns",
        priced.length > 0 && card("Score against cost", [scoreAgainstCost(priced.map(point), scale), key]),
        unranked.length > 0 &&
          card(
            "Not ranked",
            h(
              ".stacks",
              table(reasons, unranked, (entry) => entry.evaluation_id),
            ),
          ),
      ),
      cursorPager(view, next),
    ];
  });
}

function columns(scale, best) {
  const against = (entry) =>
    entry !== best && h("a", { href: `#/compare?a=${entry.evaluation_id}&b=${best.evaluation_id}` }, "Compare");
  return [
    ["Rank", (entry) => h("span.rank", entry.rank)],
    ["Run", named, "grows"],
    [
      "Score",
      (entry) => [h("strong", score(entry.score)), entry.interval && h(".muted", range(entry.interval))],
      "number",
    ],
    ["95% interval", (entry) => errorBar(entry.score, entry.interval, scale), "plot trials"],
    ["Coverage", (entry) => percent(entry.coverage), "number wide"],
    ["Rollouts", (entry) => number(entry.rollouts), "number wide"],
    [
      "Cost a trial",
      (entry) => (entry.cost_per_trial_usd == null ? muted("–") : dollars(entry.cost_per_trial_usd)),
      "number wide",
    ],
    [h("span.unseen", "Compare with the best"), against, "number wide"],
  ];
}
