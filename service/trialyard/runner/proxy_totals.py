"""Adds up a proxy's log: what was called and what it cost, and what was let out."""

import json
from typing import Any

from trialyard.domain.attempts.egress import Egress
from trialyard.domain.attempts.usage import Tokens, Usage
from trialyard.domain.jobs.prices import Prices
from trialyard.domain.redaction.redactor import Redactor
from trialyard.egress.dns import PORT as DNS_PORT

_MAX_LISTED = 100
_LISTS = {"allowed": "allowed", "denied": "denied", "error": "errors"}


class ProxyLogTotals:
    def __init__(self, prices: Prices, redactor: Redactor) -> None:
        self._prices = prices
        self._redactor = redactor
        self._hosts: dict[str, set[str]] = {name: set() for name in _LISTS.values()}
        self._cut = False
        self._lines = {"egress.jsonl": bytearray(), "model_calls.jsonl": bytearray()}
        self.count = 0
        self.verifiers_hosts: set[str] = set()
        """Those that a verifier asked to be connected to. They are not redacted."""
        self.usage = Usage(source="proxy", tokens=Tokens(), cost_usd=0)

    def add(self, event: dict[str, Any]) -> bool:
        """Whether it is the next event. After a gap nothing is, so the log never passes for whole."""
        if event["seq"] != self.count + 1:
            return False
        self.count = event.pop("seq")
        match event["event"]:
            case "egress":
                if len(hosts := self._hosts[_LISTS[event["decision"]]]) < _MAX_LISTED:
                    hosts.add(self._redactor.text(event["host"]))
                self._cut |= len(hosts) == _MAX_LISTED
                if event["phase"] == "verify" and event["port"] != DNS_PORT:
                    self.verifiers_hosts.add(event["host"])
                self._keep("egress.jsonl", event)
            case "egress_cut":
                self._cut = True
            case "call":
                self._add_call(event)
                self._keep("model_calls.jsonl", event)
        return True

    def egress(self, *, whole: bool) -> Egress:
        if not whole:
            return Egress(state="unknown")
        return Egress(state="cut" if self._cut else "complete", **{k: sorted(v) for k, v in self._hosts.items()})

    def files(self, *, whole: bool) -> dict[str, bytes]:
        """An empty file would say that nothing happened, so a log that was not read whole leaves none."""
        return {
            name: bytes(lines) for name, lines in self._lines.items() if lines or (whole and name == "egress.jsonl")
        }

    def _add_call(self, event: dict[str, Any]) -> None:
        tokens, failed = event["tokens"] and Tokens(**event["tokens"]), event["error"] is not None
        if tokens and event["cost_usd"] is None:
            # A proxy of an earlier release logs no charges.
            charges = event.get("charges")
            event["cost_usd"] = (
                self._prices.of_charges(charges) if charges else self._prices.cost(event["model"], tokens)
            )
        # A call that failed with no word of its use is taken as free; one that succeeded is unknown.
        tokens, cost = (Tokens(), 0.0) if failed and not tokens else (tokens, event["cost_usd"])
        models = {event["model"], *(charge["model"] for charge in event.get("charges", ()))}
        known = len(self.usage.models) >= _MAX_LISTED
        call = Usage(
            source="proxy",
            calls=1,
            failed_calls=failed,
            rate_limited_calls=event.get("cause") == "temporary" if "cause" in event else event["status"] == 429,
            unmetered_calls=event["unmetered"],
            tokens=tokens,
            cost_usd=cost,
            models=[] if known else sorted(map(self._redactor.text, models)),
            complete=not event["unmetered"],
        )
        self.usage = Usage.total([self.usage, call]) or call

    def _keep(self, file: str, event: dict[str, Any]) -> None:
        fields = {key: value for key, value in event.items() if key != "event"}
        self._lines[file] += self._redactor.data(json.dumps(fields).encode()) + b"\n"
