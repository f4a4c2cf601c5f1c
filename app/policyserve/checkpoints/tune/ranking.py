"""Order the checkpoints of a Tune folder by a metric."""

import difflib
import math
from dataclasses import dataclass, field

from policyserve.checkpoints.tune.trials import Report, SavedCheckpoint, Trial, read_trials
from policyserve.errors import CheckpointError, InputError
from policyserve.storage import Location

# Offline algorithms play episodes only to evaluate.
_DEFAULT_METRICS = ("episode_return_mean", "evaluation/episode_return_mean")
# The sections in which one release or another reports episodes; the first ones used none.
_EPISODE_SECTIONS = ("env_runners", "env_runner_results", "sampler_results")


@dataclass(frozen=True)
class Candidate:
    location: Location
    trial: str
    iteration: int | None
    score: float | None


@dataclass(frozen=True)
class Ranking:
    metric: str | None
    """As the trials name it. None where nothing has a score, and the newest comes first."""
    mode: str
    candidates: list[Candidate]
    """Best first; never empty."""
    failed_trials: list[str]
    unreported: list[str] = field(default_factory=list)
    """Checkpoints that no line of a log could be matched with, so that any might be the best."""

    def describe_choice(self, count: int = 1) -> str:
        chosen = self.candidates[:count]
        if self.metric is None:
            why = f"No checkpoint has a score; using the last {len(chosen)}"
        else:
            extreme = "highest" if self.mode == "max" else "lowest"
            why = f"Using {len(chosen)} of {len(self.candidates)} by {extreme} {self.metric}"
        rows = [f"{c.location}" + ("" if c.score is None else f" ({c.score:g})") for c in chosen]
        choice = f"{why}: {rows[0]}" if count == 1 else "\n  ".join([f"{why}:", *rows])
        if self.unreported:
            choice += (
                f"\nPassed over {len(self.unreported)} whose log or state file is damaged or "
                f"missing, such as {self.unreported[0]}."
            )
        return choice


def rank(
    folder: Location, locations: list[Location], metric: str | None, mode: str | None
) -> Ranking:
    """`locations` are the trials that `find_trials` found for `folder`."""
    if mode not in (None, "max", "min"):
        raise InputError(f"mode (--mode): expected max or min, received {mode!r}.")
    if not isinstance(metric, str | None):
        raise InputError(f"metric (--metric): expected a name, received {metric!r}.")
    mode = mode or "max"
    trials = read_trials(locations)
    # Whoever names a failed trial's own folder wants what it saved before it failed.
    failed = [t.location.name for t in trials if t.failed and t.location != folder]
    usable = [t for t in trials if t.checkpoints and t.location.name not in failed]
    if not usable:
        raise _nothing_to_rank(folder, trials)

    saved = [checkpoint for trial in usable for checkpoint in trial.checkpoints]
    for wanted in _DEFAULT_METRICS if metric is None else (metric,):
        if scored := [(found, c) for c in saved if (found := _score(c.report, wanted))]:
            sign = -1 if mode == "max" else 1
            scored.sort(key=lambda pair: (sign * pair[0][1], -(pair[1].iteration or 0)))
            candidates = [_candidate(checkpoint, score) for (_, score), checkpoint in scored]
            unreported = [str(c.location) for c in saved if not c.report]
            return Ranking(scored[0][0][0], mode, candidates, failed, unreported)

    reported = any(_names(c.report, metric) for c in saved) if metric is not None else True
    if reported and len(usable) == 1:
        return Ranking(None, mode, [_candidate(c, None) for c in reversed(saved)], failed)
    raise _no_scores(folder, saved, metric)


def _candidate(checkpoint: SavedCheckpoint, score: float | None) -> Candidate:
    location = checkpoint.location
    return Candidate(location, location.parent.name, checkpoint.iteration, score)


def _score(report: Report, metric: str) -> tuple[str, float] | None:
    for name in _names(report, metric):
        if _is_score(report[name]):
            return name, float(report[name])
    return None


def _is_score(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def _names(report: Report, metric: str) -> list[str]:
    """What this report calls the metric."""
    if metric in report:
        return [metric]
    wanted = _in_any_release(metric)
    return [name for name in report if _in_any_release(name) == wanted]


def _in_any_release(name: str) -> str:
    path = "/".join(part for part in name.split("/") if part not in _EPISODE_SECTIONS)
    return (
        path.replace("episode_reward_", "episode_return_")
        .replace("policy_reward_mean", "module_episode_return_mean")
        .replace("episode_returns_mean", "episode_return_mean")
    )


def _nothing_to_rank(folder: Location, trials: list[Trial]) -> CheckpointError:
    if salvage := next((trial for trial in trials if trial.checkpoints), None):
        return CheckpointError(
            f"Every trial of {folder} that saved a checkpoint failed. To use one all the same, "
            f"give its own folder, such as {salvage.location}."
        )
    return CheckpointError(
        f"{folder} is a Tune folder without a checkpoint. Train with "
        "CheckpointConfig(checkpoint_at_end=True), or copy the checkpoint_* folders too."
    )


def _no_scores(folder: Location, saved: list[SavedCheckpoint], metric: str | None) -> InputError:
    names = {name for c in saved for name, value in c.report.items() if _is_score(value)}
    problem = f"no checkpoint of {folder} has a score for {metric or 'the mean episode return'}"
    if not names:
        return InputError(
            f"metric (--metric): {problem}, or for anything else. Give one checkpoint's folder, "
            f"such as {saved[-1].location}."
        )
    close = sorted(name for name in names if name.endswith(f"/{metric}"))
    close += difflib.get_close_matches(metric or "", names, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    useful = sorted(name for name in names if "timer" not in name)
    return InputError(f"metric (--metric): {problem}.{hint} These exist: {', '.join(useful)}.")
