"""Serve the packaged CartPole policy, play an episode through HTTP, and stay up."""

import argparse
import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from policyserve.serving.launcher.local_server import LocalServer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="default: 8000, or a free one if that is taken")


def run(args: argparse.Namespace) -> int:
    from policyserve.errors import InputError
    from policyserve.process.installs import has
    from policyserve.serving.arguments import PolicyArgs
    from policyserve.serving.exposure import check_port
    from policyserve.serving.launcher.config import DEFAULT_HOST, DEFAULT_PORT, build_config
    from policyserve.serving.launcher.console import run_server
    from policyserve.serving.launcher.modes import free_port

    port = args.port
    if port is None:
        try:
            check_port(DEFAULT_HOST, port := DEFAULT_PORT)
        except InputError:
            port = free_port()
    config = build_config({"cartpole": PolicyArgs(source="demo")}, port=port)
    return run_server(config, on_ray=has("ray"), on_ready=_play)


def _play(server: "LocalServer") -> None:
    import gymnasium

    from policyserve.api.keys import ACT_KEYS_VARIABLE, KEYS_VARIABLE, keys_from_environment
    from policyserve.client import Client

    variable = KEYS_VARIABLE if keys_from_environment() else ACT_KEYS_VARIABLE
    key = next(iter(keys_from_environment(variable)), None)
    total, steps, over = 0.0, 0, False
    with Client(server.url, api_key=key) as client, gymnasium.make("CartPole-v1") as env:
        policy = client.policy("cartpole")
        observation, _ = env.reset(seed=0)
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation).action)
            total, steps, over = total + float(reward), steps + 1, terminated or truncated
    body = json.dumps({"observation": [0.01, -0.02, 0.03, 0.04]})
    auth = f' -H "Authorization: Bearer ${{{variable}%%,*}}"' if key else ""
    print(
        f"\nPlayed one CartPole episode through HTTP: {steps} requests, return {total:g} of 500.\n"
        "Ask for an action yourself:\n\n"
        f"  curl {server.url}/v1/policies/cartpole/act{auth} "
        f"-H 'Content-Type: application/json' -d '{body}'\n",
        flush=True,
    )
