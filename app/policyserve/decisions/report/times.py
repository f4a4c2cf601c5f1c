"""The log's times, which are microseconds, as text."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime.fromtimestamp(0, UTC)


def moment(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=int(microseconds))


def iso(microseconds: int) -> str:
    return moment(microseconds).isoformat(timespec="microseconds")


def to_the_minute(time: str) -> str:
    return time[:16].replace("T", " ")
