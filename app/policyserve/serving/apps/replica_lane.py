"""The fast lane in a Serve replica. Serve sees none of its requests, so this stands in for Serve:
it applies the queue limits, tells the autoscaler of the load, and closes the lane when the config
asks for something that only Serve can do.
"""

import logging
from collections.abc import Callable

from policyserve.api.calls import Head
from policyserve.api.lane import Lane
from policyserve.api.v2.relay import Relay
from policyserve.serving import ray_private

logger = logging.getLogger("policyserve")


class ReplicaLane:
    def __init__(self, is_ours: Callable[[Head], bool], deadline_s: float) -> None:
        self._is_ours = is_ours
        self._deadline_s = deadline_s
        self._lane: Lane | Relay | None = None
        self._told: str | None = None

    def find(self, head: Head) -> Lane | Relay | None:
        return self._lane if self._is_ours(head) else None

    def follow_settings(self, lane: Lane | Relay) -> None:
        try:
            state = ray_private.replica_state()
        except Exception as error:
            obstacle: str | None = f"this Ray has moved what it needs ({error})"
        else:
            if not state.listens:
                return
            lane.limit(state.most_requests)
            obstacle = self._obstacle(state)
        self._lane = None if obstacle else lane
        if obstacle and obstacle != self._told:
            logger.warning("Requests take the ordinary path, not the fast lane: %s.", obstacle)
        self._told = obstacle

    def load(self) -> dict[str, float]:
        """In place of Serve's own count of this replica's requests."""
        if self._lane is None:
            return {}
        state = ray_private.replica_state()
        # What Serve counts comes through the lane too.
        return {state.ongoing_metric: max(state.ongoing, self._lane.mean_waiting())}

    def _obstacle(self, state: "ray_private.ReplicaState") -> str | None:
        obstacles = {
            "RAY_SERVE_THROUGHPUT_OPTIMIZED is not set": state.own_thread,
            "Serve's access log is on": state.access_log,
            "Serve's tracing is on": state.tracing,
            "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH adds middleware": not (
                state.proxy_callback or "policyserve."
            ).startswith("policyserve."),
            "backpressure_config is changed": state.refusal != (503, 1),
            "request_timeout_s is below deadline_s": 0 < (state.timeout_s or 0) < self._deadline_s,
        }
        return next((obstacle for obstacle, applies in obstacles.items() if applies), None)
