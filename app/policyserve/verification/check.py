"""The check: RLlib's sampler plays a checkpoint, and our policy and episode loop must agree."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from policyserve.checkpoints.recordings import Recording
from policyserve.envs import EnvMaker, global_rng
from policyserve.errors import (
    ActionError,
    CheckError,
    CheckpointError,
    EnvError,
    InputError,
    PolicyServeError,
    UnsupportedError,
)
from policyserve.rollouts.players.lineup import Lineup
from policyserve.verification.comparison import Difference, Verification, compare
from policyserve.verification.confinement import Confinement
from policyserve.verification.references import Reference
from policyserve.verification.replay import replay

NAMED_ENV = "The env was named, and need not be that of training."
NOT_REPEATABLE = "The env does not repeat an episode from its seed."

_NEW_ENVS = 8
"""How many must show a difference, since each may draw its layout when it is made."""


@dataclass(frozen=True, kw_only=True)
class Check:
    reference: Reference
    maker: EnvMaker | None
    """None if the env cannot be made here."""
    max_steps: int
    """Where our loop would cut an episode."""
    actions_only: str | None = None
    """Why episodes are not compared."""
    with_callbacks: bool = False
    """This takes a confined process."""
    has_changed: Callable[[], bool] | None = None
    """Whether the checkpoint has been overwritten since the policy was loaded from it."""

    def run(
        self, lineup_for: Callable[[Recording], Lineup], confinement: Confinement | None = None
    ) -> Verification:
        """RLlib first plays without callbacks, so that a later difference is known to be theirs."""
        with (
            global_rng.preserved(),
            self.maker.keeping_connections() if self.maker else nullcontext(),
        ):
            checker = _Checker(self, lineup_for, confinement)
            result = checker.without_callbacks()
            if result and self.with_callbacks and not checker.recording.no_env:
                result = checker.with_callbacks(result)
        if result and checker.left_out and not result.actions:
            raise checker.left_out
        return result


class _Checker:
    def __init__(
        self,
        check: Check,
        lineup_for: Callable[[Recording], Lineup],
        confinement: Confinement | None,
    ) -> None:
        self._check, self._confinement = check, confinement
        self.recording = self._play()
        self._lineup = lineup_for(self.recording)
        self.left_out: UnsupportedError | None = None
        """Says that a module draws in a way that cannot be repeated."""
        self._exact = not any(actor.random_when_greedy for actor in self._lineup.actors.values())
        """Whether the loop, which draws and batches in its own way, must give RLlib's actions."""

    def without_callbacks(self) -> Verification:
        result = self._compare_actions(self.recording)
        if not result:
            if self._check.has_changed and self._check.has_changed():
                raise CheckpointError("Its checkpoint has changed since it was loaded.")
            return result
        if why := self._why_actions_only():
            return replace(result, checked_reason=why)
        try:
            difference, repeats = self._replay(self.recording)
        except EnvError as error:
            return replace(result, checked_reason=f"A job would refuse this env. {error}")
        if not repeats or (difference and not self._always_comes(difference)):
            return replace(result, checked_reason=NOT_REPEATABLE)
        return replace(result, checked="episodes", difference=difference)

    def with_callbacks(self, result: Verification) -> Verification:
        try:
            recording = self._play(callbacks=True)
        except PolicyServeError as error:
            return result.without_callbacks(str(error))
        report = recording.callbacks
        assert report is not None
        if recording.no_env:
            return result.without_callbacks(recording.no_env)
        blamed = replace(result, callback_change=next(iter(report.changes), "its callbacks ran"))
        if disagreement := self._compare_actions(recording).disagreement:
            return replace(blamed, disagreement=disagreement)
        if result.checked == "episodes":
            # They may also have changed what all envs of this process share, such as a class.
            earlier = replace(self.recording, episodes=self.recording.episodes[:1])
            if difference := self._replay(recording)[0] or self._replay(earlier)[0]:
                return replace(blamed, difference=difference)
        elif report.changes:
            return replace(result, task_set_by=f"a callback ({report.changes[0]})")
        if report.setter:
            return replace(result, task_set_by=f"the callback {report.setter}")
        if report.not_run:
            return result.without_callbacks(report.not_run[0])
        cut = [
            f"The callback {hook} was cut short ({why})." for hook, why in report.stopped.items()
        ]
        return replace(result, checked_reason=result.checked_reason or " ".join(cut) or None)

    def _play(self, *, callbacks: bool = False) -> Recording:
        confinement = self._confinement
        assert confinement or not callbacks
        with confinement.without_programs() if confinement and callbacks else nullcontext():
            return self._check.reference.play(
                make_env=self._make_env if self._check.maker else None,
                call_env=confinement.call_env if confinement else None,
                whole_episodes=True,
                callbacks=callbacks,
            )

    def _make_env(self, _name: str, context: Any) -> Any:
        """The name was resolved where it is registered. RLlib gives the context, and wraps it."""
        maker = self._check.maker
        assert maker is not None
        if self._check.actions_only == NAMED_ENV:
            return replace(maker, whole_games=False)()
        return maker.factory(context, {})

    def _compare_actions(self, recording: Recording) -> Verification:
        functions: Mapping[str, Any] = self._lineup.actors
        try:
            result = compare(recording.only(functions), functions)
        except (InputError, ActionError) as error:
            if any(episode.drawn for episode in recording.episodes):
                raise
            raise CheckError(
                f"RLlib acts on an observation of this env that the policy here does not take: "
                f"{error} Make the env's observations fit the space that it declares."
            ) from error
        except UnsupportedError as error:
            self.left_out = error
            drawing = sorted(name for name, it in functions.items() if it.random_when_greedy)
            result = compare(recording.only(functions.keys() - drawing), functions)
            note = f"The draws of {', '.join(drawing)} cannot be repeated, and were not compared."
            result = replace(result, notes=(*result.notes, note))
        self._exact &= not result.ties
        return result

    def _why_actions_only(self) -> str | None:
        episodes = self.recording.episodes
        if self._check.actions_only:
            return self._check.actions_only
        if self._check.maker is None or any(episode.drawn for episode in episodes):
            return next(iter(self.recording.notes()), "The env cannot be made here.")
        for episode in episodes:
            ours = [step for step in episode.steps if step.module_id in self._lineup.actors]
            if len(ours) < sum(len(transition.actions) for transition in episode.transitions):
                return "Modules that were not loaded also play in its episodes."
        return None

    def _replay(self, recording: Recording) -> tuple[Difference | None, bool]:
        check = self._check
        assert check.maker is not None
        work = partial(replay, recording, self._lineup, check.maker, check.max_steps, self._exact)
        return self._confinement.call_env(work) if self._confinement else work()

    def _always_comes(self, difference: Difference) -> bool:
        """A draw that no seed fixes would not come out the same again, on either side."""
        its_own = [
            episode for episode in self.recording.episodes if episode.seed == difference.seed
        ]
        recording = replace(self.recording, episodes=its_own)
        ours = (self._replay(recording)[0] for _ in range(_NEW_ENVS))
        return all(it == difference for it in ours) and self._replay(self._play())[0] == difference
