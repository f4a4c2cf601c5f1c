"""Real episodes against your own deployment. Each simulated user plays one env, step by step.

    locust -f loadtests/locustfile.py --host http://127.0.0.1:8000 --policy cartpole \
        --env CartPole-v1 --headless --users 16 --spawn-rate 16 --run-time 30s

The key is read from POLICYSERVE_API_KEY. `--policy` takes an ID or an alias.
"""

import json
import os
import statistics
from typing import Any

import gevent
import gymnasium
from locust import FastHttpUser, events, task

from policyserve import nests
from policyserve.wire.observations import read_observation

returns: list[float] = []


@events.init_command_line_parser.add_listener
def add_arguments(parser: Any) -> None:
    parser.add_argument("--policy", default="cartpole")
    parser.add_argument("--env", default="CartPole-v1", help="a Gymnasium ID, or module:ID")
    parser.add_argument("--env-config", default="{}", help="JSON keywords for gymnasium.make")
    parser.add_argument("--step-seconds", type=float, default=0.0, help="a pause after each step")


@events.quitting.add_listener
def print_returns(**_: Any) -> None:
    if returns:
        print(f"{len(returns)} whole episodes, mean return {statistics.mean(returns):.6g}")


class Player(FastHttpUser):
    def on_start(self) -> None:
        self._options = self.environment.parsed_options
        self._env = gymnasium.make(self._options.env, **json.loads(self._options.env_config))
        key = os.environ.get("POLICYSERVE_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def on_stop(self) -> None:
        self._env.close()

    @task
    def play_episode(self) -> None:
        if (policy := self._choose_policy()) is None:
            gevent.sleep(1)
            return
        observation, _ = self._env.reset()
        state, reward, total, over = None, 0.0, 0.0, False
        while not over:
            body = {"observation": observation, "state": state, "prev_reward": float(reward)}
            answer = self.client.post(
                f"/v1/policies/{policy}/act", json=nests.to_plain(body), headers=self._headers
            )
            if answer.status_code != 200:  # Locust has counted the failure
                gevent.sleep(1)
                return
            step = answer.json()
            action = _as_member(self._env.action_space, step["action"])
            observation, reward, terminated, truncated, _ = self._env.step(action)
            state, total, over = step["state"], total + float(reward), terminated or truncated
            gevent.sleep(self._options.step_seconds)
        returns.append(total)

    def _choose_policy(self) -> str | None:
        """An alias redirects to one of its policies, which then plays the whole episode."""
        path = f"/v1/policies/{self._options.policy}"
        answer = self.client.get(path, headers=self._headers)
        return answer.json()["id"] if answer.status_code == 200 else None


def _as_member(space: gymnasium.Space, action: Any) -> Any:
    return nests.take(read_observation(space, action, "action"), 0)
