// Why a trial ended as it did, in a sentence, and its rewards.

import { h } from "../dom.js";
import { dollars, roughly, score, words } from "../format.js";
import { callout, facts, list, muted, stat } from "../widgets.js";
import { mark, outcomeOf } from "./outcomes.js";
import { blame } from "./results.js";

/** `details` is an attempt, or a sample's info. */
export function verdict({ state, reward, fault }, details = {}) {
  const notes = [
    details.spend_limit_reached
      ? "The agent reached its spend limit."
      : details.timed_out && "The agent ran out of time.",
    details.out_of_memory && "A process was killed for lack of memory.",
    Boolean(details.exit_code) && !details.timed_out && `The agent exited with code ${details.exit_code}.`,
    details.recorded_reward != null && `Its source recorded a reward of ${score(details.recorded_reward)}.`,
    details.egress?.denied?.length > 0 && `The proxy refused to reach ${details.egress.denied.slice(0, 5).join(", ")}.`,
    details.output_cut && "Some output passed its limit, and was cut.",
    ...(details.notes ?? []),
  ].filter(Boolean);
  const say = (tone, title, ...more) =>
    h("", { "data-key": "verdict" }, callout(tone, h("strong", title), more, list(notes)));
  if (fault) {
    const effect = state === "ungraded" ? " This trial has no score, and is not counted as 0." : "";
    return say(
      reward == null ? "ungraded" : "bad",
      blame(fault, details.timed_out) + (fault.kind === "unknown" ? "." : `, in the step ${words(fault.step)}.`),
      effect,
      h("pre", { tabindex: 0 }, fault.message),
    );
  }
  if (state === "cancelled") return say("", "Cancelled before it was graded.");
  if (reward > 0 && reward < 1) return say("warn", "The tests passed in part.");
  if (reward != null && reward <= 0) return say("bad", "The tests did not pass.");
  return notes.length > 0 && say("warn", "");
}

export function rewardList(rewards) {
  const entries = Object.entries(rewards ?? {});
  const shown = entries
    .slice(0, 200)
    .map(([name, value]) => [name, h("span.outcome", mark(outcomeOf("graded", value)), score(value))]);
  return entries.length > 0 && [facts(Object.fromEntries(shown)), entries.length > shown.length && muted("and more")];
}

export function usageStat(usage) {
  const tokens = usage?.tokens;
  const used = tokens
    ? `${roughly(tokens.input_tokens)} tokens in, ${roughly(tokens.output_tokens)} out`
    : "No tokens are known";
  return stat("Cost", (usage?.cost_usd != null && !usage.complete ? "≥ " : "") + dollars(usage?.cost_usd), used);
}
