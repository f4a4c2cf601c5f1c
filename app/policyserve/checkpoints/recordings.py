"""Steps that a reference played, which a policy is then asked to repeat."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

OURSELVES = "policyserve"


@dataclass(frozen=True, kw_only=True)
class Played:
    """One action, with all that led to it. Proofs store these fields."""

    step: int
    agent: Any
    module_id: str
    observation: Any
    prev_reward: float
    action: Any
    seed: int | None = None
    """What the module drew with, if it samples even when it is greedy."""
    leaving: Any = ()
    """Each agent that had just ended, with its last observation. Connectors may read those."""


@dataclass(frozen=True, kw_only=True)
class Transition:
    """What an env was given and gave, by agent. A single agent is None, and a reset has no more."""

    observations: dict[Any, Any]
    actions: dict[Any, Any] = field(default_factory=dict)
    rewards: dict[Any, Any] = field(default_factory=dict)
    endings: Sequence[dict[Any, Any]] = ()
    """The terminations and the truncations."""


@dataclass(frozen=True, kw_only=True)
class PlayedEpisode:
    seed: int
    drawn: bool
    """Whether its observations were drawn from the space, and came from no env."""
    steps: list[Played]
    transitions: Sequence[Transition] = ()
    cut: bool = False
    """Whether it was ended for its length, and not by the env or the sampler."""
    reported_return: float | None = None

    @classmethod
    def from_plain(cls, form: dict[str, Any]) -> "PlayedEpisode":
        steps = [Played(**step) for step in form["steps"]]
        transitions = [Transition(**each) for each in form.get("transitions", ())]
        fields: dict[str, Any] = {**form, "steps": steps, "transitions": transitions}
        return cls(**fields)


@dataclass(frozen=True, kw_only=True)
class CallbackReport:
    """The helper's Callbacks says what each field means."""

    not_run: list[str]
    stopped: dict[str, str]
    changes: list[str]
    setter: str | None
    """A hook whose code changes the env, whether or not it did so in these episodes."""


@dataclass(frozen=True, kw_only=True)
class Recording:
    played_by: str
    """`RLlib 2.9.3`, or OURSELVES."""
    episodes: list[PlayedEpisode]
    no_env: str | None = None
    """Why the env was not played."""
    idle: dict[str, str] = field(default_factory=dict)
    """Why each of these modules gave no action."""
    callbacks: CallbackReport | None = None

    @classmethod
    def from_plain(cls, played_by: str, form: dict[str, Any]) -> "Recording":
        episodes = map(PlayedEpisode.from_plain, form["episodes"])
        return cls(
            played_by=played_by,
            episodes=[episode for episode in episodes if episode.steps],
            no_env=form.get("no_env"),
            idle=form.get("idle", {}),
            callbacks=CallbackReport(**form["callbacks"]) if "callbacks" in form else None,
        )

    @property
    def module_ids(self) -> list[str]:
        return sorted({step.module_id for episode in self.episodes for step in episode.steps})

    def only(self, module_ids: Collection[str], agent: str | None = None) -> "Recording":
        def is_kept(step: Played) -> bool:
            return step.module_id in module_ids and agent in (None, str(step.agent))

        episodes = (replace(it, steps=list(filter(is_kept, it.steps))) for it in self.episodes)
        return replace(self, episodes=[episode for episode in episodes if episode.steps])

    def notes(self) -> list[str]:
        """What makes this a weaker check than episodes of RLlib in the real env."""
        if self.played_by == OURSELVES:
            return [
                "The steps of this proof are policyserve's own, from the time of the export. They "
                "show that it acts as it did then. For RLlib's, export with --python."
            ]
        drawn = {s.module_id for e in self.episodes if e.drawn for s in e.steps}
        if not drawn:
            return []
        if not all(episode.drawn for episode in self.episodes):
            return [
                f"The env gave {', '.join(sorted(drawn))} no turn, so observations were drawn "
                "from the space."
            ]
        why = f": {self.no_env.rstrip('.')}" if self.no_env else ""
        cure = " --import or --env can supply it." if self.no_env else ""
        return [f"Observations were drawn from the space, since no env was played{why}.{cure}"]
