"""Turn a job's episodes into scores, comparisons and the caveats that go with them."""

from itertools import combinations

import numpy as np
import pyarrow as pa

from policyserve.jobs.report import statistics
from policyserve.jobs.report.results import Comparison, Result, Summary
from policyserve.jobs.spec import JobSpec, PolicySpec
from policyserve.jobs.store import episode_table
from policyserve.jobs.store.folder import JobFolder

_PERCENTILES = (5, 25, 50, 75, 95)
_NAMED_SEEDS = 3
_FEW_EPISODES = 10


def summarize_job(spec: JobSpec, episodes: pa.Table, folder: JobFolder) -> Summary:
    names = np.array(episodes["policy"].to_pylist())
    results = [_score(spec, p, episodes.filter(names == p.name)) for p in spec.policies]
    return Summary(
        results=results,
        comparisons=_compare(results, paired=spec.repeatable),
        notes=_notes(spec, results, len(episode_table.env_codes(episodes))),
        env=spec.env.name,
        seed=spec.seed,
        max_steps=spec.step_cap,
        repeatable=spec.repeatable,
        uri=str(folder),
        dataset=folder.dataset(spec.record),
    )


def ranked(results: list[Result]) -> list[Result]:
    return sorted(results, key=lambda result: -result["mean_return"])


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


def _compare(results: list[Result], paired: bool) -> list[Comparison]:
    pairs = list(combinations(ranked(results), 2))
    confidence = statistics.shared_confidence(len(pairs))
    estimate = statistics.paired_difference if paired else statistics.unpaired_difference
    comparisons = []
    for better, worse in pairs:
        found = estimate(np.array(better["returns"]), np.array(worse["returns"]), confidence)
        comparisons.append(
            Comparison(
                policy=better["policy"],
                baseline=worse["policy"],
                paired=paired,
                difference=found.mean,
                confidence_interval=found.interval,
                confidence=confidence,
                probability_of_improvement=found.probability_of_improvement,
                significant=found.significant,
            )
        )
    return comparisons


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
        notes.append("One env was played at a time, with the global generators seeded per episode.")
    capped = sum(result["capped_episodes"] for result in results)
    if capped and spec.max_steps is None:
        notes.append(
            f"{capped} of {spec.episodes * len(results)} episodes did not end by themselves and "
            f"were cut at the default cap of {spec.step_cap} steps. Set another with --max-steps."
        )
    if spec.episodes < _FEW_EPISODES:
        notes.append(f"With fewer than {_FEW_EPISODES} episodes, intervals are rough at best.")
    elif all(r["min_return"] == r["max_return"] for r in results):
        notes.append(
            "Every episode of a policy gave the same return. Unless that is the most the env "
            "gives, it may start alike from every seed, and this is one episode many times over."
        )
    return notes
