"""Episodes that were played through `act_agents`, whose `step` counts the env's steps.

Agents take turns, join and leave, so only all of them together show that no step is missing. They
also share one refusal, one choice of an alias and one set of tags.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyserve.decisions.files import NO_AGENTS, LoggedPolicy
from policyserve.decisions.reading.runs import changes, places_in_runs
from policyserve.nests import Array

_OF_ONE_AGENT = ("agent_id", "module_id", "terminated", "truncated")


def team_rows(table: pa.Table, ids: Array, parts: Array, is_decision: Array, named: Array) -> Array:
    """`ids` numbers each row's episode, and `parts` each agent's part in an episode."""
    by_team = named & is_decision & np.asarray(table["module_id"].is_valid())
    if not by_team.any():
        return np.flatnonzero(by_team)
    called_alone = np.isin(parts, parts[is_decision]) & ~np.isin(parts, parts[by_team])
    return np.flatnonzero(named & np.isin(ids, ids[by_team]) & ~called_alone)


def as_one_agent(rows: pa.Table, origins: list[LoggedPolicy]) -> pa.Table:
    """Those rows as if one module had decided each env step, in an episode that has no end."""
    columns = {name: rows[name] for name in rows.column_names}
    columns |= {name: pa.nulls(len(rows), rows[name].type) for name in _OF_ONE_AGENT}
    # Agents earn different amounts at one step, which is no conflict.
    columns["reward"] = pc.if_else(rows["reward"].is_valid(), 0.0, rows["reward"])
    columns["origin"] = pa.array(whole_policies(origins)).take(rows["origin"])
    columns["refusal"] = pc.if_else(pc.equal(rows["refusal"], NO_AGENTS), None, rows["refusal"])
    return pa.table(columns)


def whole_policies(origins: list[LoggedPolicy]) -> Array:
    """For each origin, the place of the first that is of the same policy and version."""
    names = [(it.policy, it.version) for it in origins]
    return np.array([names.index(name) for name in names])


def steps_lost_before(rows: pa.Table, ids: Array) -> Array:
    """For each decision among the rows of `as_one_agent`, the earlier env steps that have none."""
    steps, lost = np.asarray(rows["step"]), np.zeros(len(rows), np.int64)
    decided = np.flatnonzero(pc.and_(rows["reward"].is_null(), rows["refusal"].is_null()))
    decided = decided[np.lexsort((steps[decided], ids[decided]))]
    is_new = changes(ids[decided]) | changes(steps[decided])
    lost[decided] = steps[decided] - places_in_runs(ids[decided][is_new])[is_new.cumsum() - 1]
    return lost
