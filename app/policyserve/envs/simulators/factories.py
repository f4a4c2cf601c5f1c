"""Make a job's simulators. Each of these classes is the factory of an EnvMaker."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import orjson

from policyserve.envs.env_config import EnvConfig
from policyserve.envs.simulators.addresses import EXEC, address_of, command_of
from policyserve.envs.simulators.connections import Connection, Program, SimulatorError, Socket
from policyserve.envs.simulators.simulator import Simulator
from policyserve.errors import EnvError


@dataclass(kw_only=True)
class Simulators(ABC):
    default_width: ClassVar[int] = 1
    """How many a worker runs at once, unless it is told."""
    is_one_env: ClassVar[bool] = False
    is_reusable: ClassVar[bool] = True
    """Whether a connection can serve one env after another."""

    _idle: list[Connection] | None = field(default=None, init=False)

    def __call__(self, config: EnvConfig, keywords: dict[str, Any]) -> Simulator:
        connection = self._idle.pop() if self._idle else self._connect()
        try:
            return self._simulator(connection, config)
        except BaseException:
            connection.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": None}

    @contextmanager
    def keeping_connections(self) -> Iterator[None]:
        """An editor may take only one connection, and a Python takes seconds to start."""
        self._idle = []
        try:
            yield
        finally:
            idle, self._idle = self._idle, None
            for connection in idle:
                connection.close()

    def files(self) -> list[str]:
        """Texts that may be the paths of its code."""
        return []

    def _release(self, connection: Connection) -> None:
        if self._idle is not None and self.is_reusable and not connection.is_broken:
            self._idle.append(connection)
        else:
            connection.close()

    @abstractmethod
    def _connect(self) -> Connection: ...

    @abstractmethod
    def _simulator(self, connection: Connection, config: EnvConfig) -> Simulator: ...


@dataclass(kw_only=True)
class _Named(Simulators):
    """Its first answer shows whether it has several agents."""

    name: str
    first_seed: int = 0
    observed_keys: frozenset[str] = frozenset()
    """Those of the policies' Dict observations, which are therefore not agents."""
    integer_agents: bool = False
    """Whether a policy's mapping knows the agent 0, and not "0"."""
    _facts: dict[bytes, dict[str, Any]] = field(default_factory=dict, init=False)

    def _simulator(self, connection: Connection, config: EnvConfig) -> Simulator:
        text = _as_json(config)
        simulator = Simulator(connection, orjson.Fragment(text), self._release)
        try:
            if text not in self._facts:
                self._facts[text] = self._facts_in(simulator.first_answer(self.first_seed))
            simulator.describe(self._facts[text])
        except SimulatorError as error:
            error.seed = self.first_seed
            raise
        return simulator

    def _facts_in(self, answer: dict[str, Any]) -> dict[str, Any]:
        observation, declared = answer["observation"], answer.get("observation_space")
        keys = list(observation) if isinstance(observation, dict) else []
        agents = answer["agents"] if isinstance(answer.get("agents"), list) else None
        is_one = isinstance(declared, dict) and declared.get("type") == "Dict"
        return {
            **{side: answer.get(side) for side in ("observation_space", "action_space")},
            "by_agent": bool(
                agents or (keys and not is_one and self.observed_keys.isdisjoint(keys))
            ),
            "agents": agents and list(map(str, agents)),
            "first_agents": keys,
            "integer_agents": self.integer_agents,
        }


class _Programs(_Named):
    default_width = 4
    # A new one for each shard, so that no episode depends on which shards its worker had.
    is_reusable = False

    def files(self) -> list[str]:
        return [word.rpartition("=")[2] for word in command_of(self.name)]

    def _connect(self) -> Connection:
        return Program(command_of(self.name))


class _Running(_Named):
    is_one_env = True

    def _connect(self) -> Connection:
        return Socket(*address_of(self.name))


def simulators_named(name: str, **hints: Any) -> Simulators:
    """Only whoever runs the job may give `name`. It raises if that is malformed."""
    if name.startswith(EXEC):
        command_of(name)
        return _Programs(name=name, **hints)
    address_of(name)
    return _Running(name=name, **hints)


def _as_json(config: Mapping[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()

    def holds(value: Any) -> bool:
        try:
            text = orjson.dumps(value, plain, orjson.OPT_NON_STR_KEYS)
        except TypeError:
            return False
        return b"null" not in text or not re.search(r"\b(nan|inf)\b", repr(value))

    if unfit := [key for key, value in config.items() if not holds(value)]:
        raise EnvError(
            f"A simulator gets its config as JSON, which cannot hold what is under {unfit}. Give "
            "the config with --env-config."
        )
    return orjson.dumps(dict(config), plain, orjson.OPT_NON_STR_KEYS)
