import { hasScope, path, url } from "../api.js";
import { collapsible, cursorPager, dropdown, pagedTable, searchBox, tabs } from "../controls.js";
import { h } from "../dom.js";
import { asText, bytes, captioned, duration, number, plural, shortId } from "../format.js";
import { leaderboard } from "../parts/leaderboard.js";
import { warnings } from "../parts/results.js";
import { badge, card, command, empty, facts, heading, joined, loaded, muted, table, time } from "../widgets.js";

const NAMES_SHOWN = 300;

export function benchmarksPage(view) {
  const source = view.get("benchmarks", { params: { cursor: view.query.page }, every: 5000 });
  const columns = [
    ["Benchmark", ({ name }) => h("a.strong", { href: path`#/benchmarks/${name}` }, name)],
    ["Versions", (benchmark) => number(benchmark.versions), "number"],
    ["First pushed", (benchmark) => time(benchmark.created_at), "number"],
  ];
  const emptyState = empty(
    "No benchmarks yet",
    h("p", "Upload one with a new job, or from a terminal:"),
    command(`TRIALYARD_URL=${location.origin} trialyard push TASKS`),
  );
  return [heading(view, "Benchmarks"), h(".card", pagedTable(view, source, columns, "name", emptyState))];
}

export function benchmarkPage(view, name) {
  const all = view.get(path`benchmarks/${name}/versions`, { params: { limit: 200 }, every: 10_000 });
  return loaded(view.get(path`benchmarks/${name}/versions/${view.query.version || "latest"}`), (version) => {
    const versions = all.data?.items ?? [version];
    const route = path`benchmarks/${name}/versions/${version.id}`;
    const panels = {
      leaderboard: () => leaderboard(view, route, version),
      tasks: () => tasks(view, route),
      versions: () => versionHistory(view, route, version, versions),
    };
    const tab = Object.hasOwn(panels, view.query.tab ?? "") ? view.query.tab : "leaderboard";
    const run = h("a.button.primary", { href: path`#/jobs/new?benchmark=${name}@${version.number}` }, "Run it");
    return [
      heading(view, name, {
        above: [h("a", { href: "#/benchmarks" }, "Benchmarks")],
        beside: version.tags.map((tag) => badge("", tag)),
        below: joined([
          plural(version.task_count, "task"),
          version.kind !== "harbor" && version.kind,
          h("code", shortId(version.digest)),
          ["pushed ", time(version.created_at)],
        ]),
        actions: [
          dropdown(view, "version", "Version", versions.map(versionChoice), version.id),
          hasScope("submit") && version.task_count > 0 && run,
        ],
      }),
      warnings(view, [...version.skipped, ...version.warnings]),
      tabs(view, "tab", Object.keys(panels).map(captioned), tab, { also: { page: null } }),
      h(".stack", { key: tab }, panels[tab]()),
    ];
  });
}

const versionChoice = (version) => [version.id, `Version ${version.number}`];

function tasks(view, route) {
  const { search, page, task: wanted } = view.query;
  const source = view.get(`${route}/tasks`, { params: { search, cursor: page } });
  const entry = (task) => {
    const labels = [task.metadata.category, task.metadata.difficulty].filter((value) => typeof value === "string");
    const warning = task.unsupported.length > 0 && badge("failed", "cannot run");
    const summary = [h("strong", task.name), muted(joined(labels)), warning];
    const content = () => loaded(view.get(`${route}/tasks/${encodeURIComponent(task.name)}`), taskDetail);
    return collapsible(view, `task ${task.name}`, summary, content, task.name === wanted);
  };
  const draw = ({ items, next }) => [
    items.length ? h(".folds", items.map(entry)) : empty(search ? "No task matches" : "This version has no tasks"),
    cursorPager(view, next),
  ];
  return card("Tasks", loaded(source, draw), searchBox(view, "Find a task"));
}

function taskDetail(task) {
  const metadata = Object.entries(task.metadata).map(([key, value]) => [key, asText(value)]);
  const instruction = ({ stage, text, cut }) => [stage && h("h3", stage), h("p.prose", text.trim(), cut && "…")];
  return h(
    ".columns.steps",
    h("", task.instructions.map(instruction)),
    facts({
      ...Object.fromEntries(metadata),
      Image: task.image ?? "built from its Dockerfile",
      Budgets: `${duration(task.agent_budget_sec)} for the agent, ${duration(task.verifier_budget_sec)} for the verifier`,
      Solution: task.has_solution ? "yes" : "no",
      Needs: task.unsupported.join(", "),
      Digest: h("code", shortId(task.digest)),
    }),
  );
}

function versionHistory(view, route, version, versions) {
  const base = view.query.base ?? versions.find((other) => other.number < version.number)?.id;
  const others = versions.filter((other) => other.id !== version.id);
  const versionCell = ({ id, number, tags }) => {
    const props = { href: view.link({ version: id, base: null }), "aria-current": id === version.id && "true" };
    return [h("a.strong", props, `Version ${number}`), tags.map((tag) => [" ", badge("", tag)])];
  };
  const download = ({ benchmark, id, size }) =>
    h("a", { href: url(path`benchmarks/${benchmark}/versions/${id}/download`), download: "" }, bytes(size));
  const columns = [
    ["Version", versionCell],
    ["Digest", (each) => h("code", { title: each.digest }, shortId(each.digest)), "wide"],
    ["Tasks", (each) => number(each.task_count), "number"],
    ["Pushed", (each) => time(each.created_at), "number"],
    ["Download", download, "number wide"],
  ];
  const against = base ?? others[0]?.id;
  const choices = others.map(({ id, number }) => [id, `Against version ${number}`]);
  const picker = others.length > 0 && dropdown(view, "base", "Against", choices, against);
  const changes = against
    ? loaded(view.get(`${route}/diff`, { params: { base: against } }), diff)
    : h("p.muted", "This is the only version.");
  return [
    card("Versions", table(columns, versions, "id")),
    card(`Changes in version ${version.number}`, changes, picker),
  ];
}

function diff({ added, removed, changed, unchanged }) {
  const chips = (names, sign, tone) => [
    names.slice(0, NAMES_SHOWN).map((name) => h("span.chip", { class: tone }, muted(`${sign} `), name)),
    names.length > NAMES_SHOWN && muted(`and ${number(names.length - NAMES_SHOWN)} more`),
  ];
  const counts = `${number(added.length)} added, ${number(changed.length)} changed, ${number(removed.length)} removed, ${number(unchanged)} unchanged`;
  return [
    h("p", counts),
    h(".chips", chips(added, "added", "good"), chips(changed, "changed", "warn"), chips(removed, "removed", "bad")),
  ];
}
