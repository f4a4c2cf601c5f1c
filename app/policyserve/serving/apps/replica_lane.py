"""The fast lane in a Serve replica. Serve sees none of its requests, so this stands in for Serve:
it applies the queue limits, tells the autoscaler of the load, and closes the lane when the config
asks for something that only Serve can do.
"""

import logging

from policyserve.api.front.lane import Lane
from policyserve.serving import ray_private
from policyserve.serving.hosting import HostedPolicy

logger = logging.getLogger("policyserve")


class ReplicaLane:
    def __init__(self, policy_id: str, deadline_s: float) -> None:
        self._policy_id = policy_id
        self._deadline_s = deadline_s
        self._lane: Lane | None = None
        self._told: str | None = None

    def find(self, policy_id: str) -> Lane | None:
        return self._lane if policy_id == self._policy_id else None

    def follow_settings(self, policy: HostedPolicy) -> None:
        try:
            state = ray_private.replica_state()
        except Exception as error:
            obstacle: str | None = f"this Ray has moved what it needs ({error})"
        else:
            if not state.listens:
                return
            policy.batcher.most_waiting = state.most_requests
            obstacle = self._obstacle(state)
        self._lane = None if obstacle else policy.lane
        if obstacle and obstacle != self._told:
            logger.warning("Requests take the ordinary path, not the fast lane: %s.", obstacle)
        self._told = obstacle

    def load(self) -> dict[str, float]:
        """In place of Serve's own count of this replica's requests."""
        if self._lane is None:
            return {}
        state = ray_private.replica_state()
        return {state.ongoing_metric: state.ongoing + self._lane.mean_waiting()}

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
