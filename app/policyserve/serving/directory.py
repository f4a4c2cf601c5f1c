"""Which policies this cluster serves. Serve's controller is the only record; this caches it."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass
from typing import Any

from ray import serve

from policyserve.errors import summarize
from policyserve.process.tasks import start_task
from policyserve.serving import ray_private
from policyserve.serving.arguments import POLICIES_PREFIX
from policyserve.serving.pinning import PinnedSource
from policyserve.serving.ray_private import AppState

logger = logging.getLogger("policyserve")

_FRESH_S = 0.5
_USABLE_S = 1.0
_PATIENCE_S = 3.0  # after that the last known state answers, so that we outlive the head
_WAKE_TIMEOUT_S = 120


@dataclass(frozen=True)
class ReplicaInfo:
    replica: str
    description: dict[str, Any]
    source: PinnedSource


class PolicyEntry:
    def __init__(self, app_name: str, state: AppState) -> None:
        self.state = state
        self.description: dict[str, Any] | None = None
        """None until a replica has loaded the policy."""
        self.source: PinnedSource | None = None
        self._app_name = app_name
        self._handle: Any = None
        self._described_by = ""
        self._described_at: str | None = None
        self._asking: asyncio.Task[None] | None = None

    @property
    def ready(self) -> bool:
        return self.state.serving and self.description is not None

    async def call(self, method: str, *arguments: Any) -> Any:
        if self._handle is None:
            self._handle = await asyncio.to_thread(serve.get_app_handle, self._app_name)
        return await getattr(self._handle, method).remote(*arguments)

    async def close(self) -> None:
        """Calls that are under way still get their answers."""
        handle, self._handle = self._handle, None
        if handle is not None:
            try:
                await ray_private.close_handle(handle)
            except Exception as error:
                logger.warning("The handle of %s stays: %s", self._app_name, summarize(error))

    def catch_up(self) -> "asyncio.Task[None] | None":
        """Start asking for the description, if the replica that gave it has been replaced."""
        if self.state.replicas:
            current = self._described_by in self.state.replicas
        else:  # asking wakes a policy that has scaled to zero
            current = self._described_at == self.state.target_version
        if current or not self.state.serving or (self._asking and not self._asking.done()):
            return None
        self._asking = start_task(self._ask())
        return self._asking

    async def _ask(self) -> None:
        target_version = self.state.target_version
        try:
            answer = await asyncio.wait_for(self.call("describe"), _WAKE_TIMEOUT_S)
        except Exception as error:
            logger.warning("%s did not describe itself: %s", self._app_name, summarize(error))
            return
        self.description, self.source = answer.description, answer.source
        self._described_by, self._described_at = answer.replica, target_version


class Directory:
    """Use it on a replica's event loop."""

    def __init__(self) -> None:
        self.applications: dict[str, AppState] = {}
        """All of them, as `policies` last saw them. Empty if it never has."""
        self.entries: dict[str, PolicyEntry] = {}
        self._seen_at = self._asked_at = -math.inf
        self._refreshing: asyncio.Task[None] | None = None

    async def policies(self) -> dict[str, PolicyEntry]:
        """By ID, at most a second old while the controller answers."""
        now = time.monotonic()
        if now - self._seen_at > _FRESH_S:
            if self._refreshing is None or self._refreshing.done():
                self._refreshing, self._asked_at = start_task(self._refresh()), now
            patience = self._asked_at + _PATIENCE_S - now
            if now - self._seen_at > _USABLE_S and patience > 0:
                await asyncio.wait([self._refreshing], timeout=patience)
        return self.entries

    async def _refresh(self) -> None:
        try:
            self.applications = await asyncio.to_thread(ray_private.applications)
        except Exception as error:
            logger.warning("Serve's controller did not answer: %s", summarize(error))
            return
        entries = {}
        for name, state in sorted(self.applications.items()):
            if (state.route_prefix or "").startswith(POLICIES_PREFIX) and not state.deleting:
                entries[name] = self.entries.get(name) or PolicyEntry(name, state)
                entries[name].state = state
        gone = [it for name, it in self.entries.items() if name not in entries]
        self.entries = entries
        for entry in gone:
            await entry.close()
        if asking := [task for entry in entries.values() if (task := entry.catch_up())]:
            await asyncio.wait(asking, timeout=_PATIENCE_S)
        self._seen_at = time.monotonic()
