"""Our own records among those that replicas write."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from policyserve.decisions import rescue

_FIELDS = ("asctime", "event", "request_id", "path", "status", "code", "exception", "stack")
_NOTICE = "fast lane"  # a replica says once that it has none


class LogFollower:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}
        self._notices = [line for line in self._read() if '"event": "note"' in line]

    def new_lines(self) -> list[str]:
        notices, self._notices = self._notices, []
        return [_shortened(line) for line in notices + self._read()]

    def _read(self) -> list[str]:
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
            lines += whole.decode(errors="replace").split("\n")
        for line in lines:
            if f'"event": "{rescue.EVENT}"' in line:
                _say_again(line)
        return [line for line in lines if '"event": "request_failed"' in line or _NOTICE in line]


def _say_again(line: str) -> None:
    """What a replica says of its decision log is said here too, however much else there is."""
    with suppress(ValueError, LookupError):
        record = json.loads(line)
        level = logging.getLevelNamesMapping()[record["levelname"]]
        rescue.logger.log(level, "%s", record["message"])


def _shortened(line: str) -> str:
    try:
        record = json.loads(line)
    except ValueError:
        return line
    if record.get("event") == "note":
        return f"{record.get('application')}: {record.get('message')}"
    return json.dumps({field: record[field] for field in _FIELDS if field in record})
