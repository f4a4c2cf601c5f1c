"""Turn a job's episodes into scores, comparisons and the caveats that go with them."""

import math
from itertools import combinations, product
from typing import Any

import numpy as np
import pyarrow as pa

from policyserve.envs.simulators.addresses import is_simulator
from policyserve.jobs.report import statistics
from policyserve.jobs.report.gate import verdicts_of
from policyserve.jobs.report.results import (
    Comparison,
    Conditions,
    CrossPlay,
    InfoDifference,
    InfoResult,
    Overall,
    Result,
    Summary,
)
from policyserve.jobs.settings import Gate
from policyserve.jobs.spec import JobSpec, PolicySpec
from policyserve.jobs.store.checks import Checks, checked_of_results
from policyserve.jobs.store.episode_table import EpisodeTables, info_column
from policyserve.jobs.store.folder import JobFolder
from policyserve.nests import Array
from policyserve.policy.guards import KINDS

_PERCENTILES = (5, 25, 50, 75, 95)
_NAMED_SEEDS = 3
_FEW_EPISODES = 10
_MOST_ALIKE = 3
_MOST_IN_FULL = 12


def summarize_job(
    spec: JobSpec, episodes: EpisodeTables, checks: Checks, folder: JobFolder, gate: Gate | None
) -> Summary:
    played = zip(product(spec.scenario_names, spec.matches), episodes.tables, strict=True)
    results, measured = [], {}
    checked = checked_of_results(checks, spec, episodes.env_codes)
    for (scenario, match), table in played:
        result = _score(spec, match[0], table)
        found = next(checked)
        result["checked"], result["checked_reason"] = found.checked, found.reason
        if scenario is not None:
            result["scenario"] = scenario
        if spec.has_sides:
            result["opponent"] = spec.opponent_in(match)
            _add_contest(result, table)
        if match[0].guarded:
            actions = max(int(np.sum(table["guarded_actions"].to_numpy())), 1)
            altered = {kind: table[f"interventions_{kind}"].to_numpy().sum() for kind in KINDS}
            result["interventions"] = {kind: int(n) / actions for kind, n in altered.items()}
        values = {m.name: table[info_column(m.name)].to_numpy() for m in spec.measures}
        if values:
            result["info"] = {m.name: _measure(values[m.name], m.reduction) for m in spec.measures}
        results.append(result)
        measured[id(result)] = values
    summary = Summary(
        results=results,
        comparisons=_compare(results, measured, paired=spec.repeatable),
        notes=_notes(spec, results, len(episodes.env_codes)),
        env=spec.env.name,
        seed=spec.seed,
        max_steps=spec.step_cap,
        repeatable=spec.repeatable,
        uri=str(folder),
        dataset=folder.dataset(spec.record),
    )
    if spec.scenarios:
        summary["worst_scenarios"] = {p.name: _worst(spec, results, p.name) for p in spec.policies}
    if len(spec.scenarios) > 1 and not spec.cross_play:
        summary["overall"] = _overall(by_conditions(results), paired=spec.repeatable)
    if spec.cross_play:
        summary["cross_play"] = [_matrices(spec, results, name) for name in spec.scenario_names]
    if gate:
        summary["verdicts"] = [
            verdict
            for group in by_conditions(results)
            for verdict in verdicts_of(spec, gate, [(it, measured[id(it)]) for it in group])
        ]
    return summary


def is_large(summary: Summary) -> bool:
    """Then a row for each result would bury the answer."""
    return "overall" in summary and len(summary["results"]) > _MOST_IN_FULL


def ranked(results: list[Result]) -> list[Result]:
    return sorted(results, key=lambda result: -result["mean_return"])


def by_conditions(results: list[Result]) -> list[list[Result]]:
    """Each group has every policy once, in the order given."""
    groups: dict[tuple[str | None, str | None], list[Result]] = {}
    for result in results:
        groups.setdefault((result.get("scenario"), result.get("opponent")), []).append(result)
    return list(groups.values())


def _score(spec: JobSpec, policy: PolicySpec, episodes: pa.Table) -> Result:
    returns, lengths = np.array(episodes["return"]), np.array(episodes["length"])
    seeds, endings = np.array(episodes["seed"]), episodes["ending"].to_pylist()
    by_agent = means = None
    if spec.multi_agent:
        rows = [dict(row) for row in episodes["agent_returns"].to_pylist()]
        agents = sorted({agent for row in rows for agent in row})
        by_agent = {agent: [row.get(agent) for row in rows] for agent in agents}
        means = {a: float(np.mean([row[a] for row in rows if a in row])) for a in agents}
    return Result(
        policy=policy.name,
        source=policy.source,
        version=policy.version,
        episodes=len(returns),
        explore=spec.explore,
        mean_return=float(returns.mean()),
        confidence_interval=statistics.mean_interval(returns),
        interquartile_mean=statistics.interquartile_mean(returns),
        std_return=float(returns.std(ddof=1)) if len(returns) > 1 else None,
        min_return=float(returns.min()),
        max_return=float(returns.max()),
        percentiles={str(p): float(np.percentile(returns, p)) for p in _PERCENTILES},
        mean_length=float(lengths.mean()),
        steps=int(lengths.sum()),
        truncated_share=1 - endings.count("terminated") / len(endings),
        capped_episodes=endings.count("max_steps"),
        best_seeds=seeds[np.argsort(-returns, kind="stable")[:_NAMED_SEEDS]].tolist(),
        worst_seeds=seeds[np.argsort(returns, kind="stable")[:_NAMED_SEEDS]].tolist(),
        returns=returns.tolist(),
        lengths=lengths.tolist(),
        mean_agent_returns=means,
        agent_returns=by_agent,
    )


def _add_contest(result: Result, episodes: pa.Table) -> None:
    ours, theirs = np.array(episodes["return"]), np.array(episodes["opponent_return"])
    result["mean_opponent_return"] = float(theirs.mean())
    result["win_rate"] = float((ours > theirs).mean())
    result["draw_rate"] = float((ours == theirs).mean())


def _measure(values: Array, reduction: str) -> InfoResult:
    values = values[~np.isnan(values)]
    return InfoResult(
        mean=float(values.mean()) if len(values) else None,
        confidence_interval=statistics.mean_interval(values),
        reduction=reduction,
        episodes=len(values),
    )


def _compare(
    results: list[Result], measured: dict[int, dict[str, Array]], paired: bool
) -> list[Comparison]:
    pairs = [pair for group in by_conditions(results) for pair in combinations(ranked(group), 2)]
    confidence = statistics.shared_confidence(len(pairs))
    estimate = statistics.paired_difference if paired else statistics.unpaired_difference

    def difference(first: Array, second: Array) -> InfoDifference:
        if not (both := ~np.isnan(first + second)).any():
            return InfoDifference(difference=None, confidence_interval=None, significant=False)
        gap, interval, _, significant = estimate(first[both], second[both], confidence)
        return InfoDifference(difference=gap, confidence_interval=interval, significant=significant)

    comparisons = []
    for better, worse in pairs:
        found = estimate(np.array(better["returns"]), np.array(worse["returns"]), confidence)
        comparison = Comparison(
            policy=better["policy"],
            baseline=worse["policy"],
            paired=paired,
            difference=found.mean,
            confidence_interval=found.interval,
            confidence=confidence,
            probability_of_improvement=found.probability_of_improvement,
            significant=found.significant,
        )
        comparison.update(_conditions(better))
        if ours := measured[id(better)]:
            theirs = measured[id(worse)]
            comparison["info"] = {name: difference(ours[name], theirs[name]) for name in ours}
        comparisons.append(comparison)
    return comparisons


def _conditions(result: Any) -> Any:
    return {key: result[key] for key in Conditions.__annotations__ if key in result}


def _overall(groups: list[list[Result]], paired: bool) -> list[Overall]:
    """From the best down. Scenarios share their seeds, so a seed's mean over them is one sample."""
    names = [result["policy"] for result in groups[0]]
    by_seed = np.mean([[result["returns"] for result in group] for group in groups], axis=0)
    means = np.array([[result["mean_return"] for result in group] for group in groups])
    order = np.argsort(-means.sum(axis=0), kind="stable")
    confidence = statistics.shared_confidence(math.comb(len(names), 2))
    estimate = statistics.paired_difference if paired else statistics.unpaired_difference

    def behind(place: int) -> InfoDifference:
        gap, interval, _, significant = estimate(by_seed[order[0]], by_seed[place], confidence)
        return InfoDifference(difference=gap, confidence_interval=interval, significant=significant)

    return [
        Overall(
            policy=names[place],
            mean_return=float(by_seed[place].mean()),
            confidence_interval=statistics.mean_interval(by_seed[place]),
            best_in=[
                group[0]["scenario"]
                for group, row in zip(groups, means, strict=True)
                if row[place] == row.max()
            ],
            behind=None if place == order[0] else behind(place),
        )
        for place in order
    ]


def _worst(spec: JobSpec, results: list[Result], policy: str) -> str:
    own = [result for result in results if result["policy"] == policy]
    names = [scenario.name for scenario in spec.scenarios]
    return min(names, key=lambda name: sum(r["mean_return"] for r in own if r["scenario"] == name))


def _matrices(spec: JobSpec, results: list[Result], scenario: str | None) -> CrossPlay:
    columns: Any = by_conditions([r for r in results if r.get("scenario") == scenario])

    def matrix(field: str) -> list[list[float]]:
        return [[result[field] for result in row] for row in zip(*columns, strict=True)]

    return CrossPlay(
        scenario=scenario,
        policies=[policy.name for policy in spec.policies],
        mean_returns=matrix("mean_return"),
        mean_opponent_returns=matrix("mean_opponent_return"),
        win_rates=matrix("win_rate"),
        draw_rates=matrix("draw_rate"),
    )


def _notes(spec: JobSpec, results: list[Result], env_versions: int) -> list[str]:
    notes = list(spec.notes or ())
    if env_versions > 1:
        notes.append(
            f"The env's source file changed while the job was unfinished, so {env_versions} "
            "versions of it played these episodes. If the change alters episodes, start a new job."
        )
    if not spec.repeatable:
        notes.append(
            "The env is not repeatable: one seed gave two different episodes, even with the "
            "global generators seeded. A rerun gives other numbers, and comparisons are unpaired."
        )
    elif spec.side_by_side == 1:
        seeded = ", with the global generators seeded per episode" * (
            not is_simulator(spec.env.name)
        )
        notes.append(f"One env was played at a time{seeded}.")
    capped = sum(result["capped_episodes"] for result in results)
    if capped and spec.max_steps is None:
        notes.append(
            f"{capped} of {spec.episodes * len(results)} episodes did not end by themselves and "
            f"were cut at the default cap of {spec.step_cap} steps. Set another with --max-steps."
        )
    for name, _, reduction in spec.measures:
        if lacking := sum(r["episodes"] - r["info"][name]["episodes"] for r in results):
            notes.append(
                f"{lacking} of {spec.episodes * len(results)} episodes never gave {name}, and are "
                f"left out of its {reduction}. A sum would count them as 0."
            )
    played: dict[str, list[object]] = {scenario.name: [] for scenario in spec.scenarios}
    for result in results if played else ():
        played[result["scenario"]] += result["returns"], result["lengths"], result.get("info")
    alike = [(a, b) for a, b in combinations(spec.scenarios, 2) if played[a.name] == played[b.name]]
    for a, b in [(a, b) for a, b in alike if a.config != b.config][:_MOST_ALIKE]:
        notes.append(
            f"The scenarios {a.name} and {b.name} gave the very same results. Check that the env "
            f"reads the keys {sorted(a.config.keys() | b.config.keys())}."
        )
    spelt = {key.casefold(): key for key in spec.env.config}
    for key in sorted({key for it in spec.scenarios for key in it.config} - spec.env.config.keys()):
        if meant := spelt.get(key.casefold()):
            notes.append(f"Scenarios set the key {key!r}, but the env's config has {meant!r}.")
    if spec.episodes < _FEW_EPISODES:
        notes.append(f"With fewer than {_FEW_EPISODES} episodes, intervals are rough at best.")
    elif all(r["min_return"] == r["max_return"] for r in results):
        notes.append(
            "Every episode of a policy gave the same return. Unless that is the most the env "
            "gives, it may start alike from every seed, and this is one episode many times over."
        )
    return notes
