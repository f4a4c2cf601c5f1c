"""A simulator as an env. A question may be sent ahead, so that many simulators work at once."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import orjson

from policyserve import nests, spaces
from policyserve.envs.simulators.connections import Connection, quoted, shortened
from policyserve.errors import PolicyServeError, summarize

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE
_STEP_FIELDS = ("observation", "reward", "terminated", "truncated")
_ANSWER = re.compile(rb'"(observation|error)"\s*:')
_NOT_FINITE = re.compile(rb"[\[:,]\s*[-+]?(nan|inf)\b", re.IGNORECASE)
_ONCE = "It must answer each line once, and print anything else to standard error"
_FLAGS, _NUMBERS = (False, True), (int, float)


class Simulator:
    """It has `possible_agents` only if it has several, since that is how such an env is known."""

    observation_space: Any = None
    action_space: Any = None
    own_step_limit: int | None = None
    reads_sub_env = False
    seed: int | None = None

    def __init__(
        self, connection: Connection, config: Any, release: Callable[[Connection], None]
    ) -> None:
        self.connection, self._config, self._release = connection, config, release
        self._is_asked = self._by_agent = self._integer_agents = False

    def describe(self, facts: Mapping[str, Any]) -> None:
        """`facts` has whatever is known of its agents and spaces."""
        try:
            for side in ("observation_space", "action_space"):
                form = facts.get(side)
                if isinstance(form, Mapping) and not isinstance(form.get("type"), str):
                    setattr(self, f"{side}s", {a: spaces.from_json(it) for a, it in form.items()})
                elif form is not None:
                    setattr(self, side, spaces.from_json(form))
        except (PolicyServeError, LookupError, TypeError, ValueError, AssertionError) as error:
            raise self.connection.fault(
                f"declared a space that cannot be read ({summarize(error)}). Write it as "
                "`policyserve inspect --json` does"
            ) from error
        if facts["by_agent"]:
            self._by_agent, self._integer_agents = True, facts.get("integer_agents", False)
            self.possible_agents, self.agents = facts.get("agents") or [], facts["first_agents"]

    def ask_reset(self, seed: int | None) -> None:
        """This and `ask_step` do nothing while an answer is owed."""
        self.seed = seed
        self._ask({"reset": {"seed": seed, "config": self._config}})

    def ask_step(self, action: Any) -> None:
        self._ask({"step": {"action": action}})

    def first_answer(self, seed: int | None) -> dict[str, Any]:
        self.ask_reset(seed)
        return self._answer(_STEP_FIELDS[:1])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        observation = self.first_answer(seed)["observation"]
        return self._with_agents("observation", observation) if self._by_agent else observation, {}

    def step(self, action: Any) -> tuple[Any, ...]:
        self.ask_step(action)
        answer = self._answer(_STEP_FIELDS)
        reward, terminated, truncated = answer["reward"], answer["terminated"], answer["truncated"]
        if not self._by_agent:
            if not (type(reward) in _NUMBERS and terminated in _FLAGS and truncated in _FLAGS):
                self._check([reward], [terminated, truncated])
            return answer["observation"], reward, terminated, truncated, answer.get("info")
        fields = [self._with_agents(name, answer[name]) for name in _STEP_FIELDS]
        self._check(reward.values(), [*terminated.values(), *truncated.values()])
        return *fields, answer.get("info")

    def render(self) -> None:
        raise NotImplementedError("an env in another process sends no pictures")

    def statistics(self) -> dict[tuple[str, ...], dict[str, Any]]:
        """The running statistics inside it, where it can tell."""
        return {}

    def hang_up(self) -> None:
        """Ahead of `close`, so that several can exit at once."""
        self.connection.hang_up()

    def check_all_was_read(self) -> None:
        """After one line too many, each answer is taken for the next, and all look right."""
        if not self._is_asked and _ANSWER.search(rest := self.connection.left_over()):
            raise self.connection.fault(
                f"gave more answers than it got lines, so its episodes cannot be trusted. Left "
                f"over was {quoted(rest)}. {_ONCE}"
            )

    def close(self) -> None:
        self.connection.is_broken |= self._is_asked
        self._release(self.connection)

    def _encode(self, message: dict[str, Any]) -> bytes:
        return orjson.dumps(message, nests.to_plain, _OPTIONS)

    def _decode(self, line: bytes) -> Any:
        try:
            return orjson.loads(line)
        except orjson.JSONDecodeError:  # this one reads NaN, whose field can then be named
            return json.loads(line)

    def _ask(self, message: dict[str, Any]) -> None:
        if not self._is_asked:
            self._is_asked = True
            self.connection.send(self._encode(message))

    def _answer(self, fields: tuple[str, ...]) -> dict[str, Any]:
        line, self._is_asked = self.connection.receive(), False
        try:
            answer = self._decode(line)
        except (ValueError, RecursionError):
            answer = None
        if type(answer) is not dict:
            cure = "Its numbers must be finite" if _NOT_FINITE.search(line) else _ONCE
            raise self.connection.fault(
                f"sent {quoted(line)}, where one JSON object on one line was expected. {cure}"
            )
        if answer.get("error") is not None:
            error = shortened(str(answer["error"]), 1000)
            raise self.connection.fault(f"answered with an error: {error}")
        for name in fields:
            if name not in answer:
                as_a_reset = name == "reward" and "terminated" not in answer
                cure = f". If that answers a reset, it sent a line too many. {_ONCE}" * as_a_reset
                raise self.connection.fault(f"sent {quoted(line)}, which lacks `{name}`{cure}")
        return answer

    def _check(self, rewards: Any, flags: list[Any]) -> None:
        for reward in rewards:
            if type(reward) not in _NUMBERS:
                raise self.connection.fault(f"gave the reward {reward!r:.200}, which is no number")
        for flag in flags:
            if flag not in _FLAGS:
                raise self.connection.fault(
                    f"gave {flag!r:.200} as `terminated` or `truncated`, not true or false"
                )

    def _with_agents(self, name: str, value: Any) -> dict[Any, Any]:
        if not isinstance(value, dict):
            raise self.connection.fault(
                f"gave {value!r:.200} as `{name}`. Its first observation was by agent, and then "
                "every field is an object by agent"
            )
        if self._integer_agents:
            return {nests.integer_key(key): it for key, it in value.items()}
        return value
