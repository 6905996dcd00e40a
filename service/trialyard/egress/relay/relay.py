"""Relays model calls: takes the sandbox's token, adds the real key, and meters the answer."""

import asyncio
import hmac
import math
import time
from contextlib import suppress
from dataclasses import replace
from urllib.parse import SplitResult, urlsplit

import h11

from ..commands import EventLog, ModelConfig
from ..dial import Dialer
from ..wire import BROKEN, Peer, end_to_end
from .accounting import CallStatsRecorder, SpendLimiter
from .credential import Credential
from .failures import CallFailure, FailureCause, retry_after
from .metering import Charge, cost_at, total_cost, total_tokens
from .responses import AnswerEnding, Call
from .routing import RefusedRequestError, Request, names_of, offered_tokens, read_request

_AT_ONCE, _AT_ONCE_UNDER_A_LIMIT = 16, 8
_MAX_CALLS = 100_000
_BYTES_PER_TOKEN = 4
# Some agents give up at the first 429, and with it all that the attempt has paid for.
_TRIES = 6
# For all tries of a call. Agents give up on a call that stays silent for longer.
_MOST_WAITING_SECONDS = 300
_CONTROL_SECONDS, _CONTROL_TRY_SECONDS = 180, 60
# A back end bounds how long one order may take.
_ORDER_SECONDS = 10
_MAX_ERROR_BYTES = 1024 * 1024
# An agent may well hang up on a stream that is flowing. It does not on one that has stalled, unless it has given up.
_STALLED_SECONDS = 30


class Relay:
    def __init__(self, model: ModelConfig, dialer: Dialer, events: EventLog) -> None:
        self._model = model
        self._names = names_of(model["name"])
        self._credential = Credential(model)
        self._dialer = dialer
        self._events = events
        self._of_own_model, self._of_any_model = CallStatsRecorder(), CallStatsRecorder()
        self._dies_at = math.inf
        self._final: dict[str, object] = {}
        self._under_way: dict[asyncio.Timeout, Call] = {}
        self._idle = asyncio.Event()
        self._settling: asyncio.Task[None] | None = None
        self._latest: Call | None = None
        self._last_answered: Request | None = None
        self._last_failed: Request | None = None
        self._own_refusal: str | None = None
        self._held: Peer | None = None
        self.spend_limiter = SpendLimiter(model["allowance"], events, may_ask=model["may_ask_for_more"])
        self._turns = asyncio.Semaphore(_AT_ONCE_UNDER_A_LIMIT if self.spend_limiter.limited else _AT_ONCE)

    @property
    def _standing(self) -> CallStatsRecorder:
        """A side call to another model says little, unless the agent knows the job's model by no other name."""
        return self._of_own_model if self._of_own_model.calls else self._of_any_model

    def _standings_of(self, request: Request) -> list[CallStatsRecorder]:
        return [self._of_any_model, self._of_own_model][: (request.model is not None) + (request.model in self._names)]

    def report(self) -> dict[str, object]:
        spending = {"spent_usd": self.spend_limiter.spent, "ran_out": self.spend_limiter.ran_out}
        settled = self._settling is not None and self._settling.done()
        return (self._final or self._report_so_far()) | spending | {"settled": settled}

    def _report_so_far(self) -> dict[str, object]:
        now, call = min(time.monotonic(), self._dies_at), self._latest
        waiting = call if call in self._under_way.values() else None
        silence = max(now - waiting.heard, 0) if waiting else 0
        stalled = waiting and (not waiting.received or silence > _STALLED_SECONDS)
        return self._standing.report(now) | {
            "silent_sec": silence,
            "held_sec": self.spend_limiter.waited(now),
            "gave_up_on_provider": bool(stalled and waiting and waiting.client and waiting.client.has_hung_up),
            "gave_up_on_worker": self._held is not None and self._held.has_hung_up,
            "own_refusal": self._own_refusal,
        }

    async def revoke(self, patience: float) -> None:
        """What the provider does from here on is not held against it. Repeat it until the report is `settled`."""
        if self._settling is None:
            self._final, self._dies_at = self._report_so_far(), 0
            failure = self._standing.failure
            answered, failed = self._last_answered, self._last_failed
            is_in_doubt = self._standing.successes and failure and failure.is_ambiguous
            # In an API that has answered, or an agent could pick one that never does and so erase its score.
            control = answered.control(failed) if is_in_doubt and answered and failed else None
            self.spend_limiter.close()
            for timeout in self._under_way:
                timeout.reschedule(asyncio.get_running_loop().time() + patience)
            self._settling = asyncio.create_task(self._settle(control))
        if (await asyncio.wait([self._settling], timeout=patience + _ORDER_SECONDS))[0]:
            self._settling.result()

    async def _settle(self, control: Request | None) -> None:
        while self._under_way:
            self._idle.clear()
            await self._idle.wait()
        if control:
            self._final |= CallStatsRecorder.checked(await self._check(control))

    async def _check(self, request: Request) -> CallFailure | None:
        """Why the provider does not answer even a trivial request, if it does not."""
        give_up_at = time.monotonic() + _CONTROL_SECONDS
        for number in range(1, _TRIES + 1):
            budget = min(give_up_at - time.monotonic(), _CONTROL_TRY_SECONDS)
            failure = await self._exchange(Call(request, None), budget)
            if failure is None or failure.cause in (FailureCause.REFUSAL, FailureCause.LENGTH):
                return None
            wait = 2 ** (number - 1) if failure.retry_after is None else failure.retry_after
            if not failure.passes or number == _TRIES or time.monotonic() + wait >= give_up_at:
                break
            await asyncio.sleep(wait)
        return failure

    async def serve(self, client: Peer, head: h11.Request, url: SplitResult) -> None:
        try:
            self._authorize(offered_tokens(head, url))
            async with self._turns:
                request = await read_request(client, head, url, self._model, limited=self.spend_limiter.limited)
                await self._relay(request, client)
        except RefusedRequestError as refusal:
            self._own_refusal = self._scrub(str(refusal))
            await client.refuse(refusal.status, str(refusal))

    async def _relay(self, request: Request, client: Peer) -> None:
        waited = 0.0
        for tries_left in reversed(range(_TRIES)):
            if not await self._admit(request, client):
                return
            failure = await self._exchange(call := Call(request, client))
            wait = failure.retry_after if failure and failure.passes and call.held_back and tries_left else None
            if wait is None or wait > min(_MOST_WAITING_SECONDS - waited, self._dies_at - time.monotonic()):
                await self._finish(client, call)
                return
            waited += wait
            await asyncio.sleep(wait)

    def _authorize(self, given: list[str]) -> None:
        if not any(hmac.compare_digest(each.encode(), self._model["token"].encode()) for each in given):
            raise RefusedRequestError(401, "this is not the attempt's token")
        self._dies_at = min(self._dies_at, time.monotonic() + self._model["lifetime"])
        self._require_alive()

    def _require_alive(self) -> None:
        if time.monotonic() >= self._dies_at:
            raise RefusedRequestError(401, "the token ended with the agent's step")

    async def _admit(self, request: Request, client: Peer) -> bool:
        """False if the agent no longer waits for it."""
        if request.model is not None and self.spend_limiter.is_empty:
            self._held = client
            admitted = await self.spend_limiter.admits()
            self._require_alive()
            if not admitted:
                self.spend_limiter.refuse()
                raise RefusedRequestError(402, "the spend limit is reached")
        self._require_alive()
        if client.has_hung_up:
            return False
        if self._of_any_model.calls >= _MAX_CALLS:
            raise RefusedRequestError(400, f"past the limit of {_MAX_CALLS:,} calls")
        for standing in self._standings_of(request):
            standing.calls, self._held = standing.calls + 1, None
        return True

    async def _exchange(self, call: Call, budget: float | None = None) -> CallFailure | None:
        request, timeout = call.request, asyncio.timeout(budget)
        url = urlsplit(self._model["api_root"] + request.route)._replace(query=request.query)
        headers = [*request.headers, (b"accept-encoding", b"identity"), (b"content-length", b"%d" % len(request.body))]
        headers += self._credential.headers(request, url)
        self._latest = call if self._standing in self._standings_of(request) else self._latest
        try:
            async with timeout:
                self._under_way[timeout] = call
                with await self._dialer.request(url, request.method, headers) as provider:
                    await provider.send(h11.Data(request.body), h11.EndOfMessage())
                    response = await provider.response()
                    call.status, call.retry_after = response.status_code, retry_after(list(response.headers))
                    call.reading = AnswerEnding(list(response.headers))
                    await (self._hold_back if call.status >= 300 else self._pass_on)(provider, response, call)
        except BROKEN as error:
            call.abandoned, call.broke = timeout.expired(), str(error) or type(error).__name__
        finally:
            del self._under_way[timeout]
            self._idle.set()
            failure = self._record(call)
        return failure

    async def _finish(self, client: Peer, call: Call) -> None:
        """After the call is recorded, so that the agent's next one finds it paid for."""
        if call.held_back:
            head, body = call.held_back
            await client.send(head, h11.Data(body), h11.EndOfMessage())
        elif not call.broke:
            await client.send(h11.EndOfMessage())
        elif call.status is None or call.status >= 300:
            await client.refuse(502, f"no answer from the provider: {self._scrub(call.broke)}")

    async def _hold_back(self, provider: Peer, response: h11.Response, call: Call) -> None:
        """Only an error's body says whether waiting would help."""
        body = b""
        async for chunk in provider.body():
            self._hear(call, chunk)
            if len(body := body + chunk) > _MAX_ERROR_BYTES:
                raise EOFError("its error is too long")
        call.held_back = self._head(response), self._credential.mask(body)

    async def _pass_on(self, provider: Peer, response: h11.Response, call: Call) -> None:
        """To the end even if the agent hangs up: the provider bills the call either way."""

        async def send(event: h11.Event) -> None:
            with suppress(*BROKEN):
                if call.client:
                    await call.client.send(event)

        await send(self._head(response))
        held = b""
        async for chunk in provider.body():
            self._hear(call, chunk)
            ready, held = self._credential.split(self._credential.mask(held + chunk))
            await send(h11.Data(ready))
        await send(h11.Data(held))

    def _head(self, response: h11.Response) -> h11.Response:
        kept = end_to_end(response.headers, b"content-length", b"transfer-encoding", b"set-cookie")
        masked = [(name, self._credential.mask(value)) for name, value in kept]
        return h11.Response(status_code=response.status_code, headers=masked)

    def _hear(self, call: Call, chunk: bytes) -> None:
        for standing in () if call.received else self._standings_of(call.request):
            standing.answers += 1
        call.received, call.heard = call.received + len(chunk), time.monotonic()
        call.reading.feed(chunk)

    def _scrub(self, text: str) -> str:
        return self._credential.mask(text.encode(errors="replace")).decode()[:300]

    def _record(self, call: Call) -> CallFailure | None:
        call.reading.finish()
        failure = call.failure()
        failure = failure and replace(failure, message=self._scrub(failure.message))
        if (model := call.request.model) is None:
            return failure
        meter = call.reading.meter
        charges, cost = meter.charges(model), meter.reported_cost
        if cost is None and charges and all(charge["model"] in self._names for charge in charges):
            cost = self._cost(charges)
        billed = call.abandoned or (call.status is not None and call.status < 300 and not call.reading.errors)
        self.spend_limiter.spent += cost if cost is not None else self._estimate(call, charges) if billed else 0
        for standing in self._standings_of(call.request):
            standing.record(call.began, failure)
            if standing is self._standing and standing.failure:
                self._last_failed = call.request
            elif standing is self._standing:
                self._last_answered = call.request
        self._events.emit(
            "call",
            route=call.request.route,
            model=model[:200],
            control=call.client is None,
            status=failure.status if failure else call.status,
            error=failure and failure.message,
            cause=failure and failure.cause,
            seconds=round(time.monotonic() - call.began, 3),
            tokens=total_tokens(charges) if charges else None,
            charges=charges,
            cost_usd=cost,
            unmetered=billed and (not charges or failure is not None or call.request.has_unpriced_tool),
        )
        return failure

    def _cost(self, charges: list[Charge]) -> float | None:
        """At the rates of the job's model."""
        by_mode, usual = self._model.get("rates_by_mode", {}), self._model["rates"]
        return total_cost(charges, lambda charge: by_mode.get(charge["mode"], usual))

    def _estimate(self, call: Call, charges: list[Charge]) -> float:
        """For the allowance alone, so that a provider that reports nothing cannot be called without end."""
        sizes = {"input_tokens": len(call.request.body), "output_tokens": call.received}
        tokens = {name: size // _BYTES_PER_TOKEN for name, size in sizes.items()}
        return (self._cost(charges) if charges else cost_at(self._model["rates"], tokens)) or 0
