"""A large value is freed as soon as it is stored, and not only when the garbage collector next runs."""

import gc
import tracemalloc
from contextlib import contextmanager

from trialyard.domain.jobs.pins import Skill
from trialyard.formats.skills import PackedSkill

MB = 1_000_000


@contextmanager
def tracing_without_collection():
    gc.disable()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        gc.enable()


async def test_stored_skills_are_not_kept_in_memory(store):
    with tracing_without_collection():
        for number in range(20):
            await store.skills.add([PackedSkill(Skill(name="large", digest=f"sha256:{number}"), bytes(MB))])
        kept, _ = tracemalloc.get_traced_memory()
    assert await store.skills.tar("sha256:19") == bytes(MB)
    assert kept < 5 * MB
