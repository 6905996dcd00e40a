"""Clients of the Gateway protocol: the real SDK in a process of its own, and plain HTTP."""

import base64
import hashlib
import json
import subprocess
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import httpx

from tests.support import tasks as made
from tests.support.daemon import ADMIN_KEY
from tests.support.tools import tool
from tests.support.waiting import WAIT_SEC

RELEASES = ["0.3.2", "0.11.2"]
B = "benchmark-containers"


class SdkError(Exception):
    pass


class Sdk:
    """`sdk("hub.push", folder)` calls that method of that client."""

    def __init__(self, process, release):
        self._process = process
        self.is_new = release != RELEASES[0]

    def __call__(self, name, /, *args, **kwargs):
        print(json.dumps([*name.split("."), args, kwargs], default=str), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        if "error" in answer:
            raise SdkError(answer["error"])
        return answer["result"]


@contextmanager
def running_sdk(release, daemon, key, home):
    env = {
        "HOME": str(home),
        "PYTHONPATH": str(tool(f"gatewaysdk/{release}")),
        "GATEWAY_CONFIG_DIR": str(home),
        "GATEWAY_HOST": daemon.url,
        "GATEWAY_PUBLIC_KEY": "anyone",
        "GATEWAY_SECRET_KEY": key,
        "OTEL_SDK_DISABLED": "true",
    }
    # -P keeps this folder's modules from hiding the SDK's imports.
    command = [tool("gatewaysdk/bin/python"), "-P", Path(__file__).with_name("call_gatewaysdk.py")]
    with subprocess.Popen(command, env=env, cwd=home, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sdk:
        yield Sdk(sdk, release)


def new_key(daemon, scope):
    return daemon.site.run("keys", "create", scope, "--scope", scope).stdout.strip()


def shard(index, total, dispatch="dispatch"):
    ids = {"dispatchId": dispatch, "jobId": uuid4().hex, "slotId": str(uuid4())}
    return {"protocol": 1, "index": index, "total": total, **ids}


def content_hash(files):
    return hashlib.sha256("".join(f"file:{path}{files[path]}" for path in sorted(files)).encode()).hexdigest()


def checksum(data):
    return base64.b64encode(hashlib.sha256(data).digest()).decode()


class Gateway:
    def __init__(self, daemon, key=ADMIN_KEY):
        how = {"timeout": 2 * WAIT_SEC, "verify": False, "trust_env": False}
        self.http = httpx.Client(base_url=f"{daemon.url}/api/public/", auth=("anyone", key), **how)
        self.keyless = httpx.Client(**how)

    def send(self, path, body):
        """As the SDK does, with NaN bare and lone surrogates escaped."""
        return self.http.post(path, content=json.dumps(body))

    def post(self, path, body, expect=200):
        return _answer(self.send(path, body), expect)

    def get(self, path, expect=200, **params):
        return _answer(self.http.get(path, params=params), expect)

    def announce(self, slug, files, archive=None, expect=200, **fields):
        archive = archive or made.tar(dict(sorted(files.items())), "w:gz")
        body = {
            "containerId": self.post(f"{B}/resolve", {"slug": slug})["containerId"],
            "contentHash": content_hash(files),
            "bundleSha256": checksum(archive),
            "bundleSizeBytes": len(archive),
        }
        return self.post(f"{B}/versions", body | fields, expect), archive

    def upload(self, slug, files, archive=None, **fields):
        draft, archive = self.announce(slug, files, archive, **fields)
        if "uploadUrl" in draft:
            _answer(self.keyless.put(draft["uploadUrl"], content=archive), 200)
        return draft["versionId"]

    def push(self, slug, files, archive=None, **fields):
        version = self.upload(slug, files, archive, **fields)
        return self.post(f"{B}/versions/{version}/finalize", fields)["versionId"]

    def resolve(self, slug, ref=None, expect=200):
        return self.post(f"{B}/resolve-version", {"slug": slug, "ref": ref}, expect)


def _answer(response, expect):
    assert response.status_code == expect, response.text
    return response.json()
