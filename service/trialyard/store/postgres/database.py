"""Connections to Postgres."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import cache
from typing import Any, TypeAlias, TypeVar

import anyio
import asyncpg
from pydantic_core import to_json

from trialyard.domain.errors import SetupError, UnavailableError
from trialyard.domain.resources import Page
from trialyard.shipped import known_revisions

T = TypeVar("T")

CHANNEL = "trialyard"
# With the release's schema after it, which tells a migration who is connected.
APPLICATION = "trialyard/"
_CONNECT_SECONDS = 5
# How long one session may take. A Postgres that is frozen, or cut off, says nothing at all.
SHORT = 15.0
LONG = 600.0
_POOL_SECONDS = 10
_POOL_SIZE = 10
# Behind a pooler, an idle connection keeps a place that another process may be waiting for.
_IDLE_BEHIND_POOLER_SECONDS = 2
_PREPARED_STATEMENTS = 500
# Connection lost, too few resources, shut down or starting, a system error; a standby, idle too long, a deadlock.
_PASSING_STATES = ("08", "53", "57", "58", "25006", "25P03", "40")
# The last is what asyncpg raises between a server's last words and its hanging up.
BROKEN_CONNECTION = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError)

# A statement, because PgBouncer refuses these as startup parameters.
# A process that is frozen inside a transaction must not keep a job's row from everyone else.
_SESSION_SETTINGS = "SET jit = off; SET idle_in_transaction_session_timeout = '10s'"
_NO_TIMEOUTS = """SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN
    ('statement_timeout', 'transaction_timeout', 'idle_session_timeout', 'idle_in_transaction_session_timeout')"""
_PARAMETER = re.compile(r"(?<![:\w]):([a-z_]\w*)")


class Record(asyncpg.Record):
    """A row whose columns are attributes too."""

    __slots__ = ()

    def __getattr__(self, column: str) -> Any:
        try:
            return self[column]
        except KeyError:
            raise AttributeError(column) from None


Connection: TypeAlias = "asyncpg.Connection[Record]"


def as_json(value: object) -> str | None:
    """For a parameter that the statement casts to json. None stays SQL NULL."""
    return None if value is None else to_json(value).decode()


@cache
def _numbered(sql: str) -> tuple[str, list[str]]:
    """With `$1` for `:name`, and the names in that order."""
    names = list(dict.fromkeys(_PARAMETER.findall(sql)))
    return _PARAMETER.sub(lambda found: f"${names.index(found[1]) + 1}", sql), names


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    async def all(self, sql: str, **parameters: object) -> Sequence[Record]:
        statement, names = _numbered(sql)
        return await self.connection.fetch(statement, *[parameters[name] for name in names])

    async def first(self, sql: str, **parameters: object) -> Record | None:
        return next(iter(await self.all(sql, **parameters)), None)

    async def one(self, sql: str, **parameters: object) -> Record:
        (row,) = await self.all(sql, **parameters)
        return row

    async def notify(self, *topics: str) -> None:
        """Wake whoever listens for these topics, once the transaction commits."""
        await self.all("SELECT pg_notify(:channel, :topics)", channel=CHANNEL, topics=" ".join(topics))


class Database:
    def __init__(self, url: str) -> None:
        scheme, separator, rest = url.partition("://")
        if not separator or scheme.partition("+")[0] not in ("postgresql", "postgres"):
            raise SetupError("database_url must start with postgresql://")
        self._url = f"postgresql://{rest}"
        self._idle: dict[Connection, asyncio.TimerHandle | None] = {}
        self._has_pooler: bool | None = None
        self._places = asyncio.Semaphore(_POOL_SIZE)

    async def connect(self) -> Connection:
        try:
            if self._has_pooler is None:
                self._has_pooler = await self._find_pooler()
            connection = await self._open(_SESSION_SETTINGS, _PREPARED_STATEMENTS)
            for name in ("json", "jsonb"):
                await connection.set_type_codec(name, schema="pg_catalog", encoder=str, decoder=json.loads)
        except (ValueError, asyncpg.PostgresError, *BROKEN_CONNECTION) as error:
            raise _unavailable(error) from None
        return connection

    async def _open(self, settings: str, prepared_statements: int) -> Connection:
        """asyncpg reads the URL itself, so that `sslmode` and the like mean what they do to libpq."""
        connection = await asyncpg.connect(
            self._url,
            timeout=_CONNECT_SECONDS,
            server_settings={"application_name": APPLICATION + known_revisions()[-1]},
            record_class=Record,
            statement_cache_size=prepared_statements,
        )
        with ExitStack() as on_failure:
            on_failure.callback(connection.terminate)
            # A pooler that is full lets a client in, and then holds its first statement.
            with anyio.move_on_after(_CONNECT_SECONDS) as waiting:
                await connection.execute(settings)
            if waiting.cancelled_caught:
                raise TimeoutError(f"no session began in {_CONNECT_SECONDS} s; if there is a pooler, it may be full")
            on_failure.pop_all()
        return connection

    async def _find_pooler(self) -> bool:
        """Whether there is one. Raises SetupError unless it gives each connection a session of its own."""
        with ExitStack() as stack:

            async def open_one() -> Connection:
                # It leaves nothing that matters in a session that others share. Some poolers stop sharing at a SET.
                stack.callback((opened := await self._open("SET trialyard.probe = 1", 0)).terminate)
                return opened

            async def process_of(connection: Connection) -> int:
                return int(await connection.fetchval("SELECT pg_backend_pid()", timeout=_CONNECT_SECONDS))

            first = await open_one()
            if await process_of(first) == first.get_server_pid():
                return False
            second = await open_one()
            # In this order, so that a pooler that hands out its sessions in turn is caught too.
            seen = {(each, await process_of(each)) for each in (first, first, second, second) * 2}
        if not len(seen) == len({process for _, process in seen}) == 2:
            raise SetupError(
                "database_url leads to a pooler in transaction or statement mode, where locks and notifications do not "
                "work. Set its pool_mode to session, or connect to Postgres itself."
            )
        return True

    async def ping(self) -> None:
        await self.all("SELECT 1")

    async def aclose(self) -> None:
        while self._idle:
            self._pop_idle().terminate()

    @asynccontextmanager
    async def transaction(self, budget: float = SHORT) -> AsyncIterator[Session]:
        async with self._connection(budget) as connection, connection.transaction():
            yield Session(connection)

    @asynccontextmanager
    async def session(self, budget: float = SHORT) -> AsyncIterator[Session]:
        """Each statement commits by itself."""
        async with self._connection(budget) as connection:
            yield Session(connection)

    @asynccontextmanager
    async def own_session(self) -> AsyncIterator[Session]:
        """For maintenance: outside the pool, with no budget, and a cancel cuts it."""
        connection = await self.connect()
        try:
            await connection.execute(_NO_TIMEOUTS)
            yield Session(connection)
        except (asyncpg.PostgresError, ConnectionError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            raise (_unavailable(error) if _passes(error) else SetupError(f"Postgres refused: {error}")) from None
        finally:
            connection.terminate()

    async def all(self, sql: str, **parameters: object) -> Sequence[Record]:
        async with self._connection(SHORT) as connection:
            return await Session(connection).all(sql, **parameters)

    async def first(self, sql: str, **parameters: object) -> Record | None:
        return next(iter(await self.all(sql, **parameters)), None)

    @asynccontextmanager
    async def _connection(self, budget: float) -> AsyncIterator[Connection]:
        # A cancel waits for the session, so that no caller is left unsure of what it has committed.
        # The budget is kept by cutting the connection, which needs no answer from Postgres.
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.CancelScope(shield=True):
            connection = await self._take()
            cut = asyncio.get_running_loop().call_later(budget, connection.terminate)
            try:
                yield connection
            except (asyncpg.PostgresError, *BROKEN_CONNECTION) as error:
                if not _passes(error):
                    raise
                connection.terminate()
                # The others may be just as dead, and each would take a whole budget to show it.
                await self.aclose()
                raise _unavailable(error) from None
            finally:
                cut.cancel()
                self._put_back(connection)

    async def _take(self) -> Connection:
        """asyncpg's own pool starts two tasks for each use, which costs more than most statements here."""
        try:
            async with asyncio.timeout(_POOL_SECONDS):
                await self._places.acquire()
        except TimeoutError:
            raise _unavailable(TimeoutError(f"no connection came free in {_POOL_SECONDS} s")) from None
        try:
            while self._idle:
                if not (connection := self._pop_idle()).is_closed():
                    return connection
            return await self.connect()
        except BaseException:
            self._places.release()
            raise

    def _pop_idle(self) -> Connection:
        """The one that was used last, so that the others can expire."""
        connection, expiry = self._idle.popitem()
        if expiry:
            expiry.cancel()
        return connection

    def _put_back(self, connection: Connection) -> None:
        if connection.is_closed() or connection.is_in_transaction():
            connection.terminate()
        elif self._has_pooler:
            loop = asyncio.get_running_loop()
            self._idle[connection] = loop.call_later(_IDLE_BEHIND_POOLER_SECONDS, self._expire, connection)
        else:
            self._idle[connection] = None
        self._places.release()

    def _expire(self, connection: Connection) -> None:
        del self._idle[connection]
        connection.terminate()


def _passes(error: BaseException) -> bool:
    """A statement that a migration has made stale does too, since a new connection prepares it again."""
    if isinstance(error, asyncpg.InvalidCachedStatementError) or not isinstance(error, asyncpg.PostgresError):
        return True
    return str(error.sqlstate).startswith(_PASSING_STATES)


def _unavailable(error: BaseException) -> UnavailableError:
    return UnavailableError(f"Postgres cannot be reached: {str(error) or type(error).__name__}")


def page(items: list[T], cursors: Sequence[object], limit: int) -> Page[T]:
    """From a query that asked for one row more than `limit`."""
    return Page(items=items[:limit], next=str(cursors[limit - 1]) if len(items) > limit else None)
