"""A large value is freed as soon as it is stored, and not only when the garbage collector next runs."""

import gc
import tracemalloc
from contextlib import contextmanager

from tests.store.queue.queueing import submit
from trialyard.domain.evaluations.evaluation import Sample, SampleInfo
from trialyard.store.evaluations.ingest import add_samples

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


async def test_stored_samples_are_not_kept_in_memory(store):
    evaluation_id = (await submit(store)).evaluation_id
    info = SampleInfo(state="graded", trial_name="x" * MB)
    with tracing_without_collection():
        async with store.database.session() as session:
            for position in range(20):
                sample = Sample(position=position, task="a", rollout=position, reward=1, rewards=None, info=info)
                await add_samples(session, evaluation_id, [sample])
        kept, _ = tracemalloc.get_traced_memory()
    assert (await store.evaluations.get(evaluation_id)).metrics.n == 20
    assert kept < 5 * MB
