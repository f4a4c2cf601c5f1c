"""Our server in the benchmarks. It stays up for as long as the ExitStack that it is given."""

import json
import secrets
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import msgpack_numpy

import policyserve
from harness.processes import replicas, resident_mb, running, scratch
from harness.trials import JSON, MSGPACK, Endpoint, Query, fetch
from policyserve import nests, spaces
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config, dump_config
from policyserve.serving.launcher.modes import free_port

_CHECKED_QUERIES = 8


class OurServer:
    """`policyserve serve` with a key and its metrics on."""

    def __init__(
        self, stack: ExitStack, policies: Mapping[str, PolicyArgs], on_ray: bool = True
    ) -> None:
        port, self.key, self._on_ray = free_port(), secrets.token_hex(16), on_ray
        path = scratch(stack) / "config.yaml"
        path.write_text(dump_config(build_config(policies, port=port)))
        command = [sys.executable, "-m", "policyserve", "serve", "--config", path]
        command += [] if on_ray else ["--no-ray"]
        self.process = stack.enter_context(running(command, {"POLICYSERVE_API_KEYS": self.key}))
        self._auth = {"Authorization": f"Bearer {self.key}"}
        self.url = f"http://127.0.0.1:{port}"
        self.local = {
            name: _load_here(it.source, it.module_id, it.device, it.assume_default_connectors)
            for name, it in policies.items()
        }

    def describe(self, policy_id: str) -> dict[str, Any]:
        return fetch(f"{self.url}/v1/policies/{policy_id}", self._auth)

    def memory_mb(self, policy_id: str) -> float:
        return resident_mb(replicas(self.process, policy_id) if self._on_ray else [self.process])

    def dropped_decisions(self) -> float:
        lines = fetch(f"{self.url}/metrics", self._auth).splitlines()
        return sum(
            float(it.split()[-1]) for it in lines if it.startswith("policyserve_log_dropped")
        )

    def act(self, name: str, policy_id: str, kind: dict[str, str] = JSON) -> Endpoint:
        """Steps of one made-up episode after its first, so that a stateful policy gets tokens."""
        policy = self.local[policy_id]
        request = self.describe(policy_id)["example_request"]
        observations = spaces.examples(policy.observation_space, _CHECKED_QUERIES + 1)
        queries = []
        for row in range(_CHECKED_QUERIES + 1):
            request["observation"] = nests.take(observations, row)
            step = policy.act(**request)
            queries.append(Query(encode(request, kind), step.action))
            if policy.stateful:
                request["state"] = step.state
        url = f"{self.url}/v1/policies/{policy_id}/act"
        return Endpoint(name, url, kind | self._auth, queries[1:])

    def act_batch(self, name: str, policy_id: str, rows: int) -> Endpoint:
        policy = self.local[policy_id]
        states = {"states": None} if policy.stateful else {}
        batches = [spaces.examples(policy.observation_space, rows, seed) for seed in range(2)]
        queries = [
            Query(encode(request, MSGPACK), policy.act_batch(**request).actions)
            for request in ({"observations": batch} | states for batch in batches)
        ]
        url = f"{self.url}/v1/policies/{policy_id}/act_batch"
        return Endpoint(name, url, MSGPACK | self._auth, queries, rows)


@cache
def _load_here(source: str, module_id: str | None, device: str, bare: bool) -> policyserve.Policy:
    return policyserve.load(
        source, module_id=module_id, device=device, assume_default_connectors=bare
    )


def encode(request: dict[str, Any], kind: dict[str, str] = JSON) -> bytes:
    if kind is MSGPACK:
        return msgpack_numpy.packb(request)
    return json.dumps(nests.to_plain(request), separators=(",", ":")).encode()
