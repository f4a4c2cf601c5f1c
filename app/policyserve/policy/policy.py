"""The policy as users hold it."""

from typing import Any

from policyserve.policy.answers import step_at, steps_between
from policyserve.policy.function import PolicyFunction
from policyserve.policy.queries import read_batch_query, read_query
from policyserve.spaces import Space
from policyserve.wire.fields import BasePolicy, Document
from policyserve.wire.steps import Step, Steps


class Policy(BasePolicy):
    """A trained policy, from `policyserve.load`. It holds no episode, and it pickles."""

    _origin: Any = None
    """Its location, options and module, by which a job finds its env and checks its score."""

    def __init__(self, function: PolicyFunction) -> None:
        self._function = function

    def __getstate__(self) -> dict[str, Any]:
        return {"_function": self._function}

    def _act(self, arguments: Document) -> Step:
        batch = read_query(self._function, arguments)
        return step_at(self._function(batch), 0, self._function.version)

    def _act_batch(self, arguments: Document) -> Steps:
        batch = read_batch_query(self._function, arguments)
        return steps_between(self._function(batch), 0, batch.size, self._function.version)

    @property
    def observation_space(self) -> Space:
        """The env's own space, before any transform."""
        return self._function.observation_space

    @property
    def action_space(self) -> Space:
        return self._function.action_space

    @property
    def version(self) -> str:
        """A hash of what determines the actions. Path, device and runtime do not change it."""
        return self._function.version

    @property
    def stateful(self) -> bool:
        return self._function.memory is not None

    @property
    def runtime(self) -> str:
        """`onnx` or `torch`."""
        return self._function.network.runtime

    @property
    def device(self) -> str:
        return self._function.network.device

    def __repr__(self) -> str:
        return (
            f"<Policy {self._function.algorithm} {self.version}, {self.runtime} on {self.device}>"
        )
