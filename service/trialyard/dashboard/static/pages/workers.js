import { hasScope, path, send } from "../api.js";
import { button, confirmed, toast } from "../controls.js";
import { h } from "../dom.js";
import { bytes, number, plural, shortId } from "../format.js";
import { meter } from "../parts/charts.js";
import {
  badge,
  card,
  command,
  empty,
  heading,
  joined,
  loaded,
  muted,
  stat,
  statsCard,
  table,
  time,
} from "../widgets.js";

const DELIVERIES = 50;

export function workersPage(view) {
  const workers = view.get("workers", { params: { limit: 1000 }, every: 2000 });
  const queue = view.get("queue", { every: 2000 }).data;
  const active = workers.data?.items.filter((worker) => worker.state === "active");
  const slots = active?.reduce((sum, worker) => sum + worker.slots, 0);
  const emptyState = empty(
    "No worker is running",
    h("p", "Jobs wait until there is one. On a machine with Docker:"),
    command("trialyard worker --slots 4"),
  );
  const ofAll = workers.data && `of ${plural(workers.data.items.length, "worker")}`;
  const machines = ({ items }) => (items.length ? h(".stacks", table(workerColumns(view), items, "id")) : emptyState);
  return [
    heading(view, "Workers"),
    statsCard("summary", [
      stat("Taking trials", number(active?.length), ofAll),
      stat("Running", number(queue?.running), slots != null && `${plural(slots, "slot")} on active workers`),
      stat("Queued", number(queue?.queued), queue?.paused > 0 && `and ${number(queue.paused)} in paused jobs`),
      stat("Open jobs", number(queue?.jobs), h("a", { href: "#/jobs" }, "See the jobs")),
    ]),
    card("Machines", loaded(workers, machines)),
    deliveriesCard(view),
  ];
}

function workerColumns(view) {
  const about = ({ engine, only_job }) => [
    engine && `${engine.kind} ${engine.version}`,
    engine?.cpus && `${engine.cpus} CPUs, ${bytes(engine.memory_mb * 2 ** 20)}`,
    only_job && `only for job ${shortId(only_job)}`,
  ];
  const control = ({ id, state }) => {
    const [label, action] = state.startsWith("drain") ? ["Resume", "resume"] : ["Drain", "drain"];
    return state !== "lost" && button(view, label, () => send("POST", path`workers/${id}/${action}`), "small");
  };
  return [
    ["Worker", (worker) => [h("strong", worker.name), h(".muted", joined(about(worker)))], "lead"],
    ["Health", (worker) => [badge(worker.state), worker.problem && h(".muted.why", worker.problem)]],
    ["Slots in use", ({ running, slots }) => meter(running, slots, `${running} of ${slots}`)],
    ["Started", (worker) => time(worker.started_at), "nowrap wide"],
    ["Last heard", (worker) => time(worker.seen_at), "nowrap wide"],
    hasScope("admin") && [h("span.sr-only", "Actions"), control, "number"],
  ];
}

function deliveriesCard(view) {
  const [failed, retrying] = ["failed", "retrying"].map((state) =>
    view.get("deliveries", { params: { state, limit: DELIVERIES }, slot: state, every: 5000 }),
  );
  const replay = (id) => send("POST", path`deliveries/${id}/replay`).then(() => toast("It is being tried again."));
  const discard = async (id) => {
    if (await confirmed("Discard this delivery?", "It will not be tried again.", "Discard it", "Keep it"))
      await send("DELETE", path`deliveries/${id}`);
  };
  const subject = ({ destination, kind, evaluation_id }) => [
    h("strong", destination ?? "The trace collector"),
    h(".muted", `${kind} of `, h("a", { href: `#/evaluations/${evaluation_id}` }, shortId(evaluation_id))),
  ];
  const stateCell = ({ state, tries, next_try_at }) => [
    badge(state),
    h(".muted", `${number(tries)} ${tries === 1 ? "try" : "tries"}`, next_try_at && [", next ", time(next_try_at)]),
  ];
  const buttons = ({ id }) => [
    button(view, "Replay", () => replay(id), "small"),
    button(view, "Discard", () => discard(id), "small"),
  ];
  const columns = [
    ["To", subject, "nowrap"],
    ["State", stateCell, "nowrap"],
    ["Last error", (each) => h("code.message", each.last_error), "lead"],
    hasScope("admin") && [h("span.sr-only", "Actions"), (each) => h(".actions", buttons(each)), "number"],
  ];
  const emptyState = empty(
    "No delivery is failing",
    h("p", "To send results to a webhook or a Gateway host:"),
    command("trialyard destinations --help"),
  );
  const draw = (first, second) => {
    const items = [...first.items, ...second.items];
    const more =
      (first.next || second.next) && h("p", muted("There are more: "), h("code", "trialyard deliveries list"));
    return items.length ? [h(".stacks", table(columns, items, "id")), more] : emptyState;
  };
  const content = loaded(failed, (first) => loaded(retrying, (second) => draw(first, second)));
  return card("Failed deliveries", content);
}
