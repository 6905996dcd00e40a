"""The REST API, as the commands use it."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote, urlsplit
from uuid import UUID, uuid4

import anyio
import httpx
from pydantic import BaseModel

from trialyard.domain.errors import Finding, InvalidError, NotFoundError, SetupError, TrialyardError, UnavailableError
from trialyard.domain.evaluations.evaluation import Evaluation, Sample
from trialyard.domain.jobs.pins import Skill
from trialyard.domain.resources import (
    Agent,
    Job,
    JobPlan,
    Page,
    Secret,
    Worker,
)
from trialyard.domain.tasks.versions import Benchmark, Version, VersionDiff, VersionSummary
from trialyard.settings import MIB, Settings
from trialyard.store.home import FIRST_KEY_FILE

if TYPE_CHECKING:
    from trialyard.cli.daemon import PrivateDaemon

M = TypeVar("M", bound=BaseModel)

_TIMEOUT = httpx.Timeout(600, connect=10)
_AWAY = (502, 503, 504)
_PAGE = 1000


class Client:
    def __init__(self, http: httpx.AsyncClient, daemon: "PrivateDaemon | None") -> None:
        self._http = http
        self.daemon = daemon
        """Set if this command runs its own."""

    async def push(self, name: str, archive: IO[bytes], *, skip_invalid: bool, tags: Sequence[str] = ()) -> Version:
        params = {"skip_invalid": skip_invalid, "tag": tags}
        return await self.call(Version, "POST", f"benchmarks/{name}/versions", params=params, **_body(archive))

    async def import_job(self, archive: IO[bytes], params: Mapping[str, object]) -> list[Evaluation]:
        return (await self.call(Page[Evaluation], "POST", "imports", params=params, **_body(archive))).items

    def benchmarks(self) -> AsyncIterator[Benchmark]:
        return self.items(Page[Benchmark], "benchmarks")

    def versions(self, name: str) -> AsyncIterator[VersionSummary]:
        return self.items(Page[VersionSummary], f"benchmarks/{name}/versions")

    async def version(self, name: str, ref: str) -> Version:
        return await self.call(Version, "GET", f"benchmarks/{name}/versions/{ref}")

    async def diff(self, name: str, base: str, head: str) -> VersionDiff:
        return await self.call(VersionDiff, "GET", f"benchmarks/{name}/versions/{head}/diff", params={"base": base})

    async def save_version(self, name: str, version_id: UUID, target: Path) -> None:
        with target.open("wb") as file:
            await self.download(f"benchmarks/{name}/versions/{version_id}/download", file)

    async def put_tag(self, name: str, tag: str, ref: str) -> VersionSummary:
        return await self.call(VersionSummary, "PUT", f"benchmarks/{name}/tags/{tag}", json={"ref": ref})

    async def delete_tag(self, name: str, tag: str) -> None:
        async with self.request("DELETE", f"benchmarks/{name}/tags/{tag}"):
            return

    async def push_skills(self, archive: bytes) -> list[Skill]:
        return (await self.call(Page[Skill], "POST", "skills", content=archive)).items

    def agents(self) -> AsyncIterator[Agent]:
        return self.items(Page[Agent], "agents")

    def secrets(self) -> AsyncIterator[Secret]:
        return self.items(Page[Secret], "secrets")

    async def put_secret(self, name: str, value: str, *, exposable: bool) -> Secret:
        body = {"value": value, "exposable": exposable}
        return await self.call(Secret, "PUT", f"secrets/{quote(name, safe='')}", json=body)

    async def delete_secret(self, name: str) -> None:
        async with self.request("DELETE", f"secrets/{quote(name, safe='')}"):
            return

    async def plan(self, request: dict[str, Any]) -> JobPlan:
        return await self.call(JobPlan, "POST", "jobs", json=request)

    async def submit(self, request: dict[str, Any]) -> Job:
        """Tried twice under one key, so that a lost answer leaves no job that nobody knows of."""
        headers = {"Idempotency-Key": str(uuid4())}
        try:
            return await self.call(Job, "POST", "jobs", json=request, headers=headers)
        except UnavailableError:
            await anyio.sleep(1)
            return await self.call(Job, "POST", "jobs", json=request, headers=headers)

    async def job(self, job_id: UUID, wait: float = 0) -> Job:
        return await self.call(Job, "GET", f"jobs/{job_id}", params={"wait": wait})

    async def jobs(self, limit: int) -> Page[Job]:
        return await self.call(Page[Job], "GET", "jobs", params={"limit": limit})

    async def cancel(self, job_id: UUID, wait: float = 0) -> Job:
        return await self.call(Job, "POST", f"jobs/{job_id}/cancel", params={"wait": wait})

    async def control(self, job_id: UUID, action: str) -> Job:
        return await self.call(Job, "POST", f"jobs/{job_id}/{action}")

    async def regrade(self, job_id: UUID, request: dict[str, Any]) -> Job:
        return await self.call(Job, "POST", f"jobs/{job_id}/regrade", json=request)

    async def change(self, job_id: UUID, fields: dict[str, int | None]) -> Job:
        return await self.call(Job, "PATCH", f"jobs/{job_id}", json=fields)

    async def delete_job(self, job_id: UUID, *, keep_evaluation: bool) -> None:
        async with self.request("DELETE", f"jobs/{job_id}", params={"keep_evaluation": keep_evaluation}):
            return

    def workers(self) -> AsyncIterator[Worker]:
        return self.items(Page[Worker], "workers")

    async def control_worker(self, worker_id: UUID, action: str) -> Worker:
        return await self.call(Worker, "POST", f"workers/{worker_id}/{action}")

    async def evaluation(self, evaluation_id: UUID) -> Evaluation:
        return await self.call(Evaluation, "GET", f"evaluations/{evaluation_id}")

    def samples(self, evaluation_id: UUID) -> AsyncIterator[Sample]:
        return self.items(Page[Sample], f"evaluations/{evaluation_id}/samples")

    async def evaluation_of(self, given: UUID) -> Evaluation:
        """By its own id, or its job's."""
        with suppress(NotFoundError):
            return await self.evaluation(given)
        try:
            return await self.evaluation((await self.job(given)).evaluation_id)
        except NotFoundError:
            raise InvalidError(f"There is no evaluation or job {given}") from None

    async def evaluations(self, benchmark: str | None, limit: int) -> Page[Evaluation]:
        params: dict[str, str | int] = {"benchmark": benchmark} if benchmark else {}
        return await self.call(Page[Evaluation], "GET", "evaluations", params=params | {"limit": limit})

    async def export(self, evaluation_id: UUID, target: IO[bytes], **params: str) -> None:
        await self.download(f"evaluations/{evaluation_id}/export", target, params=params)

    async def items(self, model: type[Page[M]], path: str) -> AsyncIterator[M]:
        params: dict[str, str | int] = {"limit": _PAGE}
        while True:
            page = await self.call(model, "GET", path, params=params)
            for item in page.items:
                yield item
            if page.next is None:
                return
            params["cursor"] = page.next

    async def download(self, path: str, target: IO[bytes], **options: Any) -> None:
        async with self.request("GET", path, **options) as response:
            async for chunk in response.aiter_bytes():
                target.write(chunk)
        target.flush()

    async def call(self, model: type[M], method: str, path: str, **options: Any) -> M:
        async with self.request(method, path, **options) as response:
            try:
                return model.model_validate_json(await response.aread())
            except ValueError:
                raise TrialyardError(f"The answer from {response.url} is not Trialyard's") from None

    @asynccontextmanager
    async def request(self, method: str, path: str, **options: Any) -> AsyncIterator[httpx.Response]:
        if "json" in options:
            # httpx would refuse NaN or a stray byte with a traceback. The server names the field.
            options["content"] = json.dumps(options.pop("json"))
        try:
            async with self._http.stream(method, f"v1/{path}", **options) as response:
                if not response.is_success:
                    await response.aread()
                    raise _explain(response)
                yield response
        except httpx.TransportError as error:
            raise UnavailableError(f"No answer from {self._http.base_url}: {error or type(error).__name__}") from None


def _body(archive: IO[bytes]) -> dict[str, Any]:
    async def chunks() -> AsyncIterator[bytes]:
        while chunk := archive.read(MIB):
            yield chunk

    size = archive.seek(0, 2)
    archive.seek(0)
    # The answer comes when the whole archive has been read, which takes as long as its size needs.
    timeout = httpx.Timeout(_TIMEOUT.write, connect=_TIMEOUT.connect, read=None)
    return {"content": chunks(), "headers": {"Content-Length": str(size)}, "timeout": timeout}


def _explain(response: httpx.Response) -> TrialyardError:
    try:
        problem = response.json()
        detail, findings = str(problem["detail"]), [Finding(**item) for item in problem.get("errors", ())]
    except (ValueError, KeyError, TypeError):
        detail, findings = f"{response.url} answered {response.status_code} {response.reason_phrase}", []
    if response.status_code in (413, 422):
        # The detail repeats the first findings, which are about to be listed.
        return InvalidError(detail.partition(f": {findings[0]}")[0] if findings else detail, findings)
    if response.status_code == 404:
        return NotFoundError(detail)
    return UnavailableError(detail) if response.status_code in _AWAY else TrialyardError(detail)


@asynccontextmanager
async def connect(settings: Settings, *, worker: bool = False) -> AsyncIterator[Client]:
    """To the daemon at TRIALYARD_URL, else to a private one on the home."""
    async with AsyncExitStack() as stack:
        daemon = None
        if settings.url:
            url, key = settings.url if "://" in settings.url else f"http://{settings.url}", _key(settings)
        else:
            from trialyard.cli.daemon import private_daemon

            daemon = await stack.enter_async_context(private_daemon(settings, worker=worker))
            url, key = daemon.url, daemon.key
        try:
            http = httpx.AsyncClient(
                base_url=url,
                headers={"Authorization": f"Bearer {key}"},
                timeout=_TIMEOUT,
                # A proxy cannot reach this machine's loopback, and must not see the key.
                trust_env=not _is_local(url),
                # Loading the root certificates takes longer than most commands.
                verify=url.startswith("https"),
            )
        except (httpx.InvalidURL, ValueError) as error:
            raise SetupError(f"TRIALYARD_URL or TRIALYARD_API_KEY is malformed: {type(error).__name__}") from None
        yield Client(await stack.enter_async_context(http), daemon)


def _is_local(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")


def is_remote(settings: Settings) -> bool:
    return bool(settings.url and not _is_local(settings.url if "://" in settings.url else f"//{settings.url}"))


def _key(settings: Settings) -> str:
    if settings.api_key:
        return settings.api_key.get_secret_value().strip()
    first_key = settings.home / FIRST_KEY_FILE
    # The home's own key is never sent to another machine unasked.
    if first_key.is_file() and not is_remote(settings):
        return first_key.read_text().strip()
    raise SetupError("Set TRIALYARD_API_KEY to a key of the daemon at TRIALYARD_URL")
