"""`promote --steps`: raise a policy's share while its verdicts pass, and otherwise go back.

All that it must remember is saved with the split, so it may be killed at any moment.
"""

import argparse
import shlex
import time
from collections.abc import Callable
from typing import Any

from policyserve.cli import options
from policyserve.cli.alias_moves import UNITS_S, WAIT_S, put_in_force, save, save_checked, tell
from policyserve.decisions.comparing.criteria import Criteria
from policyserve.errors import InputError, PolicyServeError, ServerError, StorageError
from policyserve.jobs.report.wording import interval, signed
from policyserve.serving.promotion.alias_file import AliasFile
from policyserve.serving.promotion.compatibility import add_source
from policyserve.serving.promotion.judging import Judge, step_confidence
from policyserve.serving.promotion.routing import describe
from policyserve.serving.promotion.step import Step

_STEP_S = 7 * UNITS_S["d"]
_LEAST_PAUSE_S, _MOST_PAUSE_S = 1, 600
_LEAST_WAIT_BACK_S = 30


class _Overtaken(PolicyServeError):
    """Someone else has moved the alias, and what they chose must stand."""


class SteppedPromotion:
    def __init__(self, args: argparse.Namespace) -> None:
        if args.wait is None:
            raise InputError("--steps needs --wait URL, to know that each share is in force.")
        self._args, self._criteria = args, Criteria.of(**options.criteria(args))
        self._step_s = args.timeout or _STEP_S
        self._wait_s = min(self._step_s, WAIT_S)
        self._judge: Judge | None = None
        self._is_unproven = False
        """This run has added the policy to the config, and the server has yet to load it."""

    def run(self) -> int:
        args = self._args
        file = save_checked(args, self._begin, force=args.force)
        try:
            while self._judge and (step := file.step()):
                if failure := self._try(self._judge, file, step):
                    return self._go_back(step, failure)
                file = self._advance(step)
        except KeyboardInterrupt:
            undo = shlex.join(["policyserve", "rollback", args.alias, "--config", args.config])
            tell(f"Stopped, with the alias as it is. Run this again to carry on, or: {undo}")
            raise
        if not self._judge:
            put_in_force(args, file, self._wait_s)
        print(f"Done: {args.alias} goes to {describe(file.weights())}.")
        return 0

    def _begin(self, file: AliasFile) -> None:
        args, step = self._args, file.step()
        if step and step.policy != args.policy:
            raise InputError(
                f"{args.alias} is part way through a promotion of {step.policy}. Run that again "
                f"to finish it, or undo it with `policyserve rollback {args.alias}`."
            )
        if not file.weights():
            raise InputError(
                f"--steps: {args.config} has no alias {args.alias}, and so no policy to compare "
                "with. First promote the one that serves now, without --steps."
            )
        self._is_unproven = add_source(file, args.policy, args.source)
        if (baseline := file.leader(but=args.policy)) is None:
            self._judge = None
            return file.end_steps()
        if step is None:
            file.take_step(args.policy, args.steps[0])
        self._judge = Judge(file, args.policy, baseline, self._criteria, args.log)
        return self._judge.check_names()

    def _try(self, judge: Judge, file: AliasFile, step: Step) -> str | None:
        """Why the step has not passed, or None once it has."""
        try:
            put_in_force(self._args, file, self._wait_s)
            self._is_unproven = False
            return self._watch(judge, step) if step.share < 100 else None
        except ServerError as error:
            return str(error)
        except InputError as error:
            self._go_back(step, "It cannot be judged.")
            raise error from None

    def _watch(self, judge: Judge, step: Step) -> str | None:
        began, told = step.since.timestamp(), ""
        ends, confidence = began + self._step_s, step_confidence(self._args.steps)
        until = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(min(ends, 2**37)))
        tell(f"At {step.share:g}%: comparing {step.policy} with {judge.baseline}, until {until}.")
        while True:
            looked = time.time()
            self._check_unmoved(step)
            try:
                verdict = judge.verdict(step, confidence)
            except StorageError as error:
                verdict = {"verdict": "inconclusive", "reason": f"The log cannot be read. {error}"}
            if (line := f"At {step.share:g}%: {_progress(verdict)}") != told:
                tell(told := line)
            if verdict["verdict"] != "inconclusive":
                return None if verdict["verdict"] == "pass" else verdict["reason"]
            if looked >= ends:
                return f"The time limit has passed with no verdict. {verdict['reason']}"
            # Each look reads the whole step, so they grow rarer as it grows long.
            now = time.time()
            pause = min(max(_LEAST_PAUSE_S, 4 * (now - looked), (now - began) / 20), _MOST_PAUSE_S)
            time.sleep(max(min(pause, ends - now), 0))

    def _advance(self, step: Step) -> AliasFile:
        if later := [share for share in self._args.steps if share > step.share]:
            return self._save_from(step, lambda file: file.take_step(step.policy, later[0]))
        return self._save_from(step, AliasFile.end_steps)

    def _go_back(self, step: Step, why: str) -> int:
        def undo(file: AliasFile) -> None:
            file.roll_back()
            if self._is_unproven:  # a server would refuse every config that has it
                file.remove_policy(step.policy)

        tell(f"{step.policy} did not pass at {step.share:g}%, so the alias goes back. {why}")
        file = self._save_from(step, undo)
        put_in_force(self._args, file, max(self._wait_s, _LEAST_WAIT_BACK_S))
        return 1

    def _save_from(self, step: Step, move: Callable[[AliasFile], None]) -> AliasFile:
        """It asks no server, since one that is down must not keep the alias from going back."""

        def unless_moved(file: AliasFile) -> None:
            _check_at(file, step)
            move(file)

        return save(self._args, unless_moved)

    def _check_unmoved(self, step: Step) -> None:
        try:
            _check_at(AliasFile(self._args.config, self._args.alias), step)
        except InputError as error:  # someone may be half way through an edit
            tell(f"warning: {error}")


def _check_at(file: AliasFile, step: Step) -> None:
    if file.step() != step:
        raise _Overtaken(
            f"Something else has moved {file.alias}, to {describe(file.weights())}, so this "
            "promotion stops and leaves it there."
        )


def _progress(verdict: dict[str, Any]) -> str:
    figures = ""
    if verdict.get("difference") is not None:
        bounds = verdict["confidence_interval"]
        figures = (
            f", {verdict['episodes']:,} episodes with {verdict['baseline_episodes']:,}, difference "
            f"{signed(verdict['difference'])}" + f" ({interval(bounds)})" * bool(bounds)
        )
    return f"{verdict['verdict']}{figures}. {verdict['reason']}"
