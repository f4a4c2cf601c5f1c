"""Our server in the benchmarks. It stays up for as long as the ExitStack that it is given."""

import json
import secrets
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import msgpack_numpy
import numpy as np
from gymnasium.spaces import Box, Discrete

import policyserve
from harness import v2
from harness.processes import running, scratch
from harness.trials import JSON, MSGPACK, Endpoint, LeftOut, Query, fetch
from policyserve import nests, spaces
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config, dump_config
from policyserve.serving.launcher.modes import free_port

ALIAS = "production"
KEY = secrets.token_hex(16)
AUTH = {"Authorization": f"Bearer {KEY}"}
_CHECKED_QUERIES = 8


class OurServer:
    """`policyserve serve` with a key and its metrics on, and an alias for its first policy."""

    def __init__(
        self, stack: ExitStack, policies: Mapping[str, PolicyArgs], on_ray: bool = True
    ) -> None:
        port, self._policies = free_port(), policies
        path = scratch(stack) / "config.yaml"
        config, aliases = build_config(policies, port=port), {ALIAS: next(iter(policies))}
        gateway = {"name": "Gateway", "user_config": {"aliases": aliases}}
        config["applications"][0]["deployments"] = [gateway]
        path.write_text(dump_config(config))
        command = [sys.executable, "-m", "policyserve", "serve", "--config", path]
        command += [] if on_ray else ["--no-ray"]
        self.process = stack.enter_context(running(command, {"POLICYSERVE_API_KEYS": KEY}))
        self.url = f"http://127.0.0.1:{port}"

    def local(self, policy_id: str) -> policyserve.Policy:
        return load_here(self._policies[policy_id])

    def describe(self, policy_id: str) -> dict[str, Any]:
        return fetch(f"{self.url}/v1/policies/{policy_id}", AUTH)

    def dropped_decisions(self) -> float:
        lines = fetch(f"{self.url}/metrics", AUTH).splitlines()
        return sum(
            float(it.split()[-1]) for it in lines if it.startswith("policyserve_log_dropped")
        )

    def act(self, name: str, policy_id: str, kind: dict[str, str] = JSON) -> Endpoint:
        """Steps of one made-up episode after its first, so that a stateful policy gets tokens."""
        policy = self.local(policy_id)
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
        return Endpoint(name, url, kind | AUTH, queries[1:])

    def act_batch(self, name: str, policy_id: str, rows: int) -> Endpoint:
        policy = self.local(policy_id)
        states = {"states": None} if policy.stateful else {}
        batches = [spaces.examples(policy.observation_space, rows, seed) for seed in range(2)]
        queries = [
            Query(encode(request, MSGPACK), policy.act_batch(**request).actions)
            for request in ({"observations": batch} | states for batch in batches)
        ]
        url = f"{self.url}/v1/policies/{policy_id}/act_batch"
        return Endpoint(name, url, MSGPACK | AUTH, queries, rows)

    def act_agents(self, name: str, policy_id: str) -> Endpoint:
        """Of a stateless checkpoint whose agents see what CartPole shows."""
        agents = policyserve.load_agents(self._policies[policy_id].source)
        names, random = self.describe(policy_id)["agent_ids"], np.random.default_rng(0)
        queries = []
        for rows in random.normal(size=(_CHECKED_QUERIES, len(names), 4)).astype(np.float32):
            request = {"observations": dict(zip(names, rows, strict=True))}
            queries.append(Query(encode(request), agents.act_agents(**request).actions))
        url = f"{self.url}/v1/policies/{policy_id}/act_agents"
        return Endpoint(name, url, JSON | AUTH, queries)

    def infer(self, name: str, policy_id: str, binary: bool) -> Endpoint:
        policy = self.local(policy_id)
        both = policy.observation_space, policy.action_space
        fields = self.describe(policy_id)["example_request"]
        if len(fields) > 1 or not all(isinstance(space, Box | Discrete) for space in both):
            raise LeftOut("the load for /v2 has one tensor each way, and this policy needs more")
        rows = checked_rows(policy)
        url = f"{self.url}/v2/models/{policy_id}/infer"
        return v2.endpoint(name, url, AUTH, rows, policy.act_batch(rows).actions, binary)


def checked_rows(policy: policyserve.Policy) -> np.ndarray:
    """The observations of `OurServer.act`, for a policy that takes one array."""
    return spaces.examples(policy.observation_space, _CHECKED_QUERIES + 1)[1:]


def load_here(args: PolicyArgs) -> policyserve.Policy:
    return _load(args.source, args.module_id, args.device, args.assume_default_connectors)


@cache
def _load(source: str, module_id: str | None, device: str, bare: bool) -> policyserve.Policy:
    return policyserve.load(
        source, module_id=module_id, device=device, assume_default_connectors=bare
    )


def encode(request: dict[str, Any], kind: dict[str, str] = JSON) -> bytes:
    if kind is MSGPACK:
        return msgpack_numpy.packb(request)
    return json.dumps(nests.to_plain(request), separators=(",", ":")).encode()
