"""The config that an env is made with."""

from dataclasses import dataclass
from typing import Any

from policyserve.envs.sampler_rules import SamplerRules


@dataclass
class SubEnvIndex:
    """Which of training's sub-envs an env is, and whether it has asked."""

    rules: SamplerRules
    number: int = 0
    was_read: bool = False

    def __deepcopy__(self, _: Any) -> "SubEnvIndex":
        return self

    def __getstate__(self) -> dict[str, Any]:
        self.was_read = True  # for all we know, in the process that it is sent to
        return vars(self)


class EnvConfig(dict[str, Any]):
    """A dict with the attributes of RLlib's EnvContext, which envs written for RLlib read."""

    remote = False
    recreated_worker = False

    def __init__(self, config: Any = (), index: SubEnvIndex | None = None) -> None:
        super().__init__(config)
        self._index = index or SubEnvIndex(SamplerRules())

    def __getattr__(self, name: str) -> Any:
        if name == "num_workers":
            return self._index.rules.workers
        if name not in ("worker_index", "vector_index"):
            raise AttributeError(name)
        self._index.was_read = True
        return self._index.rules.indices_of(self._index.number)[name]
