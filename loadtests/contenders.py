"""The servers of the benchmark. Each stays up for as long as the ExitStack that it is given."""

import json
import secrets
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgpack_numpy
from processes import replicas, resident_mb, running
from trials import Endpoint, Query, fetch

import policyserve
from policyserve import nests, spaces
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config, dump_config
from policyserve.serving.launcher.modes import free_port

JSON = {"Content-Type": "application/json"}
MSGPACK = {"Content-Type": "application/msgpack"}
_CHECKED_QUERIES = 8


class OurServer:
    """`policyserve serve` with a key and its metrics on, and a no-op in the same cluster."""

    def __init__(self, stack: ExitStack, policies: Mapping[str, PolicyArgs]) -> None:
        port, self.key = free_port(), secrets.token_hex(16)
        config = build_config(policies, port=port)
        config["applications"].append(
            {"name": "no-op", "route_prefix": "/no-op", "import_path": "peers:no_op"}
        )
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "config.yaml")
        path.write_text(dump_config(config))
        command = [sys.executable, "-m", "policyserve", "serve", "--config", path]
        self._process = stack.enter_context(running(command, {"POLICYSERVE_API_KEYS": self.key}))
        self._auth = {"Authorization": f"Bearer {self.key}"}
        self.url = f"http://127.0.0.1:{port}"
        self.local = {name: _load_here(args) for name, args in policies.items()}

    def describe(self, policy_id: str) -> dict[str, Any]:
        return fetch(f"{self.url}/v1/policies/{policy_id}", self._auth)

    def memory_mb(self, policy_id: str) -> float:
        return resident_mb(replicas(self._process, policy_id))

    def act(self, name: str, policy_id: str, kind: dict[str, str] = JSON) -> Endpoint:
        """Steps of one made-up episode after its first, so that a stateful policy gets tokens."""
        policy = self.local[policy_id]
        request = self.describe(policy_id)["example_request"]
        observations = spaces.examples(policy.observation_space, _CHECKED_QUERIES + 1)
        queries = []
        for row in range(_CHECKED_QUERIES + 1):
            request["observation"] = nests.take(observations, row)
            step = policy.act(**request)
            queries.append(Query(_encode(request, kind), step.action))
            if policy.stateful:
                request["state"] = step.state
        url = f"{self.url}/v1/policies/{policy_id}/act"
        return Endpoint(name, url, kind | self._auth, queries[1:])

    def act_batch(self, name: str, policy_id: str, rows: int) -> Endpoint:
        policy = self.local[policy_id]
        batches = [spaces.examples(policy.observation_space, rows, seed) for seed in range(2)]
        queries = [
            Query(_encode({"observations": batch}, MSGPACK), policy.act_batch(batch).actions)
            for batch in batches
        ]
        url = f"{self.url}/v1/policies/{policy_id}/act_batch"
        return Endpoint(name, url, MSGPACK | self._auth, queries, rows)

    def no_op(self, name: str, like: Endpoint) -> Endpoint:
        return replace(like, name=name, url=f"{self.url}/no-op", acts=False)


def start_peer(
    stack: ExitStack, name: str, peer: str, folder: Path, device: str, queries: Sequence[Query]
) -> Endpoint:
    """`peer` is a key of peers.PEERS, and `folder` holds an RLModule."""
    port, script = free_port(), Path(__file__).with_name("peers.py")
    stack.enter_context(running([sys.executable, script, peer, port, folder, device]))
    return Endpoint(name, f"http://127.0.0.1:{port}/predict", JSON, queries)


def _load_here(args: PolicyArgs) -> policyserve.Policy:
    return policyserve.load(
        args.source,
        module_id=args.module_id,
        device=args.device,
        assume_default_connectors=args.assume_default_connectors,
    )


def _encode(request: dict[str, Any], kind: dict[str, str]) -> bytes:
    if kind is MSGPACK:
        return msgpack_numpy.packb(request)
    return json.dumps(nests.to_plain(request), separators=(",", ":")).encode()
