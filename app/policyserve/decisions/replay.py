"""`log replay`: what a candidate would have done with the logged observations."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np
from gymnasium.spaces import Box, Discrete

from policyserve import nests, spaces
from policyserve.checkpoints.source_options import (
    SourceKeywords,
    SourceOptions,
    spelling_out_options,
)
from policyserve.decisions.candidates import Answers, Candidate, answer, open_candidate, open_rule
from policyserve.decisions.columns import from_column, plain, plain_rows
from policyserve.decisions.files import DECISIONS, LogFile, LoggedPolicy
from policyserve.decisions.reading.join import JoinedEpisodes, joined_parts
from policyserve.decisions.reading.reader import LogReader, Since, Uri
from policyserve.decisions.reading.where import Where
from policyserve.errors import InputError
from policyserve.nests import Array
from policyserve.process.progress import reporting
from policyserve.rollouts.players.baselines import is_baseline

TOLERANCE = 1e-4

_MOST_SHOWN = 10
_COLUMNS = ("observation", "action", "module_action", "explored", "seed")
_FOR_A_MEMORY = ("prev_reward", "prev_action", "steps_seen")


@spelling_out_options
def log_replay(
    uri: Uri,
    source: Any,
    *,
    policy: str | None = None,
    tolerance: float = TOLERANCE,
    since: Since = None,
    where: Where = None,
    progress: bool = False,
    module_id: str | None = None,
    **options: Unpack[SourceKeywords],
) -> dict[str, Any]:
    """Run a candidate on the observations in a decision log.

    Args:
        source: Whatever `load` takes, a loaded Policy, or a rule as `evaluate` takes it.
        policy: Take only the decisions of this ID. The default is all that have the same spaces.
        tolerance: By how much a continuous action may differ, and still agree.

    Returns:
        `agreement` is the share of the decisions in which it acts as was logged. `differences` and
        `episodes` are those where it differs most.
    """
    if not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise InputError(f"tolerance: expected a number, 0 or more, received {tolerance!r}.")
    with reporting(progress) as report:
        log = LogReader(uri, report, since, where)
        logged = None if policy is None else log.newest(policy, "policy")
        candidate: Candidate
        if is_baseline(source):
            candidate = open_rule(source, logged or _only_kind(log), SourceOptions.of(options))
        else:
            candidate = open_candidate(source, module_id, SourceOptions.of(options))
        if logged and not logged.fits(candidate):
            raise misfit(candidate, logged)

        def takes(origin: LoggedPolicy) -> bool:
            return policy in (None, origin.policy) and origin.fits(candidate)

        def columns(file: LogFile) -> tuple[str, ...]:
            return columns_to_replay(file, takes(file.origin), candidate)

        totals, origins = _Agreement(candidate, tolerance), []
        for episodes in joined_parts(log, columns):
            origins = episodes.origins
            taken = np.array([takes(origin) for origin in origins])[episodes.numbers("origin", 0)]
            totals.offered += int(taken[episodes.decisions].sum() + taken[episodes.unnamed].sum())
            if answers := answer(candidate, episodes, taken):
                totals.add(episodes, answers)
    if origins and not any(map(takes, origins)):
        raise misfit(candidate, origins[0])
    return totals.summary() | {"skipped_files": log.skipped}


def columns_to_replay(file: LogFile, is_taken: bool, candidate: Candidate) -> tuple[str, ...]:
    if file.kind == DECISIONS:
        return (*_COLUMNS, *_FOR_A_MEMORY) if is_taken else ()
    return ("applied_action",) if file.origin.fits(candidate) else ()


def _only_kind(log: LogReader) -> LoggedPolicy:
    origins = [log.newest(policy, "policy") for policy in log.policies()]
    if not origins or not all(origin.fits(origins[0]) for origin in origins):
        raise InputError(
            "policy: a rule takes the spaces of the logged policy, so expected one of "
            f"{log.policies()}, received nothing."
        )
    return origins[0]


class _Agreement:
    def __init__(self, candidate: Any, tolerance: float) -> None:
        self.offered = 0
        self._candidate, self._tolerance = candidate, tolerance
        self._decisions: Counter[str] = Counter()
        self._agreed: Counter[str] = Counter()
        self._differences: list[dict[str, Any]] = []
        self._episodes: list[dict[str, Any]] = []

    def add(self, episodes: JoinedEpisodes, answers: Answers) -> None:
        space = self._candidate.action_space
        done = from_column(episodes.table["action"].take(answers.rows), space)
        differs, sizes = self._compare(done, answers)
        origin = episodes.numbers("origin", 0)[answers.rows]
        for number in np.unique(origin):
            name = episodes.origins[number].policy
            self._decisions[name] += int((origin == number).sum())
            self._agreed[name] += int((~differs[origin == number]).sum())
        worst = [i for i in _largest(np.where(differs, sizes, -np.inf)) if differs[i]]
        self._differences += [self._describe(episodes, answers, i, sizes[i]) for i in worst]
        self._episodes += self._worst_episodes(episodes, answers, differs)
        self._differences = _top(self._differences, "difference")
        self._episodes = _top(self._episodes, "differing")

    def summary(self) -> dict[str, Any]:
        if not (count := self._decisions.total()):
            raise InputError(
                f"The candidate can act on none of the log's {self.offered:,} decisions. One that "
                "remembers, or a rule, needs episode_id and every step from 0; one that tells "
                "agents apart needs their agent_id."
            )
        return {
            "version": self._candidate.version,
            "agreement": self._agreed.total() / count,
            "decisions": count,
            "passed_over": self.offered - count,
            "results": [
                {"policy": name, "decisions": own, "agreement": self._agreed[name] / own}
                for name, own in sorted(self._decisions.items())
            ],
            "differences": self._differences,
            "episodes": self._episodes,
        }

    def _compare(self, done: Any, answers: Answers) -> tuple[Array, Array]:
        """Where they differ, and by how much: for one discrete choice, how much likelier the
        candidate finds its own than the logged one, and otherwise the largest gap in any number.
        """
        space, count = self._candidate.action_space, len(answers.rows)
        differs, sizes = np.zeros(count, bool), np.zeros(count)
        groups = map(nests.leaves, (spaces.structure(space), done, answers.actions))
        for part, theirs, ours in zip(*groups, strict=True):
            gaps = np.abs(theirs.astype(float) - ours).reshape(count, -1).max(axis=1)
            differs |= gaps > (self._tolerance if isinstance(part, Box) else 0)
            sizes = np.maximum(sizes, gaps if isinstance(part, Box) else gaps > 0)
        if isinstance(space, Discrete) and (chances := answers.probabilities) is not None:
            rows = np.arange(count)
            own, logged = (
                chances[rows, (chosen - space.start).clip(0, int(space.n) - 1)]
                for chosen in (answers.actions, done)
            )
            sizes = own - logged
        return differs, sizes

    def _describe(
        self, episodes: JoinedEpisodes, answers: Answers, i: int, size: Any
    ) -> dict[str, Any]:
        row = episodes.table.slice(answers.rows[i], 1)
        origin = episodes.origins[row["origin"][0].as_py()]
        return {
            **{name: row[name][0].as_py() for name in ("episode_id", "step", "agent_id")},
            "time": row["time"][0].as_py().isoformat(timespec="microseconds"),
            "policy": origin.policy,
            "observation": plain_rows(row["observation"], origin.observation_space)[0],
            "action": plain_rows(row["action"], origin.action_space)[0],
            "candidate_action": plain(nests.take(answers.actions, i)),
            "difference": float(size),
        }

    def _worst_episodes(
        self, episodes: JoinedEpisodes, answers: Answers, differs: Array
    ) -> Iterator[dict[str, Any]]:
        ids = episodes.table["episode_id"].take(answers.rows).combine_chunks().dictionary_encode()
        named, codes = np.asarray(ids.is_valid()), np.asarray(ids.indices.drop_null())
        counts, differing = np.bincount(codes), np.bincount(codes, differs[named])
        for code in _largest(differing):
            if differing[code]:
                name = ids.dictionary[code].as_py()
                sizes = {"decisions": int(counts[code]), "differing": int(differing[code])}
                yield {"episode_id": name} | sizes


def _largest(values: Array) -> list[int]:
    return [int(i) for i in np.argsort(-values, kind="stable")[:_MOST_SHOWN]]


def _top(found: list[dict[str, Any]], by: str) -> list[dict[str, Any]]:
    return heapq.nlargest(_MOST_SHOWN, found, key=lambda item: item[by])


def misfit(candidate: Any, origin: LoggedPolicy) -> InputError:
    def described(policy: Any) -> str:
        both = policy.observation_space, policy.action_space
        return " to ".join(map(spaces.shorthand, both))

    return InputError(
        f"source: expected a policy with the spaces of {origin.policy}, {described(origin)}, "
        f"received one from {described(candidate)}."
    )
