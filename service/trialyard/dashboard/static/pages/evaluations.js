import { path } from "../api.js";
import { dropdown, pagedTable } from "../controls.js";
import { h } from "../dom.js";
import { dollars, modelOf, percent, runName, score, shortId } from "../format.js";
import { gridCard } from "../parts/grid.js";
import { countsOfEvaluation, progress } from "../parts/outcomes.js";
import {
  benchmarkLink,
  detailCards,
  failureNotice,
  failuresCard,
  pinSummary,
  resultLinks,
  runLink,
  scoreStats,
  warnings,
} from "../parts/results.js";
import { hasEnded } from "../view.js";
import { badge, command, empty, heading, joined, loaded, stat, statsCard, time } from "../widgets.js";
import { namesOf } from "./jobs.js";

const ORIGINS = { job: "Run here", import: "Imported", gateway: "Filed by a client" };

export function evaluationsPage(view) {
  const { benchmark, page } = view.query;
  const source = view.get("evaluations", { params: { benchmark, cursor: page, limit: 30 }, every: 5000 });
  const nameCell = (run) => [
    h("a.strong", { href: runLink(run.job_id, run.id) }, runName(run)),
    h(".muted", joined([benchmarkLink(run.pin.benchmark), run.pin.agent.name, modelOf(run.pin)])),
  ];
  const columns = [
    ["Evaluation", nameCell, "lead"],
    ["State", (run) => badge(run.state)],
    ["Samples", (run) => progress(countsOfEvaluation(run)), "trials"],
    ["Score", (run) => [h("span.narrow.muted", "Score "), score(run.metrics.avg_reward)], "number"],
    ["Coverage", (run) => percent(run.metrics.coverage), "number wide"],
    ["Cost", (run) => dollars(run.metrics.cost_usd), "number"],
    ["Filed", (run) => [time(run.created_at), h(".muted", ORIGINS[run.origin] ?? run.origin)], "when"],
  ];
  const emptyState = empty(
    "No evaluations yet",
    h("p", "Every job makes one. To bring in results from Harbor:"),
    command("trialyard import JOB_FOLDER --benchmark NAME"),
  );
  const benchmarks = namesOf(view.get("benchmarks", { params: { limit: 1000 } }));
  return [
    heading(view, "Evaluations", { below: "The results of jobs, of imports and of Gateway clients." }),
    h(".filters", dropdown(view, "benchmark", "Benchmark", [["", "Any benchmark"], ...benchmarks])),
    h(".card.stacks", pagedTable(view, source, columns, "id", emptyState)),
  ];
}

export function evaluationPage(view, id) {
  const source = view.get(path`evaluations/${id}`, { every: 2000, until: hasEnded });
  return loaded(source, (evaluation) => {
    if (evaluation.job_id) return void location.replace(`#/jobs/${evaluation.job_id}`);
    const live = !evaluation.finished_at;
    const [grid, gridLoaded] = gridCard(view, id, evaluation.pin, live);
    const origin = stat("Origin", ORIGINS[evaluation.origin] ?? evaluation.origin, time(evaluation.created_at));
    return [
      heading(view, runName(evaluation), {
        above: [h("a", { href: "#/evaluations" }, "Evaluations"), shortId(id)],
        beside: badge(evaluation.state),
        below: pinSummary(evaluation.pin),
        actions: resultLinks(id),
      }),
      failureNotice(evaluation),
      warnings(view, evaluation.warnings),
      statsCard(
        "summary",
        [scoreStats(evaluation), origin],
        progress(countsOfEvaluation(evaluation), { inWords: true }),
      ),
      gridLoaded && failuresCard(view, id, live),
      grid,
      gridLoaded && detailCards(view, evaluation),
    ];
  });
}
