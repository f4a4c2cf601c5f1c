"""What a trial folder holds: its checkpoints, and the metrics reported with each.

Tune's own records name paths on the training machine, so only the folder itself is read.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from policyserve.checkpoints.pickles.state_files import find_state, read_state
from policyserve.errors import CheckpointError
from policyserve.storage import Location

Report = dict[str, Any]
"""One iteration's metrics, under names such as `env_runners/episode_return_mean`."""

_CHECKPOINT_NAME = re.compile(r"checkpoint_(\d+)")
_PARALLEL_READS = 16


@dataclass(frozen=True)
class SavedCheckpoint:
    location: Location
    iteration: int | None
    report: Report


@dataclass(frozen=True)
class Trial:
    location: Location
    failed: bool
    checkpoints: list[SavedCheckpoint]
    """Oldest first."""


def find_trials(location: Location) -> list[Location]:
    """The folder itself if it is a trial, the trials in it if it is an experiment, else none."""
    if _is_trial(location):
        return [location]
    folders = location.folders()
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        return [f for f, found in zip(folders, pool.map(_is_trial, folders), strict=True) if found]


def read_trials(locations: list[Location]) -> list[Trial]:
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        return [_read_trial(location, pool) for location in locations]


def _is_trial(location: Location) -> bool:
    names = {file.name for file in location.files()}
    return bool(names & {"result.json", "progress.csv"} or _checkpoint_folders(location))


def _checkpoint_folders(trial: Location) -> list[Location]:
    folders = [folder for folder in trial.folders() if _CHECKPOINT_NAME.fullmatch(folder.name)]
    return sorted(folders, key=lambda folder: int(folder.name.partition("_")[2]))


def _read_trial(location: Location, pool: ThreadPoolExecutor) -> Trial:
    reports = _read_reports(location)
    folders = _checkpoint_folders(location)
    kept = [f for f, found in zip(folders, pool.map(_has_content, folders), strict=True) if found]
    # Only a training function's reports name their checkpoint.
    named = {str(report.get("checkpoint_dir_name")): report for report in reports}
    unnamed = [folder for folder in kept if folder.name not in named]
    iterations = dict(zip(unnamed, pool.map(_saved_iteration, unnamed), strict=True))
    by_iteration: dict[int | None, list[Report]] = {}
    for report in reports:
        by_iteration.setdefault(_iteration(report), []).append(report)
    by_iteration.pop(None, None)

    # A restore or PBT repeats iterations: the last checkpoint of one goes with its last report.
    to_come = Counter(iterations.values())
    checkpoints = []
    for folder in kept:
        if folder.name in named:
            report = named[folder.name]
            checkpoints.append(SavedCheckpoint(folder, _iteration(report), report))
            continue
        iteration = iterations[folder]
        report = by_iteration.get(iteration, [{}])[-to_come[iteration] :][0]
        to_come[iteration] -= 1
        checkpoints.append(SavedCheckpoint(folder, iteration, report))

    # A trial that Tune restarted and brought to its end keeps the error file of the first try.
    finished = bool(reports) and reports[-1].get("done") in (True, "True")
    return Trial(location, not finished and (location / "error.txt").is_file(), checkpoints)


def _has_content(folder: Location) -> bool:
    """Deleting a checkpoint can leave its folder, with Tune's hidden marker in it."""
    return bool(folder.folders()) or any(not f.name.startswith(".") for f in folder.files())


def _saved_iteration(folder: Location) -> int | None:
    """Folder numbers count checkpoints from Ray 2.7 on, so the iteration is read from inside."""
    records = [(it, "iteration") for it in folder.files() if it.name.endswith(".tune_metadata")]
    if state := find_state(folder, "algorithm_state"):
        records.append((state, "training_iteration"))
    for file, key in records:
        try:
            record = read_state(file)
        except CheckpointError:
            continue
        if isinstance(record, dict) and isinstance(record.get(key), int):
            return int(record[key])
    return None


def _iteration(report: Report) -> int | None:
    iteration = report.get("training_iteration")
    return int(iteration) if isinstance(iteration, int | float) and iteration % 1 == 0 else None


def _read_reports(trial: Location) -> list[Report]:
    """Tune logs each report twice, so the second log makes up for one that was cut short."""
    reports = []
    if (file := trial / "result.json").is_file():
        reports = [dict(_flatten(row)) for row in _json_lines(file.read_bytes())]
    if (file := trial / "progress.csv").is_file():
        logged = set(map(_iteration, reports))
        reports += [row for row in _csv_rows(file.read_bytes()) if _iteration(row) not in logged]
    return reports


def _csv_rows(data: bytes) -> list[Report]:
    try:
        rows = list(csv.DictReader(io.StringIO(data.decode(errors="replace"), newline="")))
    except csv.Error:
        return []
    whole = [row for row in rows if None not in row.values()]
    return [{name: _number(cell) for name, cell in row.items() if name} for row in whole]


def _json_lines(data: bytes) -> Iterator[dict[str, Any]]:
    for line in data.splitlines():
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):  # a run that was killed leaves half a line
            continue
        if isinstance(row, dict):
            row.pop("config", None)
            yield row


def _flatten(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}/")
        elif not isinstance(value, list):
            yield prefix + key, value


def _number(cell: Any) -> Any:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return cell
