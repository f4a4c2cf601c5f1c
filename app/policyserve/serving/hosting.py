"""A loaded policy with its batcher, routes and metrics: a replica, on Ray or without it."""

import asyncio
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import thread_time

from policyserve.api import metrics
from policyserve.api.batcher import Batcher, best_time
from policyserve.api.v1.policy_routes import PolicyApp
from policyserve.api.v1.wrong_agents import WrongAgentWatch
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.onnx_network import THREADS_VARIABLE, OnnxNetwork
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.logs import open_log
from policyserve.serving.pinning import PinnedPolicy

logger = logging.getLogger("policyserve")

MOST_ONGOING = MOST_QUEUED = 512
"""A replica's requests, unless the config says otherwise."""

_HUNG_AFTER_S = 120
_HEAVY_ROW_S = 0.001
_MOST_UNRESERVED = 4
_TRIAL_ROWS = 4


class HostedPolicy:
    """It may be made in any thread, and is then used on one event loop."""

    def __init__(
        self,
        policy_id: str,
        args: PolicyArgs,
        pinned: PinnedPolicy,
        meter: metrics.Meter,
        device: str,
        cpus: float,
    ) -> None:
        self.function = function = pinned.load(device, args.runtime)
        spread_over_cores(function, cpus)
        for note in function.notes:
            if note not in pinned.notes:  # those were told when it was pinned
                logger.warning(note)
        self.id, self.meter = policy_id, meter
        self.requests = 0
        """Those under way on the ordinary path. With Ray, Serve counts them instead."""
        self.hung_after_s = max(_HUNG_AFTER_S, 2 * args.deadline_s)
        self._log = log = open_log(policy_id, function, args, meter)
        self.batcher = Batcher(
            function,
            meter,
            max_batch_size=args.max_batch_size,
            deadline_s=args.deadline_s,
            decide=log.decide if log else None,
        )
        count_wrong = partial(meter.count, metrics.WRONG_AGENT)
        count_wrong(0)
        watch = WrongAgentWatch(pinned.other_agents, count_wrong) if pinned.other_agents else None
        self.app = PolicyApp(policy_id, function, self.batcher, meter, watch_agents=watch, log=log)
        self.lane = self.app.lane
        # A counter that first appears at 1 shows Prometheus no increase.
        for outcome in metrics.WATCHED_OUTCOMES:
            meter.count(metrics.REQUESTS, 0, outcome=outcome)
        network = function.network
        labels = {"version": function.version, "runtime": network.runtime, "device": network.device}
        meter.set(metrics.REPLICAS, 1, **labels)

    def is_hung(self) -> bool:
        return self.batcher.stalled_s() > self.hung_after_s

    async def close(self) -> None:
        """Called once its last request has been answered."""
        if self._log:
            # In an outage each log waits, so in the loop's few threads they would wait in turn.
            with ThreadPoolExecutor(1, "log closer") as thread:
                await asyncio.wrap_future(thread.submit(self._log.close))


def spread_over_cores(function: PolicyFunction, reserved_cpus: float) -> None:
    """Give a heavy network several cores. A light one is quicker on one."""
    network = function.network
    if not isinstance(network, OnnxNetwork) or network.device != "cpu":
        return
    threads = int(reserved_cpus) or min(_MOST_UNRESERVED, os.cpu_count() or 1)
    if threads > 1 and not os.environ.get(THREADS_VARIABLE) and _row_s(function) > _HEAVY_ROW_S:
        network.use_threads(threads)


def _row_s(function: PolicyFunction) -> float:
    """In CPU time, since other replicas are starting too."""
    return best_time(function, _TRIAL_ROWS, thread_time) / _TRIAL_ROWS
