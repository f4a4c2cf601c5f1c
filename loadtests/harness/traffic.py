"""Load for the fault runs: episodes whose every answer is checked, and a flood."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest

import gymnasium
import numpy as np

from harness import v2
from policyserve import (
    Agents,
    AsyncClient,
    Client,
    Policy,
    PolicyServeError,
    Step,
    UnavailableError,
)
from policyserve.client.remote import RemotePolicy

_PAUSE_S = 0.04
_FLOOD_ROWS = 1024


@dataclass
class Tally:
    seconds: list[float] = field(default_factory=list)
    """Of each call that was answered, retries included."""
    versions: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    log_rows: list[tuple[str, str, int]] = field(default_factory=list)
    """The kind, episode and step of each row that a server with a log now owes."""


class Players:
    """Threads that play CartPole with a server, and replay each step on a local policy."""

    def __init__(self, url: str, references: Mapping[str, Policy | Agents]) -> None:
        self.tally = Tally()
        self._url = url
        self._references = references
        self._stop = threading.Event()

    @contextmanager
    def playing(self, names: Sequence[str], ways: Sequence[str] = ()) -> Iterator[None]:
        """Each name's way is `act`, which is the default, `stream`, `v2` or `act_agents`."""
        players = enumerate(zip_longest(names, ways, fillvalue="act"))
        threads = [threading.Thread(target=self._play, args=(seed, *it)) for seed, it in players]
        for thread in threads:
            thread.start()
        try:
            yield
            if not all(thread.is_alive() for thread in threads):
                raise SystemExit("A player crashed.")
        finally:
            self._stop.set()
            for thread in threads:
                thread.join()

    def _play(self, seed: int, name: str, way: str) -> None:
        env = gymnasium.make("CartPole-v1")
        env.reset(seed=seed)
        with Client(self._url) as client, closing(v2.Caller(self._url, name)) as caller:
            remote = client.policy(name, stream=way == "stream")
            play = {"v2": partial(self._v2_episode, caller), "act_agents": self._agents_episode}
            while not self._stop.is_set():
                try:
                    play.get(way, self._episode)(env, remote)
                except PolicyServeError as error:
                    self.tally.failures.append(f"{name}, by {way}: {error}")

    def _episode(self, env: gymnasium.Env, remote: RemotePolicy) -> None:
        observation, _ = env.reset()
        episode, own_state = remote.episode(), None
        while not episode.done and not self._stop.wait(_PAUSE_S):
            with self._timed():
                step = episode.act(observation, include=["probabilities"])
            self.tally.log_rows.append(("decisions", episode.id, episode.step - 1))
            own_state = self._check(step, observation, own_state)
            observation, reward, terminated, truncated, _ = env.step(step.action)
            with self._timed():
                episode.reward(reward, terminated, truncated, observation)
            self.tally.log_rows.append(("rewards", episode.id, episode.step - 1))

    def _v2_episode(self, caller: v2.Caller, env: gymnasium.Env, remote: RemotePolicy) -> None:
        """Its steps take turns at JSON and binary tensors."""
        observation, _ = env.reset()
        token, own_state, binary, done = "", None, True, False
        while not done and not self._stop.wait(_PAUSE_S):
            tensors, binary = {"observation": observation[None]}, not binary
            if remote.stateful:
                tensors["state"] = np.array([token], object)
            with self._timed():
                result = caller.infer(tensors, ["action", "state", "probabilities"], binary)
            token, version = result.as_numpy("state")[0], result.get_response()["model_version"]
            step = Step(result.as_numpy("action").item(), token, version)
            step.probabilities = result.as_numpy("probabilities")[0]
            own_state = self._check(step, observation, own_state)
            observation, _, terminated, truncated, _ = env.step(step.action)
            done = terminated or truncated

    def _agents_episode(self, env: gymnasium.Env, remote: RemotePolicy) -> None:
        """The first agent plays, and each other one sees what the one before it saw a step ago."""
        seen, done = [env.reset()[0]] * len(remote.agent_ids), False
        while not done and not self._stop.wait(_PAUSE_S):
            observations = dict(zip(remote.agent_ids, seen, strict=True))
            with self._timed():
                step = remote.act_agents(observations)
            self.tally.versions.append(step.version)
            own = self._references[step.version].act_agents(observations)
            if step.actions != own.actions:
                self.tally.wrong.append(f"{step} for {own}")
            observation, _, terminated, truncated, _ = env.step(step.actions[remote.agent_ids[0]])
            seen, done = [observation, *seen[:-1]], terminated or truncated

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.tally.seconds.append(time.perf_counter() - start)

    def _check(self, step: Step, observation: np.ndarray, own_state: str | None) -> str | None:
        """Gives the local policy's own next state, so that a token that was mixed up would show."""
        self.tally.versions.append(step.version)
        own = self._references[step.version].act(
            observation, state=own_state, include=["probabilities"]
        )
        tie = abs(own.probabilities[0] - 0.5) < 1e-5
        close = np.allclose(step.probabilities, own.probabilities, rtol=0, atol=1e-5)
        if not close or (step.action != own.action and not tie):
            self.tally.wrong.append(f"{step} for {own}")
        return own.state


@dataclass
class Flood:
    capacity: float = 0.0
    """Requests a second."""
    outcomes: Counter[str] = field(default_factory=Counter)
    refusal_seconds: list[float] = field(default_factory=list)


async def flood(url: str, name: str, reference: Policy, factor: float, seconds: float) -> Flood:
    """Measure the capacity for large batches, then send `factor` times that, without waiting."""
    observations = np.random.default_rng(0).normal(size=(_FLOOD_ROWS, 4)).astype(np.float32)
    expected = np.asarray(
        reference.act_batch(observations, include=["probabilities"]).probabilities
    )
    result = Flood()
    async with AsyncClient(url, retries=0) as client:
        remote = await client.policy(name)

        async def call() -> str:
            start = time.perf_counter()
            try:
                steps = await remote.act_batch(observations, include=["probabilities"])
            except UnavailableError:
                result.refusal_seconds.append(time.perf_counter() - start)
                return "refused"
            except PolicyServeError:
                return "failed"
            right = np.allclose(steps.probabilities, expected, rtol=0, atol=1e-5)
            return "answered" if right else "wrong"

        async def calls_until(end: float) -> int:
            count = 0
            while time.perf_counter() < end:
                count += await call() == "answered"
            return count

        start = time.perf_counter()
        counts = await asyncio.gather(*(calls_until(start + 3) for _ in range(8)))
        result.capacity = sum(counts) / (time.perf_counter() - start)

        start, rate, calls = time.perf_counter(), factor * result.capacity, []
        for number in range(int(rate * seconds)):
            await asyncio.sleep(start + number / rate - time.perf_counter())
            calls.append(asyncio.create_task(call()))
        result.outcomes.update(await asyncio.gather(*calls))
    return result
