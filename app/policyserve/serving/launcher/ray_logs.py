"""Our own records among those that replicas write."""

import json
from pathlib import Path

_FIELDS = ("asctime", "event", "request_id", "path", "status", "code", "exception", "stack")


class LogFollower:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets = {path: path.stat().st_size for path in folder.glob("replica_*.log")}

    def new_lines(self) -> list[str]:
        lines = []
        for path in self._folder.glob("replica_*.log"):
            try:
                size, offset = path.stat().st_size, self._offsets.get(path, 0)
                if size == offset:
                    continue
                with path.open("rb") as file:
                    file.seek(offset if size > offset else 0)  # it shrinks when it is rotated
                    whole, _, unfinished = file.read().rpartition(b"\n")
                    self._offsets[path] = file.tell() - len(unfinished)
            except OSError:
                continue
            lines += [line for line in whole.splitlines() if b'"event": "request_failed"' in line]
        return [_shortened(line.decode(errors="replace")) for line in lines]


def _shortened(line: str) -> str:
    try:
        record = json.loads(line)
    except ValueError:
        return line
    return json.dumps({field: record[field] for field in _FIELDS if field in record})
