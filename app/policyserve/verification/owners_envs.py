"""Envs that run in the owner's interpreter, as simulators."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from policyserve import nests
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.envs import EnvConfig, EnvSpec
from policyserve.envs.simulators.connections import Connection, Program, SimulatorError
from policyserve.envs.simulators.factories import Simulators
from policyserve.envs.simulators.simulator import Simulator
from policyserve.errors import EnvError
from policyserve.policy.fingerprint import fingerprint
from policyserve.storage import Location
from policyserve.verification.helper import plain
from policyserve.verification.interpreter import helper_command, owners_variables
from policyserve.verification.references import RecordingOptions, request_for

_NO_EPISODES = RecordingOptions(seeds=[], max_steps=0, module_id=None)


@dataclass(kw_only=True)
class OwnersEnvs(Simulators):
    program: str
    env: EnvSpec
    options: SourceOptions
    """With the imports, and with the env and the config if the user gave them."""
    checkpoint: Location | None
    """Given if that Python can open it, and then it tells the env and its config."""

    def files(self) -> list[str]:
        return list(self.options.imports)

    def request(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Which env to make there. What the checkpoint holds need not be plain data."""
        saved = self.checkpoint is not None
        keeps_config = saved and self.options.env_config is None
        request = {
            "name": None if saved and self.options.env is None else self.env.name,
            "config": None if keeps_config else dict(config),
            "overrides": _changes(config, self.env.config) if keeps_config else {},
        }
        try:
            plain.dumps(request)
        except TypeError as error:
            raise EnvError(
                f"The env's config cannot be sent to {self.program}, since {error}. Give the "
                "Python with the Ray that trained it, or give the config with --env-config."
            ) from error
        return request

    def _connect(self) -> Connection:
        command = [self.program, *helper_command("envs.server")]
        return Program(command, owners_variables(self.program))

    def _simulator(self, connection: Connection, config: EnvConfig) -> Simulator:
        env, rules = _OwnersEnv(connection, None, self._release), self.env.rules
        sub_envs = [rules.indices_of(number) for number in range(rules.sub_envs)]
        try:
            if not connection.has_answered:
                self._prepare(env)
            facts = env.call(
                "make",
                **self.request(config),
                only_classes=self.env.check_name is not None,
                horizon=rules.horizon,
                sub_envs=[each | {"num_workers": rules.workers} for each in sub_envs],
            )
        except SimulatorError as error:
            raise EnvError(
                f"Cannot make the env {self.env.name} in {self.program}, which {error} Give the "
                "module that registers it with --import, or name it with --env."
            ) from error
        env.describe(facts)
        return env

    def _prepare(self, env: "_OwnersEnv") -> None:
        with ExitStack() as files:
            saved: dict[str, Any] = dict.fromkeys(("folder", "training_config"))
            if self.checkpoint is not None:
                found = files.enter_context(
                    request_for(self.checkpoint, self.options, _NO_EPISODES)
                )
                saved = {key: found[key] for key in saved}
            env.call("prepare", imports=list(self.options.imports), **saved)


class _OwnersEnv(Simulator):
    """Its arrays travel as bytes, so they keep their types."""

    _has_numpy = True

    def describe(self, facts: Mapping[str, Any]) -> None:
        super().describe(facts)
        self._has_numpy, limit = facts["has_numpy"], facts["declared_limit"]
        self.own_step_limit = limit if facts["has_time_limit"] else None
        if not facts["has_time_limit"]:  # an old sampler took it as its horizon
            self.spec = SimpleNamespace(max_episode_steps=limit)

    def call(self, method: str, /, **arguments: Any) -> dict[str, Any]:
        self._ask({method: arguments})
        return self._answer(())

    def first_answer(self, seed: int | None) -> dict[str, Any]:
        answer = super().first_answer(seed)
        self.reads_sub_env = answer["reads_sub_env"]
        return answer

    def statistics(self) -> Any:
        return self.call("statistics")["statistics"]

    def hang_up(self) -> None:
        """Its interpreter may go on to make another env."""

    def check_all_was_read(self) -> None:
        """Only our own server writes to its output."""

    def close(self) -> None:
        try:
            if not (self._is_asked or self.connection.is_broken):
                self.call("close")
        finally:
            super().close()

    def _encode(self, message: dict[str, Any]) -> bytes:
        return plain.dumps(message if self._has_numpy else _without_arrays(message)) + b"\n"

    def _decode(self, line: bytes) -> Any:
        return plain.loads(line)


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return nests.to_plain(value)


def _changes(config: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """What a scenario laid over the saved config."""
    changes = {}
    for key, value in config.items():
        if key not in saved or fingerprint(value) != fingerprint(saved[key]):
            both = isinstance(value, dict) and isinstance(saved.get(key), dict)
            changes[key] = _changes(value, saved[key]) if both else value
    return changes
