"""How the RLlib that trained a policy ran its env, in all that bears on a score."""

from dataclasses import dataclass
from typing import Any

from policyserve.errors import EnvError


@dataclass(frozen=True, kw_only=True)
class SamplerRules:
    """Bundles and jobs store these fields. The defaults are a lone EnvRunner of the new stack."""

    workers: int = 0
    """Remote ones. With none, the one local worker sampled."""
    envs_per_worker: int = 1
    """How many values `vector_index` took. The new stack leaves it at 0."""
    old_stack: bool = False
    """Only `__all__` ends an episode, and an agent is done only once it is shown so."""
    counts_every_reward: bool = False
    """Also those before an agent's first turn and after its last, as before connectors."""
    horizon: int | None = None
    soft_horizon: bool = False
    """At the horizon the env was not reset, and the next episode went on from there."""
    spec_is_horizon: bool = False
    """Up to Ray 2.2, `env.spec.max_episode_steps` held even without a TimeLimit."""
    holds_rewards: bool = False
    """From Ray 1.4, an agent that waits for its turn at the horizon loses what it has earned."""
    task_set_by: str | None = None
    """What gave the env its task in training, which therefore is not in the env's config."""

    def __post_init__(self) -> None:
        if self.workers < 0 or self.envs_per_worker < 1 or (self.horizon or 1) < 1:
            raise ValueError("a count is out of range")

    @property
    def sub_envs(self) -> int:
        return max(self.workers, 1) * self.envs_per_worker

    def indices_of(self, sub_env: int) -> dict[str, Any]:
        """The attributes of that sub-env's EnvContext."""
        worker, vector = divmod(sub_env, self.envs_per_worker)
        return {"worker_index": worker + 1 if self.workers else 0, "vector_index": vector}

    def check_task_is_known(self) -> None:
        if self.task_set_by:
            raise EnvError(task_is_unknown(self.task_set_by))


def task_is_unknown(set_by: str) -> str:
    return (
        f"In training, {set_by} set the env's task, so a new env is not the one that the policy "
        f"met. {NAME_THE_TASK}"
    )


NAME_THE_TASK = (
    "Say which task to score: give --env a class or a factory that makes the env with its task "
    "set, and --env-config if it takes the task from there."
)
