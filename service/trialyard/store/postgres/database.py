"""Connections to Postgres: SQLAlchemy's engine and pool on asyncpg, with a deadline on every use.

Queries are SQLAlchemy statements over `store.tables`. `fetch` is for the few that run for every trial or request,
where the engine would cost more than Postgres does, and for those that are clearer as SQL. Large values need it too:
a subquery has reference cycles, so a value inside one stays in memory until the garbage collector next runs.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, nullcontext
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar, TypeVarTuple

import anyio
import asyncpg
import sqlalchemy as sa
from pydantic_core import to_json
from sqlalchemy import func, select
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine
from sqlalchemy.sql.selectable import TypedReturnsRows

from trialyard.domain.errors import SetupError, UnavailableError
from trialyard.domain.resources import Page
from trialyard.shipped import known_revisions

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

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
_TRANSIENT_STATES = ("08", "53", "57", "58", "25006", "25P03", "40")
# The last is what asyncpg raises after a server's fatal error, before the socket closes.
BROKEN_CONNECTION = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_DATABASE_ERRORS = (sa.exc.DBAPIError, sa.exc.EmulatedDBAPIException, asyncpg.PostgresError, *BROKEN_CONNECTION)

# A statement, because PgBouncer refuses these as startup parameters.
# A process that is frozen inside a transaction must not keep a job's row from everyone else.
_SESSION_SETTINGS = "SET jit = off; SET idle_in_transaction_session_timeout = '10s'"
_NO_TIMEOUTS = """SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN
    ('statement_timeout', 'transaction_timeout', 'idle_session_timeout', 'idle_in_transaction_session_timeout')"""
_DIALECT = PGDialect_asyncpg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]


class Record(asyncpg.Record):
    """A row from `fetch`. Its columns are attributes, as those of SQLAlchemy's rows are."""

    __slots__ = ()

    def __getattr__(self, column: str) -> Any:
        try:
            return self[column]
        except KeyError:
            raise AttributeError(column) from None

    def _asdict(self) -> dict[str, Any]:
        return dict(self)


Connection: TypeAlias = "asyncpg.Connection[Record]"
AnyRow: TypeAlias = Record | sa.Row[*tuple[Any, ...]]


def as_json(value: object) -> str | None:
    """Serialize a JSON parameter for `fetch`; the engine does this by itself. None stays SQL NULL."""
    return None if value is None else to_json(value).decode()


class Executor(ABC):
    """Runs statements, and returns their rows with the types of the selected columns."""

    @abstractmethod
    async def execute(self, statement: sa.Executable) -> sa.CursorResult[*tuple[Any, ...]]:
        """Run a statement through the engine."""

    @abstractmethod
    async def fetch(self, statement: str | sa.ClauseElement, **parameters: object) -> Sequence[Record]:
        """Run SQL with `:name` parameters, or a statement that was built at import, on the driver's connection."""

    async def all(self, query: TypedReturnsRows[*Ts]) -> Sequence[sa.Row[*Ts]]:
        return (await self.execute(query)).all()

    async def first(self, query: TypedReturnsRows[*Ts]) -> sa.Row[*Ts] | None:
        return next(iter(await self.all(query)), None)

    async def one(self, query: TypedReturnsRows[*Ts]) -> sa.Row[*Ts]:
        (row,) = await self.all(query)
        return row

    async def scalars(self, query: TypedReturnsRows[T]) -> list[T]:
        """Return the values of one column or, for a table's class, rows that have the attributes of that class."""
        return [row[0] if len(row) == 1 else row for row in await self.execute(query)]  # type: ignore[misc]

    async def scalar(self, query: TypedReturnsRows[T]) -> T | None:
        return next(iter(await self.scalars(query)), None)

    async def models(self, model: Callable[..., T], query: sa.Executable) -> list[T]:
        """Build a model or a dataclass from each row, by the names of its columns."""
        return [model(**row._asdict()) for row in await self.execute(query)]

    async def count_changed(self, statement: sa.Executable) -> int:
        """Run an insert, an update or a delete, and return how many rows it changed."""
        return (await self.execute(statement)).rowcount

    async def notify(self, *topics: str) -> None:
        """Wake whoever listens for these topics, once the transaction commits."""
        await self.execute(select(func.pg_notify(CHANNEL, " ".join(topics))))


class DbSession(Executor):
    """One connection, for as long as a caller holds it. `connection` is the driver's, for COPY, DDL and cursors."""

    def __init__(self, engine: AsyncEngine, pooled: sa.PoolProxiedConnection) -> None:
        self.connection: Connection = pooled.driver_connection  # type: ignore[assignment]
        self._engine = engine
        self._pooled = pooled
        self._wrapped: sa.Connection | None = None

    async def execute(self, statement: sa.Executable) -> sa.CursorResult[*tuple[Any, ...]]:
        self._wrapped = self._wrapped or sa.Connection(self._engine.sync_engine, self._pooled)
        return await AsyncConnection(self._engine, self._wrapped).execute(statement)

    async def fetch(self, statement: str | sa.ClauseElement, **parameters: object) -> Sequence[Record]:
        sql, names, constants = _compile(statement)
        given = constants | parameters
        return await self.connection.fetch(sql, *[given[name] for name in names])

    async def lock(self, key: str) -> None:
        """Wait for an advisory lock on the key, and hold it until the transaction ends."""
        await self.fetch("SELECT pg_advisory_xact_lock(hashtextextended(:key, 0))", key=key)

    def close(self) -> None:
        (self._wrapped or self._pooled).close()


class Database(Executor):
    """A pool of connections to one database. A statement that is run on it directly commits by itself.

    Any use raises UnavailableError if Postgres is down, or does not answer in time.
    """

    def __init__(self, url: str) -> None:
        scheme, separator, rest = url.partition("://")
        if not separator or scheme.partition("+")[0] not in ("postgresql", "postgres"):
            raise SetupError("database_url must start with postgresql://")
        self._url = f"postgresql://{rest}"
        self._has_pooler: bool | None = None
        self._deadlines: dict[Connection, asyncio.TimerHandle] = {}
        # The top of the pool's stack, which SQLAlchemy does not show.
        self._idle: list[Connection] = []
        # The limit is not the pool's own, which starts a task for each wait and does not serve waiters in order.
        self._slots = asyncio.Semaphore(_POOL_SIZE)
        self._engine = create_async_engine(
            "postgresql+asyncpg://",
            connect_args={
                "async_creator_fn": self._connect_for_pool,
                "prepared_statement_cache_size": _PREPARED_STATEMENTS,
            },
            isolation_level="AUTOCOMMIT",
            json_serializer=as_json,
            hide_parameters=True,
            pool_size=0,
            pool_use_lifo=True,
            pool_reset_on_return=None,
        )
        sa.event.listen(self._engine.sync_engine, "checkout", _replace_if_closed)
        # SQLAlchemy would close a broken connection gracefully, which waits for Postgres and fails under a cancel.
        sa.event.listen(self._engine.sync_engine, "handle_error", lambda error: setattr(error, "is_disconnect", False))

    async def connect(self) -> Connection:
        """Open a connection of the driver's, outside the pool."""
        try:
            if self._has_pooler is None:
                self._has_pooler = await self._find_pooler()
            return await self._open(_SESSION_SETTINGS, _PREPARED_STATEMENTS)
        except (ValueError, asyncpg.PostgresError, *BROKEN_CONNECTION) as error:
            raise _unavailable(error) from None

    async def _connect_for_pool(self) -> Connection:
        # The deadline covers the statements with which SQLAlchemy sets a connection up.
        self._terminate_after(connection := await self.connect(), _CONNECT_SECONDS)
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
        """Return whether the URL leads to a pooler. Raises SetupError if connections share its sessions."""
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
        await self.fetch("SELECT 1")

    async def aclose(self) -> None:
        """Close the idle connections. The pool opens new ones if it is used again."""
        while self._idle:
            self._idle.pop().terminate()

    async def execute(self, statement: sa.Executable) -> sa.CursorResult[*tuple[Any, ...]]:
        async with self.session() as session:
            return await session.execute(statement)

    async def fetch(self, statement: str | sa.ClauseElement, **parameters: object) -> Sequence[Record]:
        async with self.session() as session:
            return await session.fetch(statement, **parameters)

    @asynccontextmanager
    async def transaction(self, budget: float = SHORT) -> AsyncIterator[DbSession]:
        """Hold a connection in a transaction, which commits unless the block raises."""
        async with self.session(budget) as session, session.connection.transaction():
            yield session

    @asynccontextmanager
    async def session(self, budget: float = SHORT) -> AsyncIterator[DbSession]:
        """Hold a connection for at most `budget` seconds. Each statement commits by itself."""
        # A cancel waits for the session, so that no caller is left unsure of what it has committed.
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.CancelScope(shield=True):
            await self._take_slot()
            session = None
            try:
                yield (session := await self._check_out(budget))
            except _DATABASE_ERRORS as error:
                if not _is_transient(cause := _driver_error(error)):
                    raise
                if session:
                    session.connection.terminate()
                # The others may be just as dead, and each would take a whole budget to show it.
                await self.aclose()
                raise _unavailable(cause) from None
            finally:
                self._slots.release()
                if session:
                    self._check_in(session)

    @asynccontextmanager
    async def own_session(self) -> AsyncIterator[DbSession]:
        """Hold a new connection for maintenance: it has no deadline, a cancel ends it, and it is never reused."""
        await self.aclose()
        session = None
        try:
            with anyio.CancelScope(shield=True):
                session = opened = await self._check_out(None)
            await opened.connection.execute(_NO_TIMEOUTS)
            yield opened
        except _DATABASE_ERRORS as error:
            if isinstance(error, OSError) and not isinstance(error, ConnectionError):
                raise
            cause = _driver_error(error)
            raise (_unavailable(cause) if _is_transient(cause) else SetupError(f"Postgres refused: {cause}")) from None
        finally:
            if session:
                session.connection.terminate()
                self._check_in(session)

    async def _take_slot(self) -> None:
        try:
            async with asyncio.timeout(_POOL_SECONDS) if self._slots.locked() else nullcontext():
                await self._slots.acquire()
        except TimeoutError:
            raise _unavailable(TimeoutError(f"no connection came free in {_POOL_SECONDS} s")) from None

    async def _check_out(self, budget: float | None) -> DbSession:
        try:
            # An open connection needs no I/O, and so no greenlet, which costs as much as a small statement.
            is_open = self._idle and not self._idle.pop().is_closed()
            pooled = self._engine.pool.connect() if is_open else await self._engine.raw_connection()
        except BaseException:
            await self.aclose()
            raise
        session = DbSession(self._engine, pooled)
        self._terminate_after(session.connection, budget)
        return session

    def _check_in(self, session: DbSession) -> None:
        connection = session.connection
        self._terminate_after(connection, _IDLE_BEHIND_POOLER_SECONDS if self._has_pooler else None)
        if not connection.is_closed() and connection.is_in_transaction():
            connection.terminate()
        self._idle.append(connection)
        session.close()

    def _terminate_after(self, connection: Connection, seconds: float | None) -> None:
        """Replace the connection's deadline. Terminating it needs no answer from Postgres, unlike a cancel."""

        def terminate() -> None:
            del self._deadlines[connection]
            connection.terminate()

        if earlier := self._deadlines.pop(connection, None):
            earlier.cancel()
        if seconds is not None:
            self._deadlines[connection] = asyncio.get_running_loop().call_later(seconds, terminate)


@lru_cache(_PREPARED_STATEMENTS)
def _compile(statement: str | sa.ClauseElement) -> tuple[str, Sequence[str], dict[str, object]]:
    """Return the driver's SQL, the names of its parameters in order, and the values that the statement holds."""
    compiled: Any = (sa.text(statement) if isinstance(statement, str) else statement).compile(dialect=_DIALECT)
    constants = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
    return compiled.string, compiled.positiontup, constants


def _replace_if_closed(adapter: Any, *_: object) -> None:
    if adapter.driver_connection.is_closed():
        raise sa.exc.DisconnectionError


def _driver_error(error: BaseException) -> BaseException:
    while isinstance(error, sa.exc.DBAPIError | sa.exc.EmulatedDBAPIException) and error.__cause__:
        error = error.__cause__
    return error


def _is_transient(error: BaseException) -> bool:
    # A new connection prepares again a statement that a migration has made stale.
    if isinstance(error, asyncpg.InvalidCachedStatementError) or not isinstance(error, asyncpg.PostgresError):
        return True
    return str(error.sqlstate).startswith(_TRANSIENT_STATES)


def _unavailable(error: BaseException) -> UnavailableError:
    return UnavailableError(f"Postgres cannot be reached: {str(error) or type(error).__name__}")


def page(items: list[T], cursors: Sequence[object], limit: int) -> Page[T]:
    """Make a page from a query that asked for one row more than `limit`."""
    return Page(items=items[:limit], next=str(cursors[limit - 1]) if len(items) > limit else None)
