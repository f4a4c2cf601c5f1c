"""What the log's commands found, as text."""

from typing import Any

import numpy as np

from policyserve.cli.tables import print_rows, print_table
from policyserve.decisions.files import NO_AGENTS
from policyserve.decisions.reading.join import FAULTS, describe_faults
from policyserve.jobs.report.wording import interval, limit, number, percent

Result = dict[str, Any]

_WIDEST, _MOST_FIELDS = 40, 10


def report(found: Result) -> None:
    print(*found["answer"], sep="\n")
    print_rows(
        {"policy": r["policy"], "share": percent(r["share"]), "episodes": f"{r['episodes']:,}"}
        | {"mean return": number(r["mean_return"])}
        | {f"mean {_brief(name)}": number(mean) for name, mean in r["info"].items()}
        | {"guarded": percent(r["guarded_share"]), "overridden": percent(r["overridden_share"])}
        for r in found["results"]
    )
    lines = [f"look: {_brief(it)}" for it in found["attention"]] or ["Nothing needs a look."]
    lines += [f"note: {_brief(it)}" for it in found["notes"]]
    print("", *lines, *([f"report: {found['report']}"] if found["report"] else ()), sep="\n")


def show(episode: Result) -> None:
    steps = episode["steps"]
    times = [step["time"] for step in steps if step["time"]]
    word = "at" if "step" in episode else "from"
    began = f", {word} {min(times)[:19].replace('T', ' ')} UTC" if times else ""
    print(f"episode {episode['episode_id']!r}{began}, return {number(episode['return'])}")
    if "step" in episode:
        _print_in_full(steps)
    else:
        _print_steps(steps, spans_days=len({time[:10] for time in times}) > 1)
    _print_influences(episode.get("influences", []))
    if fault := episode["left_out"]:
        print(f"\nDatasets and comparisons leave it out, as an episode {FAULTS[fault]}.")


def _print_steps(steps: list[Result], spans_days: bool) -> None:
    """What all steps share is said once. Observations come last, since they may be long."""

    def values(name: str) -> set[str]:
        return {_whole(step[name]) for step in steps if step[name] is not None}

    shared = [name for name in ("policy", "version", "alias", "tags") if len(values(name)) == 1]
    print(", ".join(f"{name} {values(name).pop()}" for name in shared))
    names = ["agent_id", "module_id", "policy", "version", "tags", "action", "applied_action"]
    names = [
        name
        for name in (*names, "log_prob", "reward", "info")
        if values(name) and name not in shared
    ]
    rows = [["step", "time", *names, "note", "observation"]] + [
        [
            _whole(step["step"]),
            (step["time"] or "")[0 if spans_days else 11 : 23].replace("T", " ") or "-",
            *(_whole(step[name]) for name in names),
            _remarks(step),
            _whole(step["observation"]),
        ]
        for step in steps
    ]
    print_table(rows[0], rows[1:], names=len(rows[0]))


def _print_in_full(steps: list[Result]) -> None:
    for step in steps:
        given = [(name, it) for name, it in step.items() if it is not None]
        print_table(["column", "value"], [[name, _whole(it)] for name, it in given], names=2)


def _print_influences(influences: list[Result]) -> None:
    for it in influences:
        whose = f" for {_brief(it['agent_id'])}" if it["agent_id"] else ""
        logged = "as was logged" if it["agrees"] else "which is not what was logged"
        print(f"\nThe source chooses {_whole(it['action'])}{whose}, {logged}.")
        moving = [field for field in it["fields"] if field["difference"]]
        names = ["field", "value", "usual", "action", "difference"]
        print_table(
            ["moved it most", "value", "usual", "action at the usual value", "difference"],
            [[_whole(field[name]) for name in names] for field in moving[:_MOST_FIELDS]],
        )
        if len(moving) > _MOST_FIELDS:
            print(f"{len(it['fields']) - _MOST_FIELDS} more fields moved it less.")
        elif len(moving) < len(it["fields"]):
            print("No other field moved it." if moving else "No field alone moves it.")


def dataset(summary: Result) -> None:
    print(f"{summary['episodes']:,} episodes of {summary['policy']}, {summary['steps']:,} steps")
    faults = {name: summary["left_out"][name] for name in FAULTS}
    if any(faults.values()):
        print(f"left out: {describe_faults(faults)}")
    if count := summary["left_out"]["other_spaces"]:
        print(f"left out: {count:,} whose spaces are not those that the ID served last")
    if count := summary["unnamed_decisions"]:
        print(f"left out: {count:,} decisions that lack an episode_id or a step")
    print(f"dataset: {summary['dataset']}")


def compare(comparison: Result) -> None:
    results, verdicts = comparison["results"], comparison["verdicts"]
    print(f"Returns in service, against {results[0]['policy']}")
    joint = "joint 95%" if len(verdicts) > 1 else "95% interval"
    is_overridden = any(r["overridden"] for r in results)
    print_rows(
        {"policy": r["policy"], "episodes": f"{r['episodes']:,}"}
        | {"mean": number(r["mean_return"]), "std": number(r["std_return"])}
        | {"length": number(r["mean_length"])}
        | {"overridden": percent(r["overridden_share"]) * is_overridden}
        for r in results
    )
    for v in verdicts:
        print_rows(_group_row(v, group) for group in v.get("groups", ()))
    print_rows(
        {
            "policy": v["policy"],
            "compared": f"{v['episodes']:,} with {v['baseline_episodes']:,}",
            "difference": number(v["difference"]),
            joint: interval(v["confidence_interval"]),
            **{it["limit"]: limit(it) for it in v.get("limits", ())},
            "verdict": v["verdict"],
        }
        for v in verdicts
    )
    lines = [f"{v['policy']}: {v['reason']}" for v in verdicts] + [
        f"left out of {r['policy']}: {faults}"
        for r in results
        if (faults := describe_faults(r["left_out"]))
    ]
    if lines := lines + [f"note: {note}" for note in comparison["notes"]]:
        print("", *lines, sep="\n")


def _group_row(verdict: Result, group: Result) -> dict[str, str]:
    [(tag, value)], bounds = group["tags"].items(), group["confidence_interval"]
    return {
        f"{verdict['policy']} by {tag}": _brief(value),
        "episodes": f"{group['episodes']:,} with {group['baseline_episodes']:,}",
        "mean": number(group["mean_return"]),
        f"mean of {verdict['baseline']}": number(group["baseline_mean_return"]),
        "difference": number(group["difference"]),
        "joint 95%": interval(bounds) if bounds else "",
    } | {f"mean {name}": number(mean) for name, mean in group.get("info", {}).items()}


def gate_failure(comparison: Result) -> str | None:
    """Why not every policy passes, or None if they do."""
    if not comparison["verdicts"]:
        baseline = comparison["results"][0]["policy"]
        return (
            f"The gate fails: the log has no episodes of another policy with {baseline}'s spaces."
        )
    reasons = [
        f"The gate fails for {it['policy']} ({it['verdict']}). {it['reason']}"
        for it in comparison["verdicts"]
        if it["verdict"] != "pass"
    ]
    return "\n".join(reasons) or None


def replay(result: Result) -> None:
    print(f"The candidate agrees with {_share(result)} of {result['decisions']:,} decisions.")
    print_table(
        ["logged policy", "decisions", "agreement"],
        [[r["policy"], f"{r['decisions']:,}", _share(r)] for r in result["results"]],
    )
    names = ["episode_id", "step", "observation", "action", "candidate_action", "difference"]
    agent = ["agent_id"] * any(found["agent_id"] for found in result["differences"])
    names[2:2] = agent
    print_table(
        ["differs most in", "step", *agent, "observation", "logged", "candidate", "difference"],
        [[_brief(found[name]) for name in names] for found in result["differences"]],
    )
    print_table(
        ["differs most often in", "decisions", "differing"],
        [[_brief(value) for value in episode.values()] for episode in result["episodes"]],
    )
    if count := result["passed_over"]:
        print(f"\nnote: the log lacks what the candidate needs for {count:,} more decisions.")


def compact(counts: Result) -> None:
    print("{read:,} files read, {written:,} written, {removed:,} removed".format(**counts))


def _share(result: Result) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(result['agreement'] * 10_000 + 1e-9) / 100:g}%"


def _remarks(step: Result) -> str:
    remarks = [ending for ending in ("terminated", "truncated") if step[ending]]
    if step["refusal"] == NO_AGENTS:
        remarks.append("no agent acted")
    elif step["refusal"]:
        remarks.append(f"refused ({step['refusal']})")
    if step["tries"] > 1:
        remarks.append(f"asked {step['tries']} times")
    if step["intervention"]:
        remarks.append(f"guard ({step['intervention']}) changed {_whole(step['own_action'])}")
    return ", ".join(remarks)


def _brief(value: Any) -> str:
    text = _whole(value)
    return text if len(text) <= _WIDEST or isinstance(value, str) else f"{text[: _WIDEST - 3]}..."


def _whole(value: Any) -> str:
    """One line, whatever a caller put in an ID."""
    if value is None:
        return "-"
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{_whole(key)}: {_whole(part)}" for key, part in value.items()) + "}"
        )
    if isinstance(value, np.ndarray):
        return (
            f"{'x'.join(map(str, value.shape))} {value.dtype}, mean {value.mean(dtype=float):.4g}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(_whole, value)) + "]"
    if isinstance(value, float):
        return f"{value:.4g}"
    return repr(value) if isinstance(value, str) and not value.isprintable() else str(value)
