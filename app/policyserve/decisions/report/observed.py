"""Gather a log's observations by tag and time, and say which of them drifted."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyserve import spaces
from policyserve.decisions.columns import from_column
from policyserve.decisions.comparing.plays import MOST_GROUPS, numbered
from policyserve.decisions.fields import Moments, fields_of, values_of
from policyserve.decisions.files import DECISIONS, LogFile, LoggedPolicy
from policyserve.decisions.reading.join import JoinedEpisodes
from policyserve.decisions.reading.where import look_up
from policyserve.decisions.report.buckets import Buckets
from policyserve.decisions.report.drift import Finding, find_drift
from policyserve.decisions.report.times import iso
from policyserve.decisions.report.windows import Windows, summed
from policyserve.jobs.report.wording import listed
from policyserve.nests import Array

_VALUES = "field_values"
_MOST_TAGS = 8
_LARGEST = 1e100
"""Its square is still a number."""
_NUMBERS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Drift:
    item: dict[str, Any]
    """As `log_report` gives it."""
    windows: Windows
    finding: Finding


def wanted_columns(file: LogFile) -> tuple[str, ...]:
    return ("observation", "intervention") if file.kind == DECISIONS else ()


def with_values(file: LogFile, rows: pa.Table) -> pa.Table:
    """Observations give way to their fields, which are small, and of one type for every space."""
    if file.kind != DECISIONS:
        return rows
    space = file.origin.observation_space
    fields, most = fields_of(space), np.float64(_LARGEST)
    values = np.empty((0, len(fields)))
    if len(rows) and fields:
        values = values_of(from_column(rows["observation"], space), fields)
    offsets = np.arange(len(rows) + 1) * len(fields)
    lists = pa.LargeListArray.from_arrays(offsets, np.nan_to_num(values.clip(-most, most)).ravel())
    return rows.drop_columns("observation").append_column(_VALUES, lists)


class Observed:
    """Policies with one observation space are watched together, since they share their sensors.

    The modules of a team are watched apart, since each has its own agents and its own filter.
    """

    def __init__(self, by: str | None) -> None:
        self._by = by
        self._spaces: list[_OfOneSpace] = []

    def add(self, episodes: JoinedEpisodes) -> None:
        rows = np.concatenate([episodes.decisions, episodes.unnamed])
        rows = rows[np.asarray(episodes.table["refusal"].is_null())[rows]]
        origins = episodes.numbers("origin", 0)[rows]
        numbers: dict[_OfOneSpace, list[int]] = defaultdict(list)
        for number in np.unique(origins).tolist():
            numbers[self._of(episodes.origins[number])].append(number)
        for space, its in numbers.items():
            space.add(episodes, rows[np.isin(origins, its)])

    def drift(self) -> tuple[list[Drift], list[str]]:
        """With notes on what could not be told."""
        found = [space.drift() for space in self._spaces]
        drift = sorted((it for its, _ in found for it in its), key=lambda it: it.finding.since)
        notes = []
        for space, (_, its) in zip(self._spaces, found, strict=True):
            names = listed(sorted({origin.policy for origin in space.filters}))
            names += f", module {space.module_id}" if space.module_id else ""
            notes += [f"Of {names}: {it}" if len(found) > 1 else it for it in its]
        return drift, notes

    def _of(self, origin: LoggedPolicy) -> "_OfOneSpace":
        ours = origin.observation_space
        alike = (it for it in self._spaces if it.module_id == origin.module_id)
        found = next((it for it in alike if spaces.same_layout(it.space, ours)), None)
        if found is None:
            self._spaces.append(found := _OfOneSpace(ours, origin.module_id, self._by))
        found.filters[origin] = origin.moments or found.filters.get(origin, {})
        return found


class _ByOneTag:
    def __init__(self) -> None:
        self.buckets = Buckets()
        self.numbers: dict[str | None, int] = {None: 0}


class _OfOneSpace:
    def __init__(self, space: spaces.Space, module_id: str | None, by: str | None) -> None:
        self.module_id = module_id
        self.space, self._by, self._fields = space, by, fields_of(space)
        self.filters: dict[LoggedPolicy, Moments] = {}
        self._tags: dict[str | None, _ByOneTag] = {by: _ByOneTag()}
        """Under None, all the traffic is one group."""
        self._too_varied: set[str | None] = set()

    def add(self, episodes: JoinedEpisodes, rows: Array) -> None:
        times, steps = (
            np.asarray(episodes.table["time"]).view(np.int64),
            episodes.numbers("step", -1),
        )
        size = 1 + _NUMBERS_AT_ONCE // max(len(self._fields), 1)
        for start in range(0, len(rows) if self._fields else 0, size):
            some = rows[start : start + size]
            flat = episodes.table[_VALUES].take(some).combine_chunks().flatten()
            values, tags = np.asarray(flat).reshape(len(some), -1), episodes.tags(some)
            sums = summed(values, steps[some] == 0)
            for name in () if self._by else sorted(pc.unique(tags.keys).to_pylist()):
                if len(self._tags) <= _MOST_TAGS and name not in self._too_varied:
                    self._tags.setdefault(name, _ByOneTag())
            for name, it in list(self._tags.items()):
                texts = look_up(tags, name) if name else pa.nulls(len(some), pa.string())
                groups = numbered(texts, it.numbers)
                if len(it.numbers) > MOST_GROUPS + 1:
                    self._too_varied.add(name)
                    del self._tags[name]
                else:
                    it.buckets.add(groups, times[some], sums, values)

    def drift(self) -> tuple[list[Drift], list[str]]:
        """Of the tags that show a field's drift, the one that narrows it down most is named."""
        moments = {name: both for it in self.filters.values() for name, both in it.items()}
        best: dict[int, tuple[float, list[Drift]]] = {}
        everything: list[Windows] = []
        compared = False
        for name, tag in sorted(self._tags.items(), key=lambda it: it[0] is None):
            # All the traffic also changes when a site joins it, so a tag has the say if it can.
            if tag.buckets.cells is None or (name is None and compared):
                continue
            cells, width, texts = tag.buckets.cells, tag.buckets.width, list(tag.numbers)
            groups = {number: Windows(it, width) for number, it in cells.by_group()}
            everything += groups.values()
            compared |= 2 * sum(len(it) > 3 for it in groups.values()) > len(groups)
            by_field = defaultdict(list)
            for it in find_drift(groups, self._fields, moments):
                tags = {name: texts[it.group]} if it.group else {}
                by_field[it.column].append(Drift(self._item(it, tags), groups[it.group], it))
            for column, its in by_field.items():
                traffic = sum(it.windows.counts.sum() for it in its)
                if column not in best or traffic < best[column][0]:
                    best[column] = traffic, its
        notes = [
            f"The tag {name} has more than {MOST_GROUPS:,} values, so drift is not sought by it."
            for name in sorted(map(str, self._too_varied))
        ]
        if not any(len(it) > 1 for it in everything):
            notes.append("There are too few decisions to hold their observations against a past.")
        elif any(it.is_part_of_a_day for it in everything):
            notes.append(
                "With less than two days of decisions, a change that most sites share cannot be "
                "told from the time of day, and is not reported as drift."
            )
        return [it for _, its in best.values() for it in its], notes

    def _item(self, finding: Finding, tags: dict[Any, Any]) -> dict[str, Any]:
        name = self._fields[finding.column].name
        return {
            "field": f"{self.module_id}.{name}" if self.module_id else name,
            "tags": tags,
            "kind": finding.kind,
            "since": iso(finding.since),
            "until": finding.until and iso(finding.until),
            "value": finding.found,
            "usual": finding.usual,
            "reference": finding.reference,
        }
