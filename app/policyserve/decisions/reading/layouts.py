"""Join the rows of modules whose spaces differ, and which therefore cannot share a column."""

import copy
from typing import Any

import pyarrow as pa

from policyserve.decisions.files import COLUMNS, LogFile
from policyserve.decisions.reading.join import JoinedEpisodes
from policyserve.spaces import Space, same_layout


class Layouts:
    def __init__(self) -> None:
        self._spaces: list[Space] = []

    def apart(self, file: LogFile, rows: pa.Table) -> pa.Table:
        """A `reduce` for `joined_parts`. It numbers each column of a space by that space."""
        members = {name for name, of_type in COLUMNS[file.kind].items() if not of_type}
        return rows.rename_columns(
            [
                f"{it}:{self._number(file.origin.space_of(it))}" if it in members else it
                for it in rows.column_names
            ]
        )

    def of(self, episodes: JoinedEpisodes, policy: Any) -> JoinedEpisodes:
        """The same episodes, with the columns of that policy's spaces under their usual names."""
        seen, done = map(self._number, (policy.observation_space, policy.action_space))
        own, columns = copy.copy(episodes), {}
        for column in episodes.table.column_names:
            name, _, number = column.partition(":")
            if not number or int(number) == (seen if name == "observation" else done):
                columns[name] = episodes.table[column]
        own.table = pa.table(columns)
        return own

    def _number(self, space: Space) -> int:
        for number, known in enumerate(self._spaces):
            if known is space or same_layout(known, space):
                return number
        self._spaces.append(space)
        return len(self._spaces) - 1
