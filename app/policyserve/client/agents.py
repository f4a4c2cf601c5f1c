"""What a client knows of a policy's agents, and how it writes their fields."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from policyserve import spaces
from policyserve.errors import InputError
from policyserve.spaces import Space
from policyserve.wire.fields import Document
from policyserve.wire.observations import agent_keys
from policyserve.wire.step_keys import check_id


class AgentSpaces:
    """
    Attributes:
        modules: Each one's `observation_space` and `action_space`.
        listed: All the agents, if a policy of several modules knows them.
    """

    def __init__(self, description: Document) -> None:
        self.takes_agents = bool(description.get("modules"))
        self.modules: dict[str, dict[str, Space]] = {
            name: {it: spaces.from_json(module[it]) for it in ("observation_space", "action_space")}
            for name, module in (description.get("modules") or {"": description}).items()
        }
        self.listed: list[str] = description["agent_ids"] if len(self.modules) > 1 else []
        self._fixed: dict[str, str] = description.get("agents") or {}

    def check(self, agent: str, field: str) -> None:
        check_id(agent, field)
        if self.listed and agent not in self.listed:
            raise InputError(
                f"{field}: expected one of the agents {self.listed}, received {agent[:80]!r}."
            )

    def read(self, agent: str, kind: str, field: str, read: Callable[[Space], Any]) -> Any:
        """With the agent's space of that kind. Where its module varies, any module's will do."""
        self.check(agent, field)
        *others, last = [self._fixed[agent]] if agent in self._fixed else self.modules
        for module in others:
            with suppress(InputError):
                return read(self.modules[module][kind])
        return read(self.modules[last][kind])


def by_name(field: str, by_agent: Any) -> dict[str, Any]:
    """With each agent's ID as text, as the wire has it. It leaves out what is None."""
    keys = {} if by_agent is None else agent_keys(field, by_agent)
    return {name: by_agent[key] for name, key in keys.items() if by_agent[key] is not None}
