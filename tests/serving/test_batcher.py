import asyncio
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from api.toy_policies import linear
from policyserve import ActionError, UnavailableError
from policyserve.api import batcher
from policyserve.api.batcher import Batcher
from policyserve.api.metrics import Meter
from policyserve.policy.answers import steps_between
from policyserve.policy.batch import Batch
from policyserve.policy.queries import read_batch_query


class Rig:
    """A real policy function whose network can be slowed, held up or made to fail."""

    def __init__(self, device="cpu", seconds=0.0, max_batch_size=64, deadline_s=60.0):
        self.function, self.reference = linear(), linear()
        self.sizes, self.threads = [], set()
        self.open = threading.Event()
        self.open.set()
        self.seconds = seconds
        network = self.function.network
        run, network.device = network.run, device

        def watched(inputs, seeds, want_value):
            self.sizes.append(len(inputs["obs"]))
            self.threads.add(threading.current_thread())
            self.open.wait(30)
            if self.seconds:
                time.sleep(self.seconds)
            if (inputs["obs"] == 666).any():
                raise ValueError("poisoned")
            return run(inputs, seeds, want_value)

        network.run = watched
        self.meter = Meter()
        self.batcher = Batcher(
            self.function, self.meter, max_batch_size=max_batch_size, deadline_s=deadline_s
        )
        self.warm_up_passes = len(self.sizes)
        self.sizes.clear()
        self.threads.clear()

    async def ask(self, observations, **options):
        batch = read_batch_query(self.function, {"observations": observations, **options})
        outcome, row = await self.batcher.compute(batch)
        return steps_between(outcome, row, row + batch.size, self.function.version)

    def together(self, *calls):
        async def gather():
            return await asyncio.gather(*calls, return_exceptions=True)

        return asyncio.run(gather())


def rows(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)


@given(
    requests=st.lists(st.tuples(st.integers(1, 12), st.booleans(), st.booleans()), min_size=1),
    device=st.sampled_from(["cpu", "cuda"]),
)
def test_each_request_gets_what_it_would_have_got_alone(requests, device):
    rig = Rig(device, max_batch_size=8)
    queries = [
        (rows(n, i), {"explore": explore, "seeds": range(i, i + n), "include": ["value"] * value})
        for i, (n, explore, value) in enumerate(requests)
    ]
    answers = rig.together(*(rig.ask(observations, **options) for observations, options in queries))
    for (observations, options), answer in zip(queries, answers, strict=True):
        alone = rig.reference(
            read_batch_query(rig.reference, {"observations": observations, **options})
        )
        assert np.array_equal(answer.actions, alone.actions)
        if options["include"]:
            assert np.allclose(answer.value, alone.included["value"])
    assert all(size <= 8 or size in {n for n, *_ in requests} for size in rig.sizes)
    assert rig.meter.samples()["policyserve_observations_total", ()] == sum(rig.sizes)


def test_requests_that_arrive_together_share_one_pass():
    rig = Rig()
    rig.together(*(rig.ask(rows(1, seed)) for seed in range(20)))
    assert rig.sizes == [20]


class Lone(Batch):
    """Like an env step, it is joined with no other."""

    looks = 0

    @property
    def kind(self):
        self.looks += 1
        return id(self)


def test_requests_that_cannot_be_joined_are_answered_in_order_with_no_search():
    rig, batches, order = Rig(), [Lone(rows(1), 1) for _ in range(300)], []

    async def ask(number):
        await rig.batcher.compute(batches[number])
        order.append(number)

    rig.together(*map(ask, range(300)))
    assert (order, rig.sizes) == (list(range(300)), [1] * 300)
    assert max(it.looks for it in batches) <= 3


def test_requests_that_cannot_be_joined_go_to_the_thread_together(monkeypatch):
    rig, handed = Rig("cuda"), []
    monkeypatch.setattr(batcher, "perf_counter", lambda: (len(rig.sizes) + 1) / 10_000)
    submit = rig.batcher._thread.submit
    rig.batcher._thread.submit = lambda work: handed.append(work) or submit(work)

    async def ask(seed):
        outcome, _ = await rig.batcher.compute(Lone(rows(1, seed), 1))
        return outcome.actions

    answers = rig.together(*map(ask, range(100)))
    assert answers == [rig.reference(Batch(rows(1, seed), 1)).actions for seed in range(100)]
    assert len(handed) <= 8


def test_a_backlog_gets_half_of_a_busy_event_loop(monkeypatch):
    rig, other_ms = Rig(), []
    monkeypatch.setattr(
        batcher, "perf_counter", lambda: (len(rig.sizes) + sum(other_ms) + 1) / 1000
    )
    rig.batcher._inline_rows = 1

    async def scenario():
        answers = [rig.batcher.compute(Lone(rows(1), 1)) for _ in range(200)]
        while not answers[-1].done():
            other_ms.append(20)
            await asyncio.sleep(0)

    asyncio.run(scenario())
    assert 180 <= sum(other_ms) <= 240


def test_only_the_guilty_request_fails():
    rig = Rig()
    before, guilty, after = rig.together(
        rig.ask(rows(2)), rig.ask([[666, 0, 0, 0]]), rig.ask(rows(3, seed=1))
    )
    assert isinstance(guilty, ActionError)
    assert (len(before.actions), len(after.actions)) == (2, 3)


@pytest.mark.parametrize(
    ("options", "on_loop"), [({}, True), ({"device": "cuda"}, False), ({"seconds": 0.01}, False)]
)
def test_gpus_and_slow_networks_are_warmed_up_and_run_off_the_event_loop(options, on_loop):
    rig = Rig(**options)
    assert rig.warm_up_passes > 0
    rig.together(rig.ask(rows(1)))
    assert (rig.threads == {threading.current_thread()}) == on_loop


def test_a_network_that_turns_slow_leaves_the_event_loop():
    rig = Rig()
    rig.seconds = 0.15
    rig.together(rig.ask(rows(1)))
    rig.threads.clear()
    rig.together(rig.ask(rows(1)))
    assert threading.current_thread() not in rig.threads


def test_a_caller_who_leaves_is_not_computed_and_harms_nobody():
    rig = Rig()

    async def scenario():
        gone = rig.batcher.compute(read_batch_query(rig.function, {"observations": rows(5)}))
        gone.cancel()
        return await rig.ask(rows(2))

    assert len(asyncio.run(scenario()).actions) == 2
    assert rig.sizes == [2]


def test_the_deadline_holds_while_a_pass_hangs_and_service_resumes_after_it():
    rig = Rig("cuda", deadline_s=0.2)

    async def scenario():
        rig.open.clear()
        running = asyncio.create_task(rig.ask(rows(1)))
        await asyncio.sleep(0.02)
        for call in (rig.ask(rows(2)), running):
            with pytest.raises(UnavailableError, match=r"deadline of 0\.2 s"):
                await call
        assert rig.batcher.stalled_s() > 0.1
        rig.open.set()
        await rig.ask(rows(3))
        assert rig.batcher.stalled_s() == 0

    asyncio.run(scenario())
    assert rig.sizes == [1, 3]


def test_past_capacity_a_request_is_refused_before_it_waits():
    rig = Rig("cuda", seconds=0.05, max_batch_size=4, deadline_s=4)

    async def scenario():
        first, *backlog = (asyncio.create_task(rig.ask(rows(4))) for _ in range(100))
        await first
        with pytest.raises(UnavailableError, match="past its capacity"):
            rig.batcher.compute(read_batch_query(rig.function, {"observations": rows(1)}))
        rig.seconds = 0
        await asyncio.gather(*backlog)
        await rig.ask(rows(1))

    asyncio.run(scenario())
