"""The decision log's verdict on one step of a promotion.

A step is judged only on the episodes that the alias shared out during it. Earlier ones would pass
every later step at once, and a test rig that calls by ID says nothing of the alias's callers.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from policyserve.decisions.comparing.criteria import Criteria
from policyserve.decisions.comparing.plays import Plays
from policyserve.decisions.reading.reader import LogReader, Since
from policyserve.errors import InputError
from policyserve.jobs.report.statistics import shared_confidence
from policyserve.serving.promotion.alias_file import AliasFile
from policyserve.serving.promotion.step import Step
from policyserve.storage import Location, is_uri
from policyserve.wire.splits import read_split

_RECENT = timedelta(days=7)
_EPISODES_TO_NAME_ALL = 50


def step_confidence(steps: Sequence[float]) -> float:
    """Any judged step could fail a sound policy, so they share the 5%.

    At 100% the baseline no longer plays, and a comparison with its past would measure drift.
    """
    return shared_confidence(sum(share < 100 for share in steps))


class Judge:
    def __init__(
        self, file: AliasFile, policy_id: str, baseline: str, criteria: Criteria, log: str | None
    ) -> None:
        self.baseline = baseline
        self._alias, self._criteria, self._names_appear = file.alias, criteria, False
        self._log = _shared_log(file, policy_id, baseline) if log is None else log
        self._beside = Path(file.path).expanduser().parent
        Location.parse(self._log)

    def check_names(self) -> None:
        """Before anything changes, if the log has recent episodes to tell by."""
        if self._criteria.by or self._criteria.limits:
            with self._plays(_RECENT) as plays:
                if plays and _whole(plays):
                    self._check_names(plays)

    def verdict(self, step: Step, confidence: float) -> dict[str, Any]:
        def is_of_step(text: str | None) -> bool:
            split = read_split(text) if text else None
            share = split.shares.get(step.policy, 0) if split and split.alias == self._alias else 0
            return math.isclose(100 * share, step.share, rel_tol=1e-4)

        with self._plays(step.since) as plays:
            if plays is None:
                reason = f"{self._place()} has no episode of {self.baseline} from this step yet."
                return {"verdict": "inconclusive", "reason": reason}
            [comparison] = plays.compare([step.policy], is_of_step)
            verdict = comparison.verdict(confidence)
            if verdict["verdict"] == "pass" or _whole(plays) >= _EPISODES_TO_NAME_ALL:
                self._check_names(plays)
        if verdict["verdict"] == "inconclusive" and verdict["difference"] is None:
            verdict["reason"] = f"{self._alias} has yet to give both of them whole episodes."
        return verdict

    def _check_names(self, plays: Plays) -> None:
        """Once is enough: a rare event need not occur in every step."""
        if not self._names_appear:
            plays.check_names()
            self._names_appear = True

    @contextmanager
    def _plays(self, since: Since) -> Iterator[Plays | None]:
        """None while the log has nothing of the baseline."""
        try:
            log = LogReader(self._place(), lambda *progress: None, since)
            baseline = log.newest(self.baseline, "baseline")
        except InputError:
            yield None
            return
        with closing(Plays(baseline, self._criteria)) as plays:
            plays.read(log)
            yield plays

    def _place(self) -> str:
        """A relative path starts where the server runs, which is often beside its config."""
        is_here = is_uri(self._log) or os.path.exists(self._log)
        return self._log if is_here else str(self._beside / os.path.expanduser(self._log))


def _shared_log(file: AliasFile, policy_id: str, baseline: str) -> str:
    policies = file.policies()
    log = policies[baseline].log
    if log is None or policies[policy_id].log != log:
        raise InputError(
            f"--steps judges {policy_id} and {baseline} by their decision log, and {file.path} "
            "does not give both the same `log`. Set it in their args. If the server was started "
            "with --log, pass that here too."
        )
    return log


def _whole(plays: Plays) -> int:
    return sum(it.returns.count for it in plays.policies.values())
