"""Bodies that are sent as they are read."""

from collections.abc import AsyncIterator


async def primed(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Reads the first chunk now, while an outage can still be answered with a status."""
    first = await anext(chunks, b"")

    async def all_chunks() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    return all_chunks()
