"""A job's progress and scores, on a terminal."""

import json
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from uuid import UUID

from trialyard.cli.client import Client
from trialyard.cli.terminal import console, print_table, printable, tell
from trialyard.domain.attempts.isolation import ProbeFinding
from trialyard.domain.attempts.policy import Policy
from trialyard.domain.evaluations.evaluation import Evaluation, EvaluationState, Sample
from trialyard.domain.faults import FaultKind
from trialyard.domain.jobs.pins import NamedBenchmark
from trialyard.domain.resources import Counts, Job
from trialyard.domain.statistics.metrics import Bounds, Metrics
from trialyard.domain.values import plural, shorten

_LINE_EVERY_SECONDS = 5
_NOTES_PER_TASK = 3
_KS_SHOWN = (1, 2, 5, 10, 100)
_HALTS = {"spend": "the spend limit is reached", "provider": "the provider refuses its calls"}


def describe_counts(counts: Counts) -> str:
    states = ("graded", "ungraded", "cancelled", "running", "queued")
    return ", ".join(f"{count:,} {state}" for state in states if (count := getattr(counts, state)))


def describe_progress(job: Job) -> str:
    why = job.waiting or _HALTS.get(job.cancel_reason or "")
    cost = "" if job.cost_usd is None or job.state.ended else f", {show_dollars(job.cost_usd)} so far"
    return printable(describe_counts(job.counts) + cost + (f" ({why})" if why else ""))


@contextmanager
def progress(job: Job, *, quiet: bool) -> Iterator[Callable[[Job], None]]:
    if quiet:
        yield lambda _: None
        return
    tell(f"Job {job.id}: {plural(job.counts.total, 'trial')} of {job.pin.benchmark.name} with {job.pin.agent.name}")
    if not sys.stderr.isatty():
        yield _lines()
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console(stderr=True), transient=True, refresh_per_second=4) as bar:
        row = bar.add_task("", total=job.counts.total)

        def show(latest: Job) -> None:
            counts = latest.counts
            bar.update(
                row, completed=counts.total - counts.queued - counts.running, description=describe_progress(latest)
            )

        yield show


def _lines() -> Callable[[Job], None]:
    """For a log file: a line when something has changed, but not too often."""
    last, not_before = "", 0.0

    def show(job: Job) -> None:
        nonlocal last, not_before
        if (line := describe_progress(job)) != last and time.monotonic() >= not_before:
            tell(line)
            last, not_before = line, time.monotonic() + _LINE_EVERY_SECONDS

    return show


@dataclass
class _TaskScore:
    trials: int = 0
    graded: int = 0
    mean: float = 0
    notes: Counter[str] = field(default_factory=Counter)
    exits: Counter[str] = field(default_factory=Counter)
    """Apart from the notes, which could crowd them out."""

    def add(self, sample: Sample) -> None:
        self.trials += 1
        if sample.reward is not None:
            self.graded += 1
            self.mean += sample.reward / self.graded - self.mean / self.graded
        info = sample.info
        if info.fault:
            why = shorten(info.fault.message.partition("\n")[0], 200)
            whose = "" if info.fault.kind is FaultKind.UNKNOWN else f"{info.fault.kind} fault in {info.fault.step}: "
            recorded = "" if info.recorded_reward is None else f" (recorded as {show_reward(info.recorded_reward)})"
            self.notes[whose + why + recorded] += 1
        if info.exit_code and not info.timed_out and info.state != "cancelled":
            self.exits[f"the agent exited with code {info.exit_code}"] += 1
        flags = {
            "cancelled": info.state == "cancelled",
            "timed out": info.timed_out and not info.spend_limit_reached,
            "spend limit reached": info.spend_limit_reached,
            "out of memory": info.out_of_memory,
        }
        self.notes.update(info.notes)
        for state in (ProbeFinding.OPEN, ProbeFinding.UNTESTED):
            if classes := [name for name, found in (info.isolation or {}).items() if found is state]:
                self.notes[f"{state}: {', '.join(classes)}"] += 1
        self.notes.update(note for note, applies in flags.items() if applies)

    def row(self) -> tuple[str, str, str]:
        common = self.notes.most_common(_NOTES_PER_TASK) + self.exits.most_common(_NOTES_PER_TASK)
        notes = "; ".join(note if self.trials == 1 else f"{count}x {note}" for note, count in common)
        return show_reward(self.mean if self.graded else None), f"{self.graded}/{self.trials}", notes


async def print_scores(client: Client, job: Job) -> None:
    evaluation = await _print_figures(client, job.evaluation_id, job.counts.total)
    print(printable(f"Job {job.id} {job.state}: {describe_progress(job)}"))
    print(_describe_evaluation(evaluation))


async def print_evaluation(client: Client, evaluation_id: UUID) -> None:
    """Needs no job."""
    evaluation = await _print_figures(client, evaluation_id)
    pin = evaluation.pin
    print(printable(f"Agent {show_agent(pin.agent.name, pin.agent.options)}, model {pin.model or '-'}"))
    for name, variants in pin.varied.items():
        values = ", ".join(
            f"{'unset' if each.value is None else show_value(each.value)} in {plural(each.trials, 'trial')}"
            for each in variants
        )
        print(printable(f"Varied: {name} is {values}"))
    if evaluation.state is not EvaluationState.COMPLETED:
        print(printable(f"State: {evaluation.state}" + (f" ({evaluation.error})" if evaluation.error else "")))
    print(_describe_evaluation(evaluation))


async def _print_figures(client: Client, evaluation_id: UUID, trials: int | None = None) -> Evaluation:
    scores: defaultdict[str, _TaskScore] = defaultdict(_TaskScore)
    async for sample in client.samples(evaluation_id):
        scores[sample.task].add(sample)
    if scores:
        rows = [(task, *score.row()) for task, score in sorted(scores.items())]
        print_table(("Task", "Reward", "Graded", "Notes"), rows, numbers=("Reward", "Graded"))
        print()
    evaluation = await client.evaluation(evaluation_id)
    metrics = evaluation.metrics
    total = plural(trials or metrics.n, "trial")
    print(f"Mean reward {show_reward(metrics.avg_reward)} over {metrics.graded:,} graded of {total}")
    for line in _describe_metrics(metrics):
        print(line)
    return evaluation


def _describe_metrics(metrics: Metrics) -> Iterator[str]:
    if metrics.reported_avg_reward is not None:
        yield f"Its source reported a mean of {show_reward(metrics.reported_avg_reward)}"
    if metrics.aggregates:
        yield ", ".join(f"{name} {show_reward(value)}" for name, value in metrics.aggregates).capitalize()
    if metrics.interval and metrics.tasks > 1:
        yield f"{metrics.interval.level:.0%} interval {show_range(metrics.interval)}, clustered by task"
    if metrics.bounds and 0 < metrics.graded < metrics.n:
        coverage, rest = show_share(metrics.graded / metrics.n), plural(metrics.n - metrics.graded, "trial")
        yield f"Coverage {coverage}: the mean is {show_range(metrics.bounds)} had the other {rest} failed or passed"
    if len(metrics.pass_at_k) > 1:
        ks = sorted(metrics.pass_at_k)
        for sign, rates in (("@", metrics.pass_at_k), ("^", metrics.pass_hat_k)):
            yield ", ".join(f"pass{sign}{k} {rates[k]:.3f}" for k in ks if k in _KS_SHOWN or k == ks[-1])
    if metrics.faults:
        yield "Faults: " + ", ".join(f"{count:,} {kind}" for kind, count in metrics.faults.items())
    at_least = "" if metrics.usage_complete else "At least "
    cost = "at an unknown cost" if metrics.cost_usd is None else f"for {show_dollars(metrics.cost_usd)}"
    if tokens := metrics.tokens:
        taken = f"{tokens.input_tokens:,} tokens in ({tokens.cached_tokens:,} cached)"
        yield f"{at_least}{taken} and {tokens.output_tokens:,} out, {cost}"
    elif metrics.cost_usd is not None:
        yield f"{at_least}{show_dollars(metrics.cost_usd)}, for an unknown number of tokens"


def _describe_evaluation(evaluation: Evaluation) -> str:
    pin = evaluation.pin
    rules = show_rules(pin.policy, pin.reward_key)
    return printable(f"Evaluation {evaluation.id} of {show_benchmark(pin.benchmark)}, {rules}")


def show_rules(policy: Policy, reward_key: str | None) -> str:
    return f"{policy} policy" + (f", scored by {reward_key!r}" if reward_key else "")


def show_benchmark(benchmark: NamedBenchmark) -> str:
    return f"{benchmark.name}@{benchmark.digest[:19]}" if benchmark.digest else f"{benchmark.name} (unpinned)"


def show_agent(name: str, options: Mapping[str, object]) -> str:
    """With its options, which are often all that tells two runs apart."""
    given = " ".join(f"{key}={value}" for key, value in options.items())
    return f"{name} ({shorten(given, 80)})" if given else name


def show_value(value: object) -> str:
    return "-" if value is None else shorten(json.dumps(value, ensure_ascii=False), 80)


def show_dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 1 else f"${amount:.4f}"


def show_reward(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.3f}" if abs(value) < 1e9 else f"{value:{sign}.3e}"


def show_range(bounds: Bounds, sign: str = "") -> str:
    return f"{show_reward(bounds.low, sign)} to {show_reward(bounds.high, sign)}"


def show_share(share: float) -> str:
    """Never rounded up to the whole."""
    return "100%" if share >= 1 else f"{min(share, 0.999):.1%}"
