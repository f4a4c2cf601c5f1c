"""One driver at a time on a job, while an upgrade has two servers on one storage.

A lease saves repeated work and no more: a store offers no lock, so two drivers can hold one for a
moment. The episode table is what makes each shard count once.
"""

import threading
import time
from contextlib import suppress
from dataclasses import replace

from policyserve.errors import InputError, StorageError
from policyserve.jobs.store.folder import LEASE, JobFolder

LEASE_S = 15

_RENEWALS = 5


class Lease:
    """Entering takes it and keeps it fresh. A driver that is killed loses it after `LEASE_S`."""

    def __init__(self, folder: JobFolder, driver: str) -> None:
        self.lost = False
        self._folder, self._driver = replace(folder, patience_s=0), driver
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="lease", daemon=True)

    def __enter__(self) -> "Lease":
        self._renew()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._thread.join()
        with suppress(StorageError):  # a job needs no right to delete
            if not (self.lost or self._is_anothers()):
                self._folder.remove(LEASE)

    def _keep(self) -> None:
        while not (self.lost or self._leaving.wait(LEASE_S / _RENEWALS)):
            self._renew()

    def _renew(self) -> None:
        with suppress(StorageError):  # the job's own writes will say what is wrong
            self.lost = self._is_anothers()
            if not self.lost:
                held = {"driver": self._driver, "renewed": round(time.time())}
                self._folder.write_json(LEASE, held)

    def _is_anothers(self) -> bool:
        with suppress(InputError, LookupError, TypeError):  # none, or damaged
            held = self._folder.read_json(LEASE)
            return bool(
                held["driver"] != self._driver and abs(time.time() - held["renewed"]) < LEASE_S
            )
        return False
