"""Write logs as a replica does, with no server."""

import json
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from policyserve.cli.main import main
from policyserve.decisions.writer import DecisionLog
from policyserve.policy.answers import step_at
from policyserve.policy.queries import read_query
from policyserve.wire.observations import read_observation
from policyserve.wire.splits import read_split


class Replica:
    def __init__(self, uri, name, function, flush_s=600, queue_bytes=2**26):
        self.function = function
        self.log = DecisionLog(str(uri), name, function, flush_s, queue_bytes)

    def act(self, episode, step, observation=None, split=None, **options):
        observation = seen(episode, step) if observation is None else observation
        request = {"observation": observation, "episode_id": episode, "step": step}
        batch = read_query(self.function, request | options)
        batch.request_ids = [f"request-{step}"]
        batch.splits = [read_split(split)] if split and not step else None
        return step_at(self.log.decide(batch), 0, self.function.version)

    def refuse(self, episode, step, split=None, agent_id=None):
        keys = [(episode, step, agent_id)]
        self.log.refuse("refused", keys, "action_failed", split and read_split(split))

    def reward(self, episode, step, reward=1.0, *, end=False, final=None, agent_id=None):
        if end:
            final = seen(episode, step + 1) if final is None else final
            final = read_observation(self.function.observation_space, final)
        return self.log.rewards("reward", [(episode, step, agent_id, reward, end, False, final)])

    def play(self, episode, rewards, **options):
        state, steps = None, []
        for step, reward in enumerate(rewards):
            steps.append(self.act(episode, step, state=state, **options))
            state, end = steps[-1].state, step == len(rewards) - 1
            self.reward(episode, step, reward, end=end, agent_id=options.get("agent_id"))
        return steps

    def close(self):
        self.log.close()


@contextmanager
def replicas(uri, **functions):
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Replica(uri, *pair))) for pair in functions.items()]


def seen(episode, step):
    rng = np.random.default_rng([*(episode or "").encode(), step or 0])
    return rng.normal(size=4).astype(np.float32)


def command(capsys, *arguments, status=0):
    """What `policyserve log ...` prints, parsed if it is JSON, and its standard error."""
    assert main(["log", *map(str, arguments)]) == status
    out, err = capsys.readouterr()
    return json.loads(out) if "--json" in arguments and out else out, err
