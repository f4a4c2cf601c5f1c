"""Totals over all replicas, past and present, so that no counter falls when a replica goes."""

import time
from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import orjson

from policyserve.api.metrics import FAMILIES, Samples

if TYPE_CHECKING:
    from policyserve.serving.ray_private import ClusterStore

# The keys name the format: replicas of two releases share a cluster during an upgrade.
_REPORTS = "metrics/1/replica/"
_RETIRED = "metrics/1/retired"
_RETIRE_AFTER_S = 900  # far longer than a replica drains


class Ledger:
    """Each replica overwrites its own report, so a write that is lost or repeated does no harm."""

    def __init__(self, store: "ClusterStore") -> None:
        self._store = store

    def report(self, replica: str, samples: Samples) -> None:
        self._write(_REPORTS + replica, samples, time=time.time())

    def totals(self, running: Collection[str]) -> Samples:
        """Counters and histograms of every replica, and gauges of those that are running."""
        reports, retired = self._read()
        totals = _counters([retired, *reports.values()])
        for replica in reports.keys() & set(running):
            for series, value in _samples(reports[replica]).items():
                if FAMILIES[series[0]].kind == "gauge":
                    totals[series] += value
        return totals

    def retire(self, running: Collection[str]) -> None:
        """Merge the reports of replicas that are long gone. Only one process may call this."""
        reports, retired = self._read()
        for replica in retired["replicas"]:
            self._store.delete(_REPORTS + replica)
        cutoff = time.time() - _RETIRE_AFTER_S
        gone = {r: it for r, it in reports.items() if r not in running and it["time"] < cutoff}
        if gone:
            self._write(_RETIRED, _counters([retired, *gone.values()]), replicas=list(gone))

    def _read(self) -> tuple[dict[str, Any], Any]:
        values = {key: self._store.get(key) for key in self._store.list(_REPORTS)}
        # Last, so that a report that was merged meanwhile is counted exactly once.
        retired = orjson.loads(self._store.get(_RETIRED) or b'{"samples": [], "replicas": []}')
        reports = {k.removeprefix(_REPORTS): orjson.loads(v) for k, v in values.items() if v}
        return {r: it for r, it in reports.items() if r not in retired["replicas"]}, retired

    def _write(self, key: str, samples: Samples, **fields: Any) -> None:
        rows = [(name, labels, value) for (name, labels), value in samples.items()]
        self._store.put(key, orjson.dumps({"samples": rows, **fields}))


def _samples(report: Any) -> Samples:
    return {
        (name, tuple(map(tuple, labels))): value
        for name, labels, value in report["samples"]
        if name in FAMILIES
    }


def _counters(reports: list[Any]) -> Samples:
    totals: Samples = defaultdict(float)
    for report in reports:
        for series, value in _samples(report).items():
            if FAMILIES[series[0]].kind != "gauge":
                totals[series] += value
    return totals
