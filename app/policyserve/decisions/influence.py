"""Which fields moved a decision most: each is put at its usual value in turn."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyserve import nests
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.decisions import candidates
from policyserve.decisions.candidates import Answers, Candidate
from policyserve.decisions.columns import array_sizes, from_column, plain, to_column
from policyserve.decisions.fields import Field, fields_of
from policyserve.decisions.files import DECISIONS, LogFile, LoggedPolicy
from policyserve.decisions.reading.join import JoinedEpisodes, joined_parts
from policyserve.decisions.reading.layouts import Layouts
from policyserve.decisions.reading.reader import LogReader
from policyserve.decisions.replay import TOLERANCE
from policyserve.decisions.roles import open_candidate, open_rule
from policyserve.errors import InputError
from policyserve.nests import Array, Nest
from policyserve.rollouts.players.baselines import is_baseline
from policyserve.spaces import MASK_KEY

Row = dict[str, Any]

_SAMPLE_ROWS, _SAMPLE_NUMBERS = 4096, 2**22
_BYTES_AT_ONCE = 2**25


def influences(
    log: LogReader,
    shown: JoinedEpisodes,
    step: int,
    source: Any,
    module_id: str | None,
    options: SourceOptions,
) -> list[Row]:
    """One for each agent that got an action at that step of the episode that is `shown`."""
    if not len(rows := shown.decisions[shown.env_step == step]):
        raise InputError(f"step: no action was given at step {step}, so there is no decision.")
    origins = [shown.origins[number] for number in shown.numbers("origin", 0)[rows]]
    if is_baseline(source):
        roles = open_rule(source, origins[0], module_id, options)
    else:
        roles = open_candidate(source, module_id, options)
    if not (samples := {it: _Sample(it) for it in origins if roles.fit(it)}):
        raise roles.misfit(origins[0])
    layouts, episode_id = Layouts(), shown.table["episode_id"][0]

    def reduce(file: LogFile, rows: pa.Table) -> pa.Table:
        if file.kind == DECISIONS and "observation" in rows.column_names:
            for origin, sample in samples.items():
                if origin.fits(file.origin) and file.origin.module_id in (None, origin.module_id):
                    sample.add(rows["observation"])
        return layouts.apart(file, rows.filter(pc.field("episode_id") == episode_id))

    found = []
    # Every file has been read, and so sampled, before the first part comes.
    for episodes in joined_parts(log, lambda it: roles.columns(it, roles.fit(it.origin)), reduce):
        numbers = episodes.numbers("origin", 0)[episodes.decisions]
        for module, candidate in roles.candidates.items():
            own = layouts.of(episodes, candidate)
            plays = roles.rows(module, episodes)[episodes.decisions]
            for place in np.flatnonzero(plays & (episodes.env_step == step)).tolist():
                usual = samples[episodes.origins[numbers[place]]].usual()
                found.append(_of_decision(candidate, own, place, usual))
    if not (explained := [it for it in found if it]):
        raise InputError(
            f"The source cannot act at step {step}. One that remembers, or a rule, needs every "
            "step from 0; one that tells agents apart needs their agent_id."
        )
    return explained


class _Sample:
    """Of all the log's observations in one space, each as likely to be kept as any other."""

    def __init__(self, origin: LoggedPolicy) -> None:
        self._origin, self._rng = origin, np.random.default_rng(0)
        numbers = sum(array_sizes(origin.observation_space))
        self._size = min(_SAMPLE_ROWS, 1 + _SAMPLE_NUMBERS // numbers)
        self._draws: Array = np.empty(0)
        self._kept: list[Nest] = []

    def add(self, column: pa.ChunkedArray) -> None:
        draws = self._rng.random(len(column))
        rows = np.argsort(draws)[: self._size]
        if len(self._draws) == self._size:
            rows = rows[draws[rows] < self._draws[-1]]
        if len(rows):
            new = from_column(column.take(rows), self._origin.observation_space)
            draws = np.concatenate([self._draws, draws[rows]])
            order = np.argsort(draws)[: self._size]
            self._draws = draws[order]
            self._kept = [nests.take(nests.concatenate([*self._kept, new]), order)]

    def usual(self) -> list[Array]:
        """Each leaf, flat: the filter's mean, or else the median, or the most common choice."""
        leaves = [it.reshape(len(it), -1) for it in nests.leaves(self._kept[0])]
        usual = [np.sort(it, axis=0)[len(it) // 2] for it in leaves]
        moments = self._origin.moments or {}
        for name, leaf, place, is_quantity in fields_of(self._origin.observation_space):
            if place is None:
                continue
            choices, counts = np.unique(leaves[leaf][:, place], return_counts=True)
            if not is_quantity or set(choices.tolist()) <= {0, 1}:
                usual[leaf][place] = choices[counts.argmax()]
            elif name in moments and usual[leaf].dtype.kind == "f":
                usual[leaf][place] = moments[name][0]
        return usual


def _of_decision(
    candidate: Candidate, episodes: JoinedEpisodes, place: int, usual: list[Array]
) -> Row | None:
    row, space = episodes.decisions[place], candidate.observation_space
    decision = episodes.table.slice(row, 1)
    seen = from_column(decision["observation"], space)
    # An action mask says what is allowed, and is no reason for a choice.
    fields = [it for it in fields_of(space) if f".{MASK_KEY}" not in it.name]
    variants = [seen, *(_at_usual(seen, field, usual) for field in fields)]
    before = np.flatnonzero(episodes.episode[:place] == episodes.episode[place])
    table = _alone(episodes, before if candidate.memory is not None else before[:0], place)
    size = 1 + _BYTES_AT_ONCE // table.nbytes
    parts = [
        _answers(candidate, episodes, table, variants[start : start + size])
        for start in range(0, len(variants), size)
    ]
    if not all(parts):
        return None
    actions = nests.concatenate([it.actions for it in parts if it])
    chances = [it.probabilities for it in parts if it and it.probabilities is not None]
    differences = _differences(nests.concatenate(chances) if chances else actions)
    logged = from_column(decision["action"], candidate.action_space)
    both = nests.concatenate([logged, nests.take(actions, slice(1))])
    items = [
        {
            "field": field.name,
            "value": _value(seen, field),
            "usual": _value(variants[number], field),
            "action": plain(nests.take(actions, number)),
            "difference": float(differences[number]),
        }
        for number, field in enumerate(fields, 1)
    ]
    return {
        "agent_id": decision["agent_id"][0].as_py(),
        "version": candidate.version,
        "action": plain(nests.take(actions, 0)),
        "agrees": bool(_differences(both)[1] <= TOLERANCE),
        "fields": sorted(items, key=lambda it: -it["difference"]),
    }


def _alone(episodes: JoinedEpisodes, past: Array, place: int) -> pa.Table:
    """Those decisions and the past's rewards, as if the agent had been played through `act`."""
    rewarded = past[episodes.rewards[past] >= 0]
    rows = [episodes.decisions[past], episodes.rewards[rewarded], episodes.decisions[[place]]]
    table = episodes.table.take(np.concatenate(rows))
    earned = [None] * len(past) + episodes.earned[rewarded].tolist() + [None]
    own = {
        "step": pa.array(episodes.step[np.concatenate([past, rewarded, [place]])]),
        "reward": pa.array(earned, pa.float64()),
        "module_id": pa.nulls(len(table), pa.string()),
    }
    return pa.table({name: own.get(name, table[name]) for name in table.column_names})


def _answers(
    candidate: Candidate, episodes: JoinedEpisodes, table: pa.Table, variants: list[Nest]
) -> Answers | None:
    """Each variant is the last row's observation in an episode of its own, with the same past."""
    count, length = len(variants), len(table)
    rows, lasts = np.tile(np.arange(length), count), np.arange(1, count + 1) * length - 1
    logged = table["observation"].combine_chunks()
    seen = pa.concat_arrays([logged, to_column(nests.concatenate(variants)).cast(logged.type)])
    places = rows.copy()
    places[lasts] = length + np.arange(count)
    ids = pa.array(np.repeat(np.arange(count), length)).cast(pa.string())
    copies = table.drop_columns(["episode_id", "observation"]).take(rows)
    copies = copies.append_column("episode_id", ids).append_column("observation", seen.take(places))
    # One seed for all, so that no difference is the luck of a draw.
    seeds = copies["seed"].fill_null(0)
    copies = copies.drop_columns("seed").append_column("seed", seeds)
    explored = candidates.explored(table)[rows]
    copies = copies.drop_columns("explored").append_column("explored", pa.array(explored))
    joined = JoinedEpisodes(copies, episodes.origins)
    answers = candidates.answer(candidate, joined, np.asarray(copies["observation"].is_valid()))
    if answers is None or not np.isin(lasts, answers.rows).all():
        return None
    order = np.argsort(answers.rows)
    chosen = order[np.searchsorted(answers.rows, lasts, sorter=order)]
    chances = None if answers.probabilities is None else nests.take(answers.probabilities, chosen)
    return Answers(lasts, nests.take(answers.actions, chosen), chances)


def _at_usual(seen: Nest, field: Field, usual: list[Array]) -> Nest:
    leaves = [leaf.copy() for leaf in nests.leaves(seen)]
    where = slice(None) if field.place is None else field.place
    leaves[field.leaf].reshape(-1)[where] = usual[field.leaf][where]
    return nests.rebuild(seen, leaves)


def _value(observation: Nest, field: Field) -> Any:
    flat = nests.leaves(observation)[field.leaf].reshape(-1)
    return float(flat.mean(dtype=float)) if field.place is None else flat[field.place].item()


def _differences(rows: Nest) -> Array:
    """The largest gap in any number, between each row and the first."""
    flat = [leaf.reshape(len(leaf), -1).astype(float) for leaf in nests.leaves(rows)]
    return np.asarray(np.max([np.abs(it - it[0]).max(axis=1) for it in flat], axis=0))
