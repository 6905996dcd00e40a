import { Problem, path, send } from "../api.js";
import { h } from "../dom.js";
import { plural } from "../format.js";
import { callout, card, finding, fold, heading, list, loaded, problem } from "../widgets.js";

const UPLOAD = "";

export function newJobPage(view) {
  const benchmarks = view.get("benchmarks", { params: { limit: 1000 } });
  const agents = view.get("agents");
  return [
    heading(view, "New job", { above: [h("a", { href: "#/jobs" }, "Jobs")] }),
    loaded(benchmarks, (stored) =>
      loaded(agents, ({ items }) =>
        form(
          view,
          stored.items,
          items.filter((agent) => !agent.problem),
        ),
      ),
    ),
  ];
}

function field(label, control, hint) {
  return h("label.field", { "data-key": label }, h("span", label), control, hint && h("small.muted", hint));
}

const input = (name, attributes) => h("input", { name, autocomplete: "off", spellcheck: "false", ...attributes });
const lines = (name, placeholder) => h("textarea", { name, placeholder, rows: 3, spellcheck: "false" });

function form(view, benchmarks, agents) {
  const { state } = view;
  const names = [...new Set([view.query.benchmark, ...benchmarks.map(({ name }) => name)].filter(Boolean))];
  state.benchmark ??= view.query.benchmark ?? UPLOAD;
  state.agent ??= (agents.find((agent) => agent.default) ?? agents[0]).name;
  const agent = agents.find(({ name }) => name === state.agent);
  const select = (name, choices) =>
    h(
      "select",
      { name, onchange: (event) => view.set({ [name]: event.target.value }) },
      choices.map(([value, label]) => h("option", { value, selected: value === state[name] }, label)),
    );
  const suggestName = ({ target }) => {
    const stem = target.files[0]?.name.replace(/\.(tar\.gz|tgz|tar|zip)$/, "") ?? "";
    target.form.elements.upload_name.value ||= stem.replace(/[^\w.-]+/g, "-").replace(/^[._-]+/, "");
  };
  const onsubmit = (event) => {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(event.target));
    view.set({ error: null, plan: null });
    view.act(
      () => start(view, values, event.submitter?.value === "check"),
      (error) => view.set({ error }),
    );
  };
  const options = Object.keys(agent.options).join(", ");
  return h(
    "form.new-job",
    { onsubmit },
    card(
      "Benchmark",
      h(
        ".fields",
        field("Tasks from", select("benchmark", [[UPLOAD, "An upload"], ...names.map((name) => [name, name])])),
        state.benchmark === UPLOAD && [
          field(
            "Archive",
            input("archive", { type: "file", required: true, onchange: suggestName }),
            "A tar, tar.gz or zip of one task or a folder of tasks.",
          ),
          field(
            "Benchmark name",
            input("upload_name", { required: true, pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]{0,127}" }),
            "Letters, digits and . _ -",
          ),
          h(
            "label.check",
            { "data-key": "skip" },
            input("skip_invalid", { type: "checkbox" }),
            "Leave broken tasks out",
          ),
        ],
        field("Only these tasks", input("tasks", { placeholder: "All" }), "Names or globs, with commas between."),
      ),
    ),
    card(
      "Agent",
      h(
        ".fields",
        field(
          "Agent",
          select(
            "agent",
            agents.map(({ name }) => [name, name]),
          ),
          agent.description,
        ),
        agent.providers.length > 0 && [
          field(
            "Model",
            input("model", { placeholder: "provider/model" }),
            "Its key comes from the daemon, or from a secret below.",
          ),
          field(
            "Spend limit in USD",
            input("max_cost_usd", { type: "number", min: 0.0001, step: "any", placeholder: "None" }),
          ),
        ],
      ),
    ),
    card(
      "Run",
      h(
        ".fields",
        field("Job name", input("name", { maxlength: 200, placeholder: "Optional" })),
        field("Rollouts of each task", input("rollouts", { type: "number", min: 1, value: 1, required: true })),
        field("Trials at once", input("concurrency", { type: "number", min: 1, placeholder: "No limit" })),
        field(
          "Policy",
          select("policy", [
            ["standard", "standard: scores as Harbor does"],
            ["strict", "strict: trusts the agent less"],
          ]),
        ),
        field(
          "Reward key",
          input("reward_key", { maxlength: 200, placeholder: "Optional" }),
          "The key of reward.json that is the score.",
        ),
      ),
    ),
    card(
      "Settings",
      h(
        ".fields",
        field("Agent options", lines("agent_options", "name=value"), options ? `It has ${options}.` : "It has none."),
        field("Variables", lines("env", "NAME=value"), "They are part of the pin."),
        field("Secrets", lines("secrets", "NAME=value"), "Encrypted, redacted, and never shown again."),
      ),
    ),
    h(
      "",
      { "aria-live": "polite" },
      state.error && problem(state.error),
      state.plan && planned(state.plan),
      state.skipped?.length > 0 && skipped(view),
    ),
    h(
      ".actions",
      h("button.primary", { "aria-disabled": view.busy && "true" }, view.busy ? "Working…" : "Start the job"),
      h("button", { value: "check", "aria-disabled": view.busy && "true" }, "Check it first"),
    ),
  );
}

function planned(plan) {
  return callout(
    "good",
    `${plural(plan.trials, "trial")} of ${plural(plan.tasks.length, "task")} would run.`,
    list(plan.warnings.map(finding)),
  );
}

function skipped(view) {
  return callout(
    "warn",
    fold(view, "skipped", "Some tasks are left out", () => list(view.state.skipped.map(finding))),
  );
}

function pairs(text, label, parse = (value) => value) {
  const given = text.split("\n").map((line, at) => [line.trim(), at + 1]);
  return Object.fromEntries(
    given
      .filter(([line]) => line)
      .map(([line, number]) => {
        const at = line.indexOf("=");
        if (at < 1) throw new Problem(422, `${label}, line ${number}: must be NAME=value`);
        return [line.slice(0, at).trim(), parse(line.slice(at + 1).trim())];
      }),
  );
}

/** As on the command line, a value that reads as JSON is taken as JSON. */
function jsonOrText(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

async function start(view, values, dryRun) {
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
    agent_options: pairs(values.agent_options, "Agent options", jsonOrText),
    env: pairs(values.env, "Variables"),
    secrets: pairs(values.secrets, "Secrets"),
  };
  if (values.benchmark === UPLOAD) {
    const params = { skip_invalid: "skip_invalid" in values };
    const version = await send("POST", path`benchmarks/${values.upload_name}/versions`, {
      body: values.archive,
      params,
    });
    body.benchmark = `${version.benchmark}@${version.id}`;
    view.set({ skipped: version.skipped });
  }
  if (dryRun) return view.set({ plan: await send("POST", "jobs", { body, params: { dry_run: true } }) });
  // The same request again, after an answer that was lost, must not start a second job.
  const keys = (view.state.keys ??= {});
  const key = (keys[JSON.stringify(body)] ??= crypto.getRandomValues(new Uint32Array(4)).join("-"));
  location.hash = `#/jobs/${(await send("POST", "jobs", { body, headers: { "Idempotency-Key": key } })).id}`;
}
