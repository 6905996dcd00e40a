"""The model relay and a scripted model, on loopback."""

import json
from contextlib import asynccontextmanager, closing

import httpx

from tests.support.models import KEY, loopback_model
from trialyard.domain.attempts.providers import ProviderCallStats
from trialyard.sandbox.egress_proxy import LocalProxy

TOKEN = "the-token"
RATES = [{"above": 0, "input_tokens": 1000, "cached_tokens": 500, "cache_write_tokens": 0, "output_tokens": 4000}]
ASK = {"model": "m", "messages": [{"role": "user", "content": "hello"}]}


class RelayClient:
    """Calls the model relay as an agent does, and controls it as a worker does."""

    def __init__(self, proxy, server, http):
        self.proxy, self.server, self.http = proxy, server, http

    def post(self, path="/v1/messages", faults="", **body):
        return self.http.post(path, json=ASK | body, headers={"x-script": faults})

    async def event(self, kind, number=1):
        found = []
        async with self.proxy.events() as chunks:
            async for chunk in chunks:
                found += [event for event in map(json.loads, chunk.splitlines()) if event["event"] == kind]
                if len(found) >= number:
                    return found[number - 1]
        raise AssertionError

    async def fault(self):
        return ProviderCallStats(**await self.standing(revoke=0)).fault("agent", None)

    async def standing(self, **order):
        return (await self.proxy.send(order))["standing"]


@asynccontextmanager
async def relay(certificate=None, trusted=None, root="/base/v1", **model):
    given = {"name": "m", "key": KEY, "key_header": "authorization", "token": TOKEN, "lifetime": 600}
    with loopback_model(certificate) as server, closing(LocalProxy(trusted)) as proxy:
        given["api_root"] = f"{'https://localhost' if certificate else 'http://127.0.0.1'}:{server.server_port}{root}"
        await proxy.start()
        await proxy.send({"model": given | {"rates": RATES, "allowance": None, "may_ask_for_more": False} | model})
        options = {"headers": {"x-api-key": TOKEN}, "trust_env": False, "verify": False, "timeout": 60}
        async with httpx.AsyncClient(base_url=proxy.url, **options) as http:
            yield RelayClient(proxy, server, http)
        await proxy.send({"revoke": 0})
