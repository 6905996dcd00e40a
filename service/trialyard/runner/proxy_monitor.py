"""Gives a proxy its orders, and follows its log for as long as the attempt needs it."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio

from trialyard.domain.attempts.providers import ProviderCallStats
from trialyard.domain.attempts.record import StepName
from trialyard.domain.faults import InfrastructureError
from trialyard.domain.jobs.pins import MODEL_KEY
from trialyard.domain.jobs.prices import Prices
from trialyard.domain.redaction.redactor import Redactor
from trialyard.egress import commands
from trialyard.runner.log import AttemptLog
from trialyard.runner.proxy_totals import ProxyLogTotals
from trialyard.runner.spec import AttemptSpec, Journal
from trialyard.sandbox.protocol import Proxy

_SAVE_SECONDS = 1.0
_RETRY_SECONDS = 0.5
# For calls that are under way when the agent ends, to say what they used.
_DRAIN_SECONDS = 5.0
_CATCH_UP_SECONDS = 30.0
_FAILURES_BORNE = 5


@dataclass(frozen=True)
class Reactions:
    to_trial_limit: Callable[[], Awaitable[None]]
    to_job_limit: Callable[[], None]


class ProxyMonitor:
    def __init__(
        self,
        proxy: Proxy,
        assignment: AttemptSpec,
        journal: Journal,
        log: AttemptLog,
        redactor: Redactor,
        budget: float,
    ) -> None:
        self._proxy = proxy
        self._assignment = assignment
        self._record = assignment.record
        self._journal = journal
        self._log = log
        self._redactor = redactor
        self._catch_up_seconds = min(budget, _CATCH_UP_SECONDS)
        self._prices = Prices(assignment.pin.model, assignment.setup)
        self._progress = anyio.Event()
        self._needs_more: float | None = None
        self._ran_out = False
        self._failures = 0
        self.ledger = ProxyLogTotals(self._prices, redactor)

    async def model_order(self, lifetime: float) -> commands.ProxyCommand:
        assignment = self._assignment
        model, provider = assignment.pin.model, assignment.setup.provider
        assert model is not None
        assert provider is not None
        return {
            "stage": assignment.stage_number,
            "model": {
                "name": model.name,
                "api": provider.api,
                "region": provider.region,
                "api_root": provider.api_root(model.base_url),
                "key": assignment.secrets[MODEL_KEY],
                "key_header": provider.key_header,
                "token": assignment.stage_token,
                "lifetime": lifetime,
                "rates": await anyio.to_thread.run_sync(self._prices.rates),
                "rates_by_mode": await anyio.to_thread.run_sync(self._prices.rates_by_mode),
                "allowance": assignment.allowance,
                "may_ask_for_more": assignment.pin.overrides.max_trial_cost_usd is None,
            },
        }

    async def follow(self, reactions: Reactions) -> None:
        """Until cancelled."""
        async with anyio.create_task_group() as group:
            group.start_soon(self._react, reactions)
            group.start_soon(self._save)
            await self._keep_reading()

    async def read_once(self) -> None:
        """Read all that has been logged by a proxy that is not followed."""
        count = (await self._proxy.send({}))["events"]
        async with anyio.create_task_group() as group:
            group.start_soon(self._keep_reading)
            await self._catch_up(count)
            group.cancel_scope.cancel()

    async def _keep_reading(self) -> None:
        while True:
            with suppress(InfrastructureError, ValueError, KeyError):
                await self._read()
            self._failures += 1
            self._wake()
            await anyio.sleep(_RETRY_SECONDS)

    async def revoke(self) -> None:
        """Ends the token, and records how the calls went."""
        while True:
            reply = await self._proxy.send({"revoke": _DRAIN_SECONDS, "stage": self._assignment.stage_number})
            if reply["standing"] is None:
                return
            if reply["standing"].get("settled", True):
                break
        if failure := reply["standing"]["last_failure"]:
            failure["message"] = self._redactor.text(failure["message"])
        if (refusal := reply["standing"].get("last_refusal")) is not None:
            reply["standing"]["last_refusal"] = refusal = self._redactor.text(refusal)
            if (note := f"the provider refused the agent's last call: {refusal}") not in self._record.notes:
                self._record.notes.append(note)
        whole, usage = await self._catch_up(reply["events"]), self.ledger.usage
        unknown = {"complete": False} | ({} if usage.calls else {"tokens": None, "cost_usd": None})
        self._record.usage = usage if whole else usage.model_copy(update=unknown)
        self._record.standing = ProviderCallStats(**reply["standing"])

    async def read_to_end(self) -> bool:
        """Whether the ledger has all that the proxy has logged."""
        return await self._catch_up((await self._proxy.send({}))["events"])

    async def _catch_up(self, count: int) -> bool:
        give_up_at = self._failures + _FAILURES_BORNE
        with anyio.move_on_after(self._catch_up_seconds):
            while self.ledger.count < count and self._failures < give_up_at:
                await self._progress.wait()
        return self.ledger.count >= count

    async def _read(self) -> None:
        partial = b""
        async with self._proxy.events() as chunks:
            async for chunk in chunks:
                *lines, partial = (partial + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if self.ledger.add(event):
                        self._note(event)
                self._wake()

    def _wake(self) -> None:
        self._progress.set()
        self._progress = anyio.Event()

    def _note(self, event: dict[str, Any]) -> None:
        self._ran_out |= event["event"] == "ran_out"
        if event["event"] == "needs_more":
            self._needs_more = event["spent_usd"]
        if event["event"] == "call" and self._record.standing is None:
            self._record.usage = self.ledger.usage.model_copy(update={"complete": False})

    @property
    def _agent_runs(self) -> bool:
        agent = self._record.step(StepName.AGENT)
        return agent is not None and agent.finished_at is None

    async def _react(self, reactions: Reactions) -> None:
        while True:
            if not (self._agent_runs and (self._ran_out or self._needs_more is not None)):
                await self._progress.wait()
                continue
            try:
                if self._ran_out:
                    return await reactions.to_trial_limit()
                await self._ask_for_more(reactions)
            except InfrastructureError:
                await anyio.sleep(_RETRY_SECONDS)

    async def _ask_for_more(self, reactions: Reactions) -> None:
        spent = self._needs_more
        if (allowance := await self._journal.top_up(spent or 0)) is None:
            reactions.to_job_limit()
        else:
            await self._proxy.send({"allowance": allowance})
        if self._needs_more == spent:
            self._needs_more = None

    async def _save(self) -> None:
        """So that an attempt that is lost with its worker keeps its cost."""
        saved = 0
        while True:
            if self.ledger.usage.calls == saved or not self._agent_runs:
                await self._progress.wait()
                continue
            saved = self.ledger.usage.calls
            await self._log.checkpoint()
            await anyio.sleep(_SAVE_SECONDS)
