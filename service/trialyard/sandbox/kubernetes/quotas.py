"""The namespace's resource quotas."""

import random
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import anyio

from trialyard.domain.faults import InfrastructureError
from trialyard.sandbox.kubernetes.client import ClusterClient, ClusterError, Object
from trialyard.sandbox.protocol import NoRoomError

Usage = Counter[str]
"""Amounts in thousandths, keyed by the names that a quota uses."""

EXCEEDED = re.compile(r"exceeded quota: ([^,]+), requested: (\S+), used: \S+, limited: (\S+)")
_SCOPES_OF_EVERY_POD = {"Terminating", "NotBestEffort"}
_RETRY_DELAYS_FOR_A_TURN = 10


def usage(*sizes: Object) -> Usage:
    """Return what one pod counts against a quota, given the `resources` of its containers."""
    total = Counter({"pods": 1000, "count/pods": 1000})
    for size in sizes:
        for name, amount in _amounts(size["requests"]).items():
            total.update({name: amount, f"requests.{name}": amount})
        total.update({f"limits.{name}": amount for name, amount in _amounts(size["limits"]).items()})
    return total


def usage_of(manifest: Object) -> Usage:
    return usage(*(container["resources"] for container in manifest["spec"]["containers"]))


class Quotas:
    """Decides whether pods can ever fit the namespace's quotas, and waits until they do."""

    def __init__(self, client: ClusterClient, retry_delay: float) -> None:
        self._client = client
        self._retry_delay = retry_delay
        self._used_at_turn: object = None
        self._turn_ends_at = 0.0
        self.waiting = 0

    def refusal(self, exceeded: re.Match[str], beside: Usage) -> InfrastructureError:
        """Return the error for a refused pod. It needs the pods `beside` it, which must be removed before a wait."""
        requested, limited = (_amounts(dict(re.findall("([^,=]+)=([^,]+)", text))) for text in exceeded.groups()[1:])
        return self._refusal(exceeded[0], exceeded[1], limited, requested + beside)

    async def require(self, spare: Usage, beside: Usage) -> None:
        """Raise unless `spare` is free. What it is `beside` exists, and must be removed before a wait."""
        for name, quota in (await self._all()).items():
            if _counts_every_pod(quota) and not _has_free(quota, spare):
                why = f"the quota {name} would have no room for a separate verifier or a driver"
                raise self._refusal(why, name, _limits(quota), spare + beside)

    def _refusal(self, why: str, name: str, limits: Usage, needed: Usage) -> InfrastructureError:
        if _never_fits(needed, limits):
            return InfrastructureError(f"the trial alone is larger than the namespace's quota ({why})")
        return NoRoomError(why, partial(self._await_free, name, needed), is_queue=True)

    async def _await_free(self, name: str, needed: Usage) -> None:
        self.waiting += 1
        try:
            while True:
                await anyio.sleep(self._retry_delay * random.uniform(1, 3))
                with suppress(ClusterError):
                    quota = (await self._all()).get(name)
                    if quota is None or _never_fits(needed, _limits(quota)):
                        return
                    if _has_free(quota, needed) and self._take_turn(quota):
                        return
        finally:
            self.waiting -= 1

    def _take_turn(self, quota: Object) -> bool:
        """Let one waiter at a time have the room that is free. Several would each take a part, and all start over."""
        used, now = quota["status"].get("used"), anyio.current_time()
        if used == self._used_at_turn and now < self._turn_ends_at:
            return False
        self._used_at_turn, self._turn_ends_at = used, now + _RETRY_DELAYS_FOR_A_TURN * self._retry_delay
        return True

    async def _all(self) -> dict[str, Object]:
        return {quota["metadata"]["name"]: quota for quota in await self._client.items("resourcequotas")}


def _counts_every_pod(quota: Object) -> bool:
    return _SCOPES_OF_EVERY_POD.issuperset(quota["spec"].get("scopes", ())) and "scopeSelector" not in quota["spec"]


def _has_free(quota: Object, needed: Usage) -> bool:
    limits, used = _limits(quota), _amounts(quota["status"].get("used", {}))
    return all(used[kind] + needed[kind] <= limit for kind, limit in limits.items() if needed[kind])


def _never_fits(needed: Usage, limits: Usage) -> bool:
    return any(needed[kind] > limit for kind, limit in limits.items())


def _limits(quota: Object) -> Usage:
    return _amounts(quota["status"].get("hard", {}))


def _amounts(quantities: Mapping[str, str]) -> Usage:
    return Counter({name: _thousandths(quantity) for name, quantity in quantities.items()})


def _thousandths(quantity: str) -> int:
    number = quantity.rstrip("mkKMGTPEi")
    suffix = quantity.removeprefix(number)
    power = -1 if suffix == "m" else " KMGTPE".index(suffix[:1].upper() or " ")
    return round(1000 * float(number) * float(1024 if suffix.endswith("i") else 1000) ** power)
