"""The check: RLlib's sampler plays a checkpoint, and our policy and episode loop must agree."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from policyserve.envs import EnvMaker
from policyserve.errors import CheckpointError, PolicyServeError, UnsupportedError
from policyserve.rollouts.envs import global_rng
from policyserve.rollouts.players.lineup import Lineup
from policyserve.verification.comparison import Difference, Verification, compare
from policyserve.verification.confinement import Confinement
from policyserve.verification.recordings import Recording
from policyserve.verification.references import Reference
from policyserve.verification.replay import replay

NAMED_ENV = "The env was named, and need not be that of training."
NOT_REPEATABLE = "The env does not repeat an episode from its seed."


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
    """It takes a confined process."""
    has_changed: Callable[[], bool] | None = None
    """Whether the checkpoint has been overwritten since the policy was loaded from it."""

    def run(
        self, lineup_for: Callable[[Recording], Lineup], confinement: Confinement | None = None
    ) -> Verification:
        """RLlib first plays without callbacks, so that a later difference is known to be theirs."""
        recording = self._play(confinement, callbacks=False)
        lineup = lineup_for(recording)
        result, unrepeatable = _compare_actions(recording, lineup)
        if not result:
            if self.has_changed and self.has_changed():
                raise CheckpointError("Its checkpoint has changed since it was loaded.")
            return result
        steady = not any(actor.random_when_greedy for actor in lineup.actors.values())
        compared = lineup.actors.keys() if steady and not result.ties else ()

        def differs(played: Recording) -> tuple[Difference | None, bool]:
            assert self.maker is not None
            work = partial(replay, played, lineup, self.maker, self.max_steps, compared)
            with global_rng.preserved():
                return confinement.call_env(work) if confinement else work()

        why_not = self.actions_only or _why_no_episodes(recording, lineup, self.maker)
        if not why_not:
            difference, repeats = differs(recording)
            if difference and repeats:  # a rare draw that no seed fixes would not come twice
                repeats = differs(self._play(confinement, callbacks=False))[0] == difference
            if difference and repeats:
                return replace(result, difference=difference)
            why_not = None if repeats else NOT_REPEATABLE
        result = replace(
            result, checked="actions" if why_not else "episodes", checked_reason=why_not
        )
        if self.with_callbacks and not recording.no_env:
            result = self._with_callbacks(result, confinement, lineup, recording, differs)
        if result and unrepeatable and not result.actions:
            raise unrepeatable
        return result

    def _with_callbacks(
        self,
        result: Verification,
        confinement: Confinement | None,
        lineup: Lineup,
        without: Recording,
        differs: Callable[[Recording], tuple[Difference | None, bool]],
    ) -> Verification:
        try:
            recording = self._play(confinement, callbacks=True)
        except PolicyServeError as error:
            why = f"RLlib could not play with the checkpoint's callbacks. {error}"
            return replace(result, checked="actions", checked_reason=why)
        report = recording.callbacks
        assert report is not None
        blamed = replace(result, callback_change=next(iter(report.changes), "its callbacks ran"))
        if result.checked == "episodes" and not recording.no_env:
            # They may also have changed what all envs of this process share, such as a class.
            first = replace(without, episodes=without.episodes[:1])
            if difference := differs(recording)[0] or differs(first)[0]:
                return replace(blamed, difference=difference)
        elif report.changes:
            return replace(result, task_set_by=f"a callback ({report.changes[0]})")
        if disagreement := _compare_actions(recording, lineup)[0].disagreement:
            return replace(blamed, disagreement=disagreement)
        if report.unseen_setter:
            return replace(result, task_set_by=f"the callback {report.unseen_setter}")
        if report.not_run or recording.no_env:
            why = f"A callback could not be run: {next(iter(report.not_run), recording.no_env)}."
            return replace(result, checked="actions", checked_reason=why)
        stopped = [
            f"The callback {hook} was cut short ({why})." for hook, why in report.stopped.items()
        ]
        return replace(result, checked_reason=result.checked_reason or " ".join(stopped) or None)

    def _play(self, confinement: Confinement | None, *, callbacks: bool) -> Recording:
        limits: AbstractContextManager[None] = nullcontext()
        if callbacks:
            assert confinement is not None
            limits = confinement.without_programs()
        with limits:
            return self.reference.play(
                make_env=self._make_env if self.maker else None,
                call_env=confinement.call_env if confinement else None,
                whole_episodes=True,
                callbacks=callbacks,
            )

    def _make_env(self, _name: str, context: Any) -> Any:
        """The name was resolved where it is registered. RLlib gives the context, and wraps it."""
        assert self.maker is not None
        if self.actions_only == NAMED_ENV:
            return replace(self.maker, whole_games=False)()
        return self.maker.factory(context, {})


def _compare_actions(
    recording: Recording, lineup: Lineup
) -> tuple[Verification, UnsupportedError | None]:
    """Modules whose draws cannot be repeated are left out, and the error says so."""
    functions: Mapping[str, Any] = lineup.actors
    known = recording.only(functions)
    try:
        return compare(known, functions), None
    except UnsupportedError as error:
        steady = [name for name, it in functions.items() if not it.random_when_greedy]
        result = compare(known.only(steady), functions)
        return replace(result, notes=(*result.notes, str(error).partition(" Compare")[0])), error


def _why_no_episodes(recording: Recording, lineup: Lineup, maker: EnvMaker | None) -> str | None:
    if maker is None or any(episode.drawn for episode in recording.episodes):
        return next(iter(recording.notes()), "The env cannot be made here.")
    for episode in recording.episodes:
        ours = [step for step in episode.steps if step.module_id in lineup.actors]
        if len(ours) < sum(len(transition.actions) for transition in episode.transitions):
            return "Modules that were not loaded also play in its episodes."
    return None
