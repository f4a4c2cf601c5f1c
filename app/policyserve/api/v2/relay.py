"""The gateway's side of `infer`: requests go to their policy a batch at a time.

Those that name a policy cross unread. For an alias, whose redirect these clients would not follow,
each is read to find its policy.
"""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Coroutine, Sequence
from typing import Any

from policyserve.api.aliases import Alias
from policyserve.api.calls import Call, Head, refuse_all
from policyserve.api.fleet import Fleet, describe_all, find_alias, relay_batch
from policyserve.api.limits import Limits
from policyserve.api.v2 import tensors
from policyserve.api.v2.inference import check_version, read_inputs
from policyserve.api.v2.signatures import Signature
from policyserve.api.v2.tensors import InferRequest
from policyserve.errors import UnavailableError
from policyserve.process.tasks import start_task

_PATIENCE_S = 0.005  # for the last batch to come back; after that the next one goes beside it
_MOST_CALLS, _MOST_BYTES = 256, 2**20


class Relay:
    """A `calls.Taker`. Whatever arrived while one batch was away is the next batch."""

    def __init__(self, fleet: Fleet, limits: Limits) -> None:
        self._fleet, self.limits = fleet, limits
        self._budget = limits.tensor_budget()
        self._queues: dict[str, deque[Call]] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # the loop keeps only weak references
        self._waiting, self._most_waiting = 0, math.inf

    def take(self, call: Call) -> None:
        name = call.head.name
        if self._waiting >= self._most_waiting:
            full = UnavailableError("The gateway is past its capacity. Try again shortly.")
            asyncio.get_running_loop().call_soon(refuse_all, [call], full)
            return
        if (queue := self._queues.get(name)) is None:
            queue = self._queues[name] = deque()
            self._start(self._drain(name, queue))
        queue.append(call)
        self._waiting += 1

    def limit(self, most_waiting: float) -> None:
        self._most_waiting = most_waiting

    def mean_waiting(self) -> float:
        """A glance will do, since each request stays for several turns."""
        return self._waiting

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := start_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _drain(self, name: str, queue: deque[Call]) -> None:
        while queue:
            calls = [queue.popleft()]
            size = len(calls[0].body)
            while queue and len(calls) < _MOST_CALLS and size + len(queue[0].body) < _MOST_BYTES:
                calls.append(queue.popleft())
                size += len(calls[-1].body)
            sending = self._start(self._send(name, calls))
            if not queue:
                await asyncio.wait([sending], timeout=_PATIENCE_S)
        del self._queues[name]

    async def _send(self, name: str, calls: list[Call]) -> None:
        try:
            alias = await find_alias(self._fleet, name)
        except Exception as error:
            refuse_all(calls, error)
        else:
            if alias is None:
                await self._cross(name, calls, [call.head for call in calls])
            else:
                await self._share_out(alias, calls)
        finally:
            self._waiting -= len(calls)

    async def _cross(self, policy_id: str, calls: Sequence[Call], heads: Sequence[Head]) -> None:
        requests = [(head, it.request_id, it.body) for it, head in zip(calls, heads, strict=True)]
        try:
            await describe_all(self._fleet, [policy_id])
            outcomes = await self._fleet.relay(policy_id, requests)
        except Exception as error:
            refuse_all(calls, error)
            return
        for call, outcome in zip(calls, outcomes, strict=True):
            if isinstance(outcome, dict):
                call.refuse(outcome)
            else:
                call.answer(*outcome)

    async def _share_out(self, alias: Alias, calls: list[Call]) -> None:
        whole: dict[str, list[Call]] = defaultdict(list)
        work, split, holders = [], alias.split(), alias.versions
        heads = {head: head._replace(split=split) for head in {call.head for call in calls}}
        for call in calls:
            if named := holders.get(call.head.version or ""):
                whole[named].append(call)
                heads[call.head] = call.head  # the alias did not choose
                continue
            try:
                request = InferRequest(heads[call.head], call.body, self._budget)
                owners = alias.share_out(*_episodes(request, self.limits))
            except Exception as error:
                refuse_all([call], error)
                continue
            if len(owners) == 1:
                whole[next(iter(owners))].append(call)
            else:
                work.append(self._by_row(call, request, owners))
        work += [self._cross(to, its, [heads[it.head] for it in its]) for to, its in whole.items()]
        await asyncio.gather(*work)

    async def _by_row(
        self, call: Call, request: InferRequest, owners: dict[str, list[int]]
    ) -> None:
        """For one request whose rows belong to several policies."""
        try:
            policy = max(await describe_all(self._fleet, owners), key=lambda it: it["stateful"])
            check_version(call.head.version, policy["version"])
            signature = Signature(policy)
            query = signature.query(read_inputs([request], self.limits), [request])
            head, its_id = call.head, call.request_id
            answer = await relay_batch(self._fleet, head.path, its_id, owners, query, self.limits)
            if "code" in answer:
                return call.refuse(answer)
            [written] = signature.answers(head.name, answer, [request])
        except Exception as error:
            return refuse_all([call], error)
        return call.answer(*written)


def _episodes(request: InferRequest, limits: Limits) -> tuple[list[Any], list[Any]]:
    """Each row's state and episode ID. Its policy reads the rest."""
    inputs = tensors.read_inputs([request], limits, only=("state", "episode_id"))

    def column(name: str) -> list[Any]:
        return inputs[name].reshape(len(inputs[name]), -1)[:, 0].tolist() if name in inputs else []

    states, named = column("state"), column("episode_id")
    if not named:  # the one ID is every row's
        named = [request.row_parameters.get("episode_id")] * (len(states) or 1)
    return states, [episode or None for episode in named]
