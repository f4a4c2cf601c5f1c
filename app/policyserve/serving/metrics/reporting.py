"""Export a replica's Meter: to the ledger behind `/metrics`, and to its node's metrics port."""

import asyncio
import logging
import time

from ray import serve
from ray.serve.metrics import Gauge

from policyserve.api.metrics import FAMILIES, Meter, Samples
from policyserve.errors import summarize
from policyserve.process.tasks import start_task
from policyserve.serving.metrics.totals import Ledger
from policyserve.serving.ray_private import ClusterStore

logger = logging.getLogger("policyserve")

_LEDGER_PERIOD_S = 0.5
_NODE_PERIOD_S = 2.0


class ReportingMeter(Meter):
    """Make it on a replica's event loop. `ledger=False` is for numbers that must not be summed."""

    def __init__(self, *, ledger: bool = True, **labels: str) -> None:
        super().__init__(**labels)
        self._replica = serve.get_replica_context().replica_tag
        self._ledger = Ledger(ClusterStore())
        self._reported: Samples = {}
        self._gauges: dict[str, Gauge] = {}
        self._writing = asyncio.Lock()
        # Apart, so that the node's port goes on while the head is away.
        self._tasks = [start_task(self._keep_node())]
        if ledger:
            self._tasks.append(start_task(self._keep_ledger()))

    async def flush(self) -> None:
        async with self._writing:
            if (samples := self.samples()) != self._reported:
                await asyncio.to_thread(self._ledger.report, self._replica, samples)
                self._reported = samples

    async def _keep_ledger(self) -> None:
        warned_at = -float("inf")
        while True:
            try:
                await self.flush()
            except Exception as error:
                if time.monotonic() - warned_at > 60:
                    warned_at = time.monotonic()
                    logger.warning("Cannot report metrics to the head: %s", summarize(error))
            await asyncio.sleep(_LEDGER_PERIOD_S)

    async def _keep_node(self) -> None:
        # Ray's histograms take one call an observation. Gauges that hold the running totals give
        # Prometheus the same series at a cost that does not grow with the traffic.
        while True:
            for (name, labels), value in self.samples().items():
                if name not in self._gauges:
                    self._gauges[name] = Gauge(name, FAMILIES[name].help, tuple(dict(labels)))
                self._gauges[name].set(value, dict(labels))
            await asyncio.sleep(_NODE_PERIOD_S)
