"""`trialyard compare` and `trialyard leaderboard`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from uuid import UUID

from trialyard.cli.benchmarks import split_ref
from trialyard.cli.client import connect
from trialyard.cli.process import GATE_FAILED
from trialyard.cli.report import (
    show_agent,
    show_benchmark,
    show_dollars,
    show_range,
    show_reward,
    show_rules,
    show_share,
    show_value,
)
from trialyard.cli.terminal import print_table, printable, tell
from trialyard.domain.errors import TrialyardError
from trialyard.domain.evaluations.comparison import FEWEST_FOR_A_VERDICT, Comparison, Names, TaskSide, Verdict
from trialyard.domain.evaluations.evaluation import EvaluationState
from trialyard.domain.evaluations.leaderboard import Entry, Leaderboard
from trialyard.domain.values import plural
from trialyard.settings import Settings

_NAMES_SHOWN = 10
_VERDICTS = {
    Verdict.BETTER: "B is better than A",
    Verdict.WORSE: "B is worse than A",
    Verdict.INCONCLUSIVE: "No significant difference",
}


@dataclass(frozen=True)
class RegressionGate:
    max_drop: float | None
    min_coverage: float
    allow_subset: bool

    def exit_code(self, comparison: Comparison) -> int:
        for label, side in (("A", comparison.a), ("B", comparison.b)):
            if side.state is not EvaluationState.COMPLETED:
                raise TrialyardError(f"Cannot rule out a regression: the state of {label} is {side.state}")
        if comparison.a.reward_key != comparison.b.reward_key:
            raise TrialyardError("Cannot rule out a regression: A and B differ in their reward_key")
        if (found := comparison.difference) is None:
            raise TrialyardError("Cannot rule out a regression: no task could be paired")
        drop = -found.mean
        if comparison.verdict is Verdict.WORSE:
            tell(f"Regression: the mean fell by {drop:.3g}, with {_show_p(found.p_value)}")
        elif self.max_drop is not None and drop > self.max_drop and not math.isclose(drop, self.max_drop):
            tell(f"Regression: the mean fell by {drop:.3g}, which is more than --max-drop {self.max_drop:g}")
        elif why := self._doubt(comparison, drop):
            raise TrialyardError(f"Cannot rule out a regression: {why}")
        else:
            return 0
        return GATE_FAILED

    def _doubt(self, comparison: Comparison, drop: float) -> str | None:
        left_out, paired = comparison.left_out, comparison.paired
        missing, changed = left_out.only_in_a.count, left_out.changed.count
        if (missing or changed) and not self.allow_subset:
            of_a = sum(names.count for _, names in left_out) - left_out.only_in_b.count + paired
            what = "did not run" if not changed else "ran another version of" if not missing else "lacks or changed"
            return f"B {what} {missing + changed:,} of A's {plural(of_a, 'task')}; --allow-subset judges only the rest"
        if lost := left_out.ungraded_in_b.count:
            return f"B has no reward for {plural(lost, 'task')} that A has one for; retry its job"
        lost = left_out.ungraded_in_a.count + left_out.ungraded_in_both.count
        if paired / (paired + lost) < self.min_coverage:
            return f"A has no reward for {lost:,} of {paired + lost:,} shared tasks; retry, or lower --min-coverage"
        if self.max_drop is None and drop > 0 and paired < FEWEST_FOR_A_VERDICT:
            return f"the mean fell, and no fall is significant on only {plural(paired, 'task')}; set --max-drop"
        return None


async def compare(
    settings: Settings, a: UUID, b: UUID, gate: RegressionGate | None, limit: int, *, as_json: bool
) -> int:
    async with connect(settings) as client:
        path = f"evaluations/{(await client.evaluation_of(a)).id}/compare/{(await client.evaluation_of(b)).id}"
        comparison = await client.call(Comparison, "GET", path, params={"limit": limit})
    if as_json:
        print(comparison.model_dump_json(indent=2))
    else:
        _print_comparison(comparison)
    return gate.exit_code(comparison) if gate else 0


def _print_comparison(comparison: Comparison) -> None:
    found = comparison.difference
    means = (found.mean_a, found.mean_b) if found else (None, None)
    rows = [
        (label, side.id, show_benchmark(side.benchmark), side.agent, side.model or "-", show_reward(mean))
        for label, side, mean in zip("AB", (comparison.a, comparison.b), means, strict=True)
    ]
    print_table(("", "Evaluation", "Benchmark", "Agent", "Model", "Paired mean"), rows, numbers=("Paired mean",))
    if comparison.pin_differences:
        print()
        pins = [(each.field, show_value(each.a), show_value(each.b)) for each in comparison.pin_differences]
        print_table(("Pin", "A", "B"), pins)
    changes = comparison.changes
    if any(each.count for each in changes.values()):
        print()
        tasks = [
            (kind, item.task, _show_side(item.a), _show_side(item.b))
            for kind, each in changes.items()
            for item in each.items
        ]
        print_table(("Change", "Task", "A", "B"), tasks, numbers=("A", "B"))
        if hidden := sum(each.count - len(each.items) for each in changes.values()):
            print(f"and {hidden:,} more")
    print()
    for why, names in comparison.left_out:
        if names.count:
            label = why.replace("_in_a", " in A").replace("_in_both", " in both").replace("_in_b", " in B")
            print(printable(f"Left out, {label}: {_show_names(names)}"))
    for note in comparison.notes:
        print(printable(note))
    if found is None:
        print("No task could be paired")
        return
    counts = "".join(f", {each.count:,} {kind}" for kind, each in changes.items() if each.count)
    print(f"{plural(comparison.paired, 'task')} paired{counts}")
    interval = f"{found.interval.level:.0%} interval {show_range(found.interval, '+')}"
    print(f"{_VERDICTS[comparison.verdict]}: {show_reward(found.mean, '+')}, {interval}, {_show_p(found.p_value)}")


def _show_side(side: TaskSide) -> str:
    return show_reward(side.mean) + (f" ({side.correct}/{side.graded})" if side.graded > 1 else "")


def _show_names(names: Names) -> str:
    shown = names.items[:_NAMES_SHOWN]
    return ", ".join(shown) + (f" and {names.count - len(shown):,} more" if names.count > len(shown) else "")


def _show_p(p_value: float) -> str:
    return "p < 0.0001" if p_value < 0.0001 else f"p = {p_value:.4f}"


async def leaderboard(settings: Settings, wanted: str, params: Mapping[str, object], *, as_json: bool) -> None:
    name, ref = split_ref(wanted)
    async with connect(settings) as client:
        board = await client.call(Leaderboard, "GET", f"benchmarks/{name}/versions/{ref}/leaderboard", params=params)
    if as_json:
        print(board.model_dump_json(indent=2))
        return
    counts = f"{board.ranked:,} ranked, {board.unranked:,} unranked"
    rules = show_rules(board.policy, board.reward_key)
    print(printable(f"{name}@{board.version.number}, {plural(board.version.task_count, 'task')}, {rules}: {counts}"))
    if ranked := [(each.rank, *_who(each), *_figures(each)) for each in board.items if each.rank]:
        print()
        figures = ("Score", "95% interval", "Coverage", "Rollouts", "Cost a trial")
        print_table(("Rank", "Evaluation", "Agent", "Model", "Origin", *figures), ranked, numbers=("Rank", *figures))
    if unranked := [each for each in board.items if not each.rank]:
        print()
        rows = [
            (*_who(each), show_reward(each.score), "; ".join(why.message for why in each.reasons)) for each in unranked
        ]
        print_table(("Unranked", "Agent", "Model", "Origin", "Score", "Why"), rows, numbers=("Score",))
    if board.next:
        print(f"and {board.ranked + board.unranked - len(board.items):,} more")


def _who(entry: Entry) -> tuple[object, ...]:
    extras = "".join(f" +{name}" for name in entry.mcp_servers + entry.skills)
    return entry.evaluation_id, show_agent(entry.agent, entry.agent_options) + extras, entry.model or "-", entry.origin


def _figures(entry: Entry) -> tuple[object, ...]:
    cost = "-" if entry.cost_per_trial_usd is None else show_dollars(entry.cost_per_trial_usd)
    return (
        show_reward(entry.score),
        show_range(entry.interval) if entry.interval else "-",
        show_share(entry.coverage or 0),
        entry.rollouts,
        cost if entry.usage_complete or cost == "-" else f"at least {cost}",
    )
