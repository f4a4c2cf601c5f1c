"""`log show`: what happened in one episode."""

from typing import Any, Unpack

import pyarrow as pa
import pyarrow.compute as pc

from policyserve.checkpoints.source_options import (
    SourceKeywords,
    SourceOptions,
    spelling_out_options,
)
from policyserve.decisions.columns import plain_rows
from policyserve.decisions.files import COLUMNS, DECISIONS, OUTCOME, REWARDS, LogFile, LoggedPolicy
from policyserve.decisions.influence import influences
from policyserve.decisions.reading.join import FAULTS, JOIN_COLUMNS, WHOLE, Events, JoinedEpisodes
from policyserve.decisions.reading.reader import LogReader, Since, Uri
from policyserve.decisions.reading.where import Where
from policyserve.errors import InputError
from policyserve.jobs.settings import check_whole
from policyserve.process.progress import reporting
from policyserve.wire.step_keys import check_id

Row = dict[str, Any]

_REPORTED = [*OUTCOME, "info", "applied_action"]
_NOTHING = dict.fromkeys([*COLUMNS[DECISIONS], "refusal", *_REPORTED, "final_observation"])


@spelling_out_options
def log_show(
    uri: Uri,
    episode: str,
    *,
    step: int | None = None,
    source: Any = None,
    since: Since = None,
    where: Where = None,
    progress: bool = False,
    module_id: str | None = None,
    **options: Unpack[SourceKeywords],
) -> Row:
    """One episode of a decision log.

    Args:
        step: Give only this step.
        source: A policy or a rule, as `log_replay` takes it. `influences` then says which fields
            moved its decision at that step most.

    Returns:
        `steps` has each step's decision, last refusal and reward, with None for what the log lacks.
        `return` sums the rewards. `left_out` says why datasets and comparisons pass over the
        episode, if they do. An array of 4,096 numbers or more is NumPy's, and any other is lists.
    """
    check_id(episode, "episode")
    if step is not None:
        check_whole("step", step, 0, 2**63 - 1)
    elif source is not None:
        raise InputError("--source needs --step, the step whose decision it is to explain.")
    source_options = SourceOptions.of(options)
    events, tables = Events(), []
    rows: list[Row] = []

    def read(file: LogFile) -> tuple[LoggedPolicy, pa.Table, list[Row]] | None:
        ours = pc.equal(file.read(["episode_id"])["episode_id"], episode)
        if not pc.any(ours).as_py():
            return None
        table = log.recent(file.read(COLUMNS[file.kind]).filter(ours))
        if not len(table):
            return None
        keys = table.select([name for name in JOIN_COLUMNS if name in table.column_names])
        return file.origin, keys, _plain(table, file)

    with reporting(progress) as report:
        log = LogReader(uri, report, since, where)
        for origin, keys, found in log.each(read):
            tables.append(events.table(origin, keys))
            rows += found
    if not rows:
        raise InputError(f"episode: {log.root} has no step of an episode with the ID {episode!r}.")
    table = pa.concat_tables(tables, promote_options="default")
    joined = JoinedEpisodes(table, events.origins, where=log.where)
    if log.where and joined.is_empty:
        raise InputError(f"where: the episode {episode!r} does not have {log.where}.")
    faults = [list(FAULTS)[fault] for fault in sorted(joined.fault) if fault != WHOLE]
    shown = {
        "episode_id": episode,
        "steps": (steps := _steps(rows)),
        "return": float(joined.total.sum()),
        "left_out": "missing_step" if len(joined.unnamed) else next(iter(faults), None),
    }
    if step is not None:
        shown |= {"step": step, "steps": _only(steps, step)}
    if step is not None and source is not None:
        with reporting(progress) as log.report:
            shown["influences"] = influences(log, joined, step, source, module_id, source_options)
    return shown | {"skipped_files": log.skipped}


def _only(steps: list[Row], step: int) -> list[Row]:
    if found := [it for it in steps if it["step"] == step]:
        return found
    numbers = [it["step"] for it in steps if it["step"] is not None]
    those = f" Its steps run from {numbers[0]} to {numbers[-1]}." if numbers else ""
    raise InputError(f"step: the log has no step {step} of that episode.{those}")


def _plain(table: pa.Table, file: LogFile) -> list[Row]:
    columns = {}
    for name, of_type in COLUMNS[file.kind].items():
        space = file.origin.space_of(name)
        columns[name] = table[name].to_pylist() if of_type else plain_rows(table[name], space)
    for name in columns.keys() & {"tags", "info"}:
        columns[name] = [pairs and dict(pairs) for pairs in columns[name]]
    columns["time"] = [time.isoformat(timespec="microseconds") for time in columns["time"]]
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True), kind=file.kind) for row in rows]


def _steps(rows: list[Row]) -> list[Row]:
    steps: dict[Any, Row] = {}
    for place, row in enumerate(sorted(rows, key=lambda row: row["time"])):
        key = {name: row[name] for name in ("step", "agent_id", "episode_id")}
        name = place if row["step"] is None else (row["step"], row["agent_id"])
        step = steps.setdefault(name, key | _NOTHING | key | {"tries": 0})
        if row.pop("kind") != REWARDS:
            if "refusal" in row and step["action"] is not None:
                row = {"refusal": row["refusal"]}
            step |= row | {"tries": step["tries"] + 1}
        elif step["final_observation"] is None:
            step |= {name: row[name] for name in _REPORTED}
            step["final_observation"] = row["observation"]
    named = sorted(
        (it for it in steps.values() if it["step"] is not None),
        key=lambda it: (it["step"], it["agent_id"] or ""),
    )
    return named + [it for it in steps.values() if it["step"] is None]
