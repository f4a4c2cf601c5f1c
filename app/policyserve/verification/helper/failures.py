"""Why there is no reference. Each message is a clause, which the caller puts in a sentence."""

from __future__ import annotations

import os
import traceback

_LIBRARIES = ("site-packages", "dist-packages", os.path.dirname(os.__file__), "<")


class Refusal(Exception):
    """Needs no traceback to be understood."""


class EnvFailure(Refusal):
    """The env is at fault, and not the checkpoint."""


def explain(error: BaseException) -> str:
    """One line, with the place in the owner's own code if the error passed through it."""
    if isinstance(error, Refusal):
        return str(error)
    while error.__cause__ is not None and not str(error):
        error = error.__cause__
    text = " ".join(str(error).split())[:400]
    frames = traceback.extract_tb(error.__traceback__)
    if frames and (not text or isinstance(error, KeyError)):  # which says nothing by itself
        text = f"{text} in {frames[-1].name}, from `{frames[-1].line}`".lstrip()
    if type(error).__module__ != "policyserve.errors":  # the caller's own need no such label
        text = f"{type(error).__name__}: {text}"
    place = owners_line(frames)
    return f"{text}, at {place}" if place else text


def owners_line(frames: traceback.StackSummary) -> str | None:
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    for frame in reversed(frames):
        if not any(part in frame.filename for part in (*_LIBRARIES, ours)):
            return f"{os.path.basename(frame.filename)} line {frame.lineno}"
    return None
