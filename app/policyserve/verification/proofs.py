"""A bundle's proof: the steps that it reproduced when it was written. A stored format."""

import gzip
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from policyserve import nests, spaces
from policyserve.checkpoints.checkpoint import Checkpoint
from policyserve.checkpoints.readers.bundle.manifest import damaged
from policyserve.checkpoints.recordings import OURSELVES, Played, PlayedEpisode, Recording
from policyserve.errors import UnsupportedError
from policyserve.policy.function import PolicyFunction
from policyserve.policy.policy import Policy
from policyserve.verification.helper import plain

FILE = "proof.json.gz"
_FORMAT, _FORMAT_VERSION = "policyserve proof", 1
OBSERVATION_BYTES = 4 << 20
LEAST_STEPS = 4
_OWN_STEPS = 32


def shortened(recording: Recording, observation_bytes: int = OBSERVATION_BYTES) -> Recording:
    """Where observations are large, only the start of each agent's episode is kept."""
    lives = sum(len({step.agent for step in episode.steps}) for episode in recording.episodes)
    episodes = []
    for episode in recording.episodes:
        counts, sizes, kept = Counter[Any](), Counter[Any](), []
        for step in episode.steps:
            counts[step.agent] += 1
            sizes[step.agent] += sum(np.asarray(x).nbytes for x in nests.leaves(step.observation))
            if counts[step.agent] <= LEAST_STEPS or sizes[step.agent] * lives <= observation_bytes:
                kept.append(step)
        episodes.append(replace(episode, steps=kept))
    return replace(recording, episodes=episodes)


def proof_bytes(recording: Recording) -> bytes:
    episodes = []
    for episode in shortened(recording).episodes:
        steps = [{k: v for k, v in vars(step).items() if k != "leaving"} for step in episode.steps]
        episodes.append({"seed": episode.seed, "drawn": episode.drawn, "steps": steps})
    content = {
        "format": _FORMAT,
        "format_version": _FORMAT_VERSION,
        "played_by": recording.played_by,
        "episodes": episodes,
    }
    return gzip.compress(plain.dumps(content), compresslevel=6, mtime=0)


def read_proof(bundle: Checkpoint) -> Recording | None:
    file = bundle.location / FILE
    if (data := file.read_if_there()) is None:
        return None
    try:
        content = plain.loads(gzip.decompress(data))
        if content["format_version"] > _FORMAT_VERSION:
            raise UnsupportedError(f"{file} is of a later format. Upgrade policyserve.")
        recording = Recording.from_plain(str(content["played_by"]), content)
        covered = recording.module_ids == sorted(bundle.module_ids)
    except (
        OSError,
        EOFError,
        zlib.error,
        ValueError,
        KeyError,
        TypeError,
        RecursionError,
    ) as error:
        raise damaged(file, "it cannot be read") from error
    if not covered:
        raise damaged(file, f"its steps are not those of {', '.join(bundle.module_ids)}")
    return recording


def own_steps(functions: Mapping[str, PolicyFunction]) -> Recording:
    """For a source that no RLlib at hand can play."""
    episodes = []
    for module_id, function in functions.items():
        observations = spaces.examples(function.observation_space, _OWN_STEPS, 0, function.samples)
        for agent in function.agents or [None]:
            steps, state = [], None
            for time in range(_OWN_STEPS):
                observation, reward = nests.take(observations, time), float(np.sin(time))
                step = Policy(function).act(
                    observation, state=state, prev_reward=reward, agent_id=agent
                )
                state = step.state
                steps.append(
                    Played(
                        step=time,
                        agent=agent,
                        module_id=module_id,
                        observation=observation,
                        prev_reward=reward,
                        action=step.action,
                    )
                )
            episodes.append(PlayedEpisode(seed=0, drawn=True, steps=steps))
    return Recording(played_by=OURSELVES, episodes=episodes)
