import { ApiError, path, send } from "../api.js";
import { collapsible, select } from "../controls.js";
import { h } from "../dom.js";
import { asText, dotted, plural } from "../format.js";
import { callout, card, errorBox, findingText, heading, list, loaded } from "../widgets.js";

const UPLOAD = "";
const FILE_OPTION = "file:";
// The API's own limit is lower, and it counts the text as UTF-8.
const MAX_FILE_BYTES = 1024 * 1024;
const POLICIES = [
  ["standard", "standard: scores as Harbor does"],
  ["strict", "strict: trusts the agent less"],
];

export function newJobPage(view) {
  const benchmarks = view.get("benchmarks", { params: { limit: 1000 } });
  const agents = view.get("agents", { params: { limit: 1000 } });
  const usable = ({ items }) => items.filter((agent) => !agent.problem);
  return [
    heading(view, "New job", { above: [h("a", { href: "#/jobs" }, "Jobs")] }),
    loaded(benchmarks, (stored) => loaded(agents, (known) => form(view, stored.items, usable(known)))),
  ];
}

const section = (title, fields) => card(title, h(".fields", fields));

function field(label, control, hint) {
  return h("label.field", { key: label }, h("span", label), control, hint && h("small.muted", hint));
}

const input = (name, attributes) => h("input", { name, autocomplete: "off", spellcheck: false, ...attributes });
const textarea = (name, placeholder) => h("textarea", { name, placeholder, rows: 3, spellcheck: false });

function form(view, benchmarks, agents) {
  const { state } = view;
  const names = [...new Set([view.query.benchmark, ...benchmarks.map(({ name }) => name)].filter(Boolean))];
  state.benchmark ??= view.query.benchmark ?? UPLOAD;
  state.agent ??= (agents.find((agent) => agent.default) ?? agents[0]).name;
  const agent = agents.find(({ name }) => name === state.agent);
  const picker = (name, choices) =>
    select({ name, value: state[name], onchange: (event) => view.set({ [name]: event.target.value }) }, choices);
  const suggestName = ({ target }) => {
    const stem = target.files[0]?.name.replace(/\.(tar\.gz|tgz|tar|zip)$/, "") ?? "";
    target.form.elements.upload_name.value ||= stem.replace(/[^\w.-]+/g, "-").replace(/^[._-]+/, "");
  };
  const onsubmit = (event) => {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(event.target));
    view.set({ error: null, plan: null });
    view.submit(() => submitJob(view, values, event.submitter?.value === "check"));
  };
  const options = Object.entries(agent.options);
  const fileOptions = options.filter(([, option]) => option.type === "file").map(([name]) => name);
  const fileInput = (name) => input(FILE_OPTION + name, { type: "file", key: agent.name });
  const noOptions = agent.import_path ? "They go to its class unchecked." : "It has none.";
  const optionsHint = options.length ? `It has ${plural(options.length, "option")}, listed below.` : noOptions;
  const agentNames = agents.map(({ name }) => name);
  const archive = input("archive", { type: "file", required: true, onchange: suggestName });
  const uploadName = input("upload_name", { required: true, pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]{0,127}" });
  const model = input("model", { placeholder: "provider/model" });
  const spendLimit = input("max_cost_usd", { type: "number", min: 0.0001, step: "any", placeholder: "None" });
  const optional = { maxlength: 200, placeholder: "Optional" };
  const feedback = [state.error && errorBox(state.error), state.plan && planned(state.plan), skipped(view)];
  return h(
    "form.new-job",
    { onsubmit },
    section("Benchmark", [
      field("Tasks from", picker("benchmark", [[UPLOAD, "An upload"], ...names])),
      state.benchmark === UPLOAD && [
        field("Archive", archive, "A tar, tar.gz or zip of one task or a folder of tasks."),
        field("Benchmark name", uploadName, "Letters, digits and . _ -"),
        h("label.check", { key: "skip" }, input("skip_invalid", { type: "checkbox" }), "Leave broken tasks out"),
      ],
      field("Only these tasks", input("tasks", { placeholder: "All" }), "Names or globs, with commas between."),
    ]),
    section("Agent", [
      field("Agent", picker("agent", agentNames), agent.description),
      agent.providers.length > 0 && [
        field("Model", model, "Its key comes from the daemon, or from a secret below."),
        field("Spend limit in USD", spendLimit),
      ],
      agent.import_path &&
        !agent.providers.length &&
        field("Model", model, "As its vendor names it. Give the vendor's key as a secret below."),
    ]),
    section("Run", [
      field("Job name", input("name", optional)),
      field("Rollouts of each task", input("rollouts", { type: "number", min: 1, defaultValue: 1, required: true })),
      field("Trials at once", input("concurrency", { type: "number", min: 1, placeholder: "No limit" })),
      field("Policy", picker("policy", POLICIES)),
      field("Reward key", input("reward_key", optional), "The key of reward.json that is the score."),
    ]),
    section("Settings", [
      field("Agent options", textarea("agent_options", "name=value"), optionsHint),
      field("Variables", textarea("env", "NAME=value"), "They are part of the pin."),
      field("Secrets", textarea("secrets", "NAME=value"), "Encrypted, redacted, and never shown again."),
      fileOptions.map((name) => field(`File for ${name}`, fileInput(name), "Its text is part of the pin.")),
    ]),
    options.length > 0 &&
      collapsible(view, "options", `Options of ${agent.name}`, () => list(options.map(describeOption))),
    h("", { "aria-live": "polite" }, feedback),
    h(
      ".actions",
      h("button.primary", { "aria-disabled": view.busy && "true" }, view.busy ? "Working…" : "Start the job"),
      h("button", { value: "check", "aria-disabled": view.busy && "true" }, "Check it first"),
    ),
  );
}

function describeOption([name, option]) {
  const kinds = [option.type !== "json" && option.type, ...option.json_types].filter((kind) => kind && kind !== "null");
  return dotted([
    `${name}: ${option.choices?.join(", ") ?? (kinds.join(" or ") || "any JSON")}`,
    option.required && "required",
    option.default != null && `${asText(option.default)} by default`,
    option.description,
  ]);
}

function planned(plan) {
  const size = `${plural(plan.trials, "trial")} of ${plural(plan.tasks.length, "task")}`;
  return callout("good", `${size} would run.`, list(plan.warnings.map(findingText)));
}

function skipped(view) {
  const content = () => list(view.state.skipped.map(findingText));
  return (
    view.state.skipped?.length > 0 && callout("warn", collapsible(view, "skipped", "Some tasks are left out", content))
  );
}

/** Parses lines of NAME=value into an object. */
function parsePairs(text, label, parse = (value) => value) {
  const entries = [];
  for (const [index, line] of text.split("\n").entries()) {
    if (!line.trim()) continue;
    const name = line.slice(0, Math.max(line.indexOf("="), 0)).trim();
    if (!name) throw new ApiError(422, `${label}, line ${index + 1}: must be NAME=value`);
    entries.push([name, parse(line.slice(line.indexOf("=") + 1).trim())]);
  }
  return Object.fromEntries(entries);
}

/** As on the command line, a value that reads as JSON is taken as JSON. */
function jsonOrText(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

/** Reads a file as the value of an option. It is UTF-8, unless it starts with the mark of UTF-16. */
async function optionFile(file) {
  if (file.size > MAX_FILE_BYTES) throw new ApiError(422, `${file.name} is too large for an option`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes).replaceAll("\r\n", "\n");
    return { file_name: file.name.replace(/^\W|[^\w.-]/g, "_"), text };
  } catch {
    throw new ApiError(422, `${file.name} is not text in UTF-8 or UTF-16`);
  }
}

async function agentOptions(values) {
  const options = parsePairs(values.agent_options, "Agent options", jsonOrText);
  for (const [key, file] of Object.entries(values)) {
    if (!key.startsWith(FILE_OPTION) || !file.name) continue;
    const name = key.slice(FILE_OPTION.length);
    if (name in options) throw new ApiError(422, `${name} has both a file and a line in Agent options`);
    options[name] = await optionFile(file);
  }
  return options;
}

async function submitJob(view, values, dryRun) {
  const numeric = (name) => (values[name] ? Number(values[name]) : null);
  const tasks = values.tasks
    .split(",")
    .map((name) => name.trim())
    .filter(Boolean);
  const body = {
    benchmark: values.benchmark,
    agent: values.agent,
    model: values.model?.trim() || null,
    name: values.name.trim() || null,
    policy: values.policy,
    reward_key: values.reward_key.trim() || null,
    tasks: tasks.length ? tasks : null,
    ...Object.fromEntries(["rollouts", "concurrency", "max_cost_usd"].map((name) => [name, numeric(name)])),
    agent_options: await agentOptions(values),
    env: parsePairs(values.env, "Variables"),
    secrets: parsePairs(values.secrets, "Secrets"),
  };
  if (values.benchmark === UPLOAD) {
    const params = { skip_invalid: "skip_invalid" in values };
    const route = path`benchmarks/${values.upload_name}/versions`;
    const version = await send("POST", route, { body: values.archive, params });
    body.benchmark = `${version.benchmark}@${version.id}`;
    view.set({ skipped: version.skipped });
  }
  if (dryRun) return view.set({ plan: await send("POST", "jobs", { body, params: { dry_run: true } }) });
  // The same request again, after an answer that was lost, must not start a second job.
  const keys = (view.state.keys ??= {});
  const key = (keys[JSON.stringify(body)] ??= crypto.getRandomValues(new Uint32Array(4)).join("-"));
  location.hash = `#/jobs/${(await send("POST", "jobs", { body, headers: { "Idempotency-Key": key } })).id}`;
}
