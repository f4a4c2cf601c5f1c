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
from policyserve.decisions.candidates import Answers, Candidate, answer
from policyserve.decisions.columns import from_column, plain, plain_rows
from policyserve.decisions.files import LoggedPolicy
from policyserve.decisions.reading.join import JoinedEpisodes, joined_parts
from policyserve.decisions.reading.layouts import Layouts
from policyserve.decisions.reading.reader import LogReader, Since, Uri
from policyserve.decisions.reading.where import Where
from policyserve.decisions.roles import open_candidate, open_rule
from policyserve.errors import InputError
from policyserve.nests import Array
from policyserve.process.progress import reporting
from policyserve.rollouts.players.baselines import is_baseline

TOLERANCE = 1e-4

_MOST_SHOWN = 10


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
        source: Whatever `load` or `load_agents` takes or gives, or a rule as `evaluate` takes it.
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
        source_options = SourceOptions.of(options)
        if is_baseline(source):
            roles = open_rule(source, logged or _only_kind(log), module_id, source_options)
        else:
            roles = open_candidate(source, module_id, source_options)
        if logged and not any(map(roles.fit, logged.each_module())):
            raise roles.misfit(logged)

        def takes(origin: LoggedPolicy) -> bool:
            return policy in (None, origin.policy) and roles.fit(origin)

        totals, layouts, origins = _Agreement(roles.version, tolerance), Layouts(), []
        for episodes in joined_parts(
            log, lambda file: roles.columns(file, takes(file.origin)), layouts.apart
        ):
            origins = episodes.origins
            taken = np.array([takes(origin) for origin in origins])[episodes.numbers("origin", 0)]
            totals.offered += int(taken[episodes.decisions].sum() + taken[episodes.unnamed].sum())
            judged = []
            for module, candidate in roles.candidates.items():
                own = layouts.of(episodes, candidate)
                if answers := answer(candidate, own, taken & roles.rows(module, episodes)):
                    judged.append((answers.rows, totals.add(candidate, own, answers)))
            if judged:
                totals.add_episodes(episodes, *map(np.concatenate, zip(*judged, strict=True)))
    if origins and not any(map(takes, origins)):
        raise roles.misfit(origins[0])
    return totals.summary() | {"skipped_files": log.skipped}


def _only_kind(log: LogReader) -> LoggedPolicy:
    origins = [log.newest(policy, "policy") for policy in log.policies()]
    if not origins or not all(origin.plays_like(origins[0]) for origin in origins):
        raise InputError(
            "policy: a rule takes the spaces of the logged policy, so expected one of "
            f"{log.policies()}, received nothing."
        )
    return origins[0]


class _Agreement:
    def __init__(self, version: str, tolerance: float) -> None:
        self.offered = 0
        self._version, self._tolerance = version, tolerance
        self._decisions: Counter[str] = Counter()
        self._agreed: Counter[str] = Counter()
        self._differences: list[dict[str, Any]] = []
        self._episodes: list[dict[str, Any]] = []

    def add(self, candidate: Candidate, episodes: JoinedEpisodes, answers: Answers) -> Array:
        """Gives where the answers differ."""
        space = candidate.action_space
        done = from_column(episodes.table["action"].take(answers.rows), space)
        differs, sizes = self._compare(space, done, answers)
        origin = episodes.numbers("origin", 0)[answers.rows]
        for number in np.unique(origin):
            name = episodes.origins[number].policy
            self._decisions[name] += int((origin == number).sum())
            self._agreed[name] += int((~differs[origin == number]).sum())
        worst = [i for i in _largest(np.where(differs, sizes, -np.inf)) if differs[i]]
        self._differences += [self._describe(episodes, answers, i, sizes[i]) for i in worst]
        self._differences = _top(self._differences, "difference")
        return differs

    def add_episodes(self, episodes: JoinedEpisodes, rows: Array, differs: Array) -> None:
        self._episodes += self._worst_episodes(episodes, rows, differs)
        self._episodes = _top(self._episodes, "differing")

    def summary(self) -> dict[str, Any]:
        if not (count := self._decisions.total()):
            raise InputError(
                f"The candidate can act on none of the log's {self.offered:,} decisions. One that "
                "remembers, or a rule, needs episode_id and every step from 0; one that tells "
                "agents apart needs their agent_id."
            )
        return {
            "version": self._version,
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

    def _compare(self, space: spaces.Space, done: Any, answers: Answers) -> tuple[Array, Array]:
        """Where they differ, and by how much: for one discrete choice, how much likelier the
        candidate finds its own than the logged one, and otherwise the largest gap in any number.
        """
        count = len(answers.rows)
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
        self, episodes: JoinedEpisodes, rows: Array, differs: Array
    ) -> Iterator[dict[str, Any]]:
        ids = episodes.table["episode_id"].take(rows).combine_chunks().dictionary_encode()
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
