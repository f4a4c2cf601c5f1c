"""How often `log compare` is wrong in seeded worlds that drift, and how many episodes it needs.

By default the episodes go straight to the comparison. With --files they are written as a log, with
pyarrow alone, and read by `log_compare`. That is slower and gives the same verdicts.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import policyserve
from policyserve.decisions.comparing.criteria import Criteria
from policyserve.decisions.comparing.timeline import play_type
from policyserve.decisions.comparing.verdicts import Comparison
from policyserve.serving.promotion.judging import step_confidence

DAY_US, FIRST_DAY = 86_400 * 10**6, 20_000
POLICIES = "old", "new"
SPACE = {"type": "Discrete", "n": 2, "start": 0}


@dataclass(frozen=True)
class World:
    """Returns have deviation 20 about `mean(day)`, and the canary has `shares[day]` of them."""

    shares: tuple[float, ...]
    mean: Callable[[np.ndarray], np.ndarray | float] = lambda day: 100.0
    gain: float = 0.0
    agents: int = 1
    a_day: int = 2000
    batch: int = 1
    """How many episodes a caller begins at once. They share some of their luck."""
    refuses_below: float = -np.inf
    """The canary refuses the first step of the episodes in which it would earn less than this."""
    sites: int = 1
    site_spread: float = 0.0
    """The deviation of the sites' own mean returns."""
    site_shares: tuple[float, ...] = ()
    """In place of `shares`, by the site's rank from the poorest. Callers then choose the policy."""
    site_noise: float = 1.0
    """How many times more the richest site's returns vary than the poorest's."""
    by: str | None = None
    violations: Callable[[np.random.Generator, int], np.ndarray] | None = None
    """Counts with a mean of 0.1, which lie on the limit. Any verdict on that is wrong."""

    def play(self, seed: int) -> dict[str, np.ndarray]:
        rng, count = np.random.default_rng(seed), self.a_day * len(self.shares)
        day = np.sort(rng.uniform(0, len(self.shares), count // self.batch)).repeat(self.batch)
        share = np.array(self.shares)[day.astype(int)]
        fleet = np.random.default_rng([seed, 1])
        site = fleet.integers(self.sites, size=len(day))
        if self.site_shares:
            share = np.array(self.site_shares)[site * len(self.site_shares) // self.sites]
        is_new = rng.random(len(day)) < share
        noise = 20 * np.geomspace(1, self.site_noise, self.sites)[site]
        returns = rng.normal(self.mean(day) + self.gain * is_new, noise)
        if self.batch > 1:
            returns += rng.normal(0, 10, count // self.batch).repeat(self.batch)
        start = ((FIRST_DAY + day) * DAY_US).astype(np.int64) + 1000 * is_new
        refused = is_new & (returns < self.refuses_below)
        episodes = {"start": start, "share": share, "is_new": is_new, "refused": refused}
        returns += np.sort(fleet.normal(0, self.site_spread, self.sites))[site]
        counts = self.violations(fleet, len(day)) if self.violations else np.zeros(len(day))
        episodes |= {"site": site, "violations": counts}
        return episodes | {"return": np.where(refused, 0, returns)}

    def criteria(self) -> dict:
        limits = ["violations<=0.1"] if self.violations else []
        return {"max_regression": 0.0, "by": self.by, "limits": limits}

    def has_alias(self, version: int) -> bool:
        return version > 1 and not self.site_shares

    def is_wrong(self, verdict: str) -> bool:
        if self.violations:
            return verdict != "inconclusive"
        is_sound = self.gain >= 0 and self.refuses_below == -np.inf
        return (verdict == "pass" and self.gain <= 0) or (verdict == "fail" and is_sound)


def second_day(more: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda day: 100 + more * (day >= 1)


def daily(day: np.ndarray) -> np.ndarray:
    return 100 + 30 * np.sin(2 * np.pi * day)


FLEET = World((0.5, 0.5), sites=20, site_spread=200, by="site")
WORLDS = {
    "Steady, share 10%": World((0.1, 0.1)),
    "Baseline alone on day 1; day 2 earns 5% more": World((0, 0.1), second_day(5)),
    "Share 10% then 50%; day 2 earns 5% more": World((0.1, 0.5), second_day(5)),
    "Share 10% then 50%; day 2 earns 10% more": World((0.1, 0.5), second_day(10)),
    "The same, with a canary that is 2% worse": World((0.1, 0.5), second_day(10), gain=-2),
    "Share 10% then 90%; day 2 earns ten times more": World((0.1, 0.9), second_day(900)),
    "Share 0% then 100%; day 2 earns 10% more": World((0, 1), second_day(10)),
    "3 agents share a reward": World((0.5, 0.5), agents=3),
    "10 agents share a reward": World((0.5, 0.5), agents=10),
    "A rising share, and a smooth trend": World((0.1, 0.3, 0.6), lambda day: 100 + 15 * day),
    "A daily cycle, with a higher share by day": World(
        (0.5, 0.1, 0.5, 0.1), lambda half: daily(half / 2), a_day=1000
    ),
    "A rising share and a cycle, 50 episodes a day": World((0.1, 0.3, 0.5) * 5, daily, a_day=50),
    "Batches of 50; share 10% then 50%; day 2 earns 10% more": World(
        (0.1, 0.5), second_day(10), batch=50
    ),
    "A canary that is 2% worse refuses its hardest 8%": World(
        (0.5, 0.5), gain=-2, refuses_below=70
    ),
    "Share 10%; the canary refuses its hardest 11%": World((0.1, 0.1), refuses_below=75),
    "Share 50%; the canary refuses its hardest 2%": World((0.5,) * 5, refuses_below=59),
    "20 sites": FLEET,
    "20 sites, an episode a day each": replace(FLEET, shares=(0.5,) * 30, a_day=20),
    "20 sites; share 10% then 50%; day 2 earns 10% more": replace(
        FLEET, shares=(0.1, 0.5), mean=second_day(10)
    ),
    "20 sites, whose noise differs thirtyfold": replace(FLEET, shares=(0.1, 0.1), site_noise=30),
    "20 sites; richer ones have larger shares": replace(FLEET, site_shares=(0.1, 0.3, 0.6, 0.9)),
    "20 sites; the poorest and richest have one policy": replace(FLEET, site_shares=(0, 0.5, 1)),
    "20 sites; the canary refuses its hardest 8%": replace(FLEET, gain=-2, refuses_below=70),
    "On a limit, with single violations": World(
        (0.1, 0.1), gain=100, violations=lambda rng, n: rng.poisson(0.1, n)
    ),
    "On a limit, with violations in bursts": World(
        (0.1, 0.1),
        gain=100,
        violations=lambda rng, n: rng.geometric(0.5, n) * (rng.random(n) < 0.05),
    ),
}
FLEETS = {
    "Sites are alike": World(()),
    "Sites are alike, --by site": replace(FLEET, site_spread=0),
    "Sites differ by 200, --by site": FLEET,
    "Sites differ by 200": replace(FLEET, by=None),
}
STEADY = [(share, gain) for gain in (5, 20) for share in (0.5, 0.1)]


def write_log(folder: Path, episodes: dict[str, np.ndarray], world: World, version: int) -> None:
    """Episodes of one step, which lasts a second. Format 2 has them chosen by an alias."""
    agents = world.agents
    for is_new, policy in enumerate(POLICIES):
        numbers = np.flatnonzero(episodes["is_new"] == is_new).repeat(agents)
        if not (count := len(numbers)):
            continue
        share, start = episodes["share"][numbers], episodes["start"][numbers]
        nothing, zeros = pa.nulls(count, pa.string()), np.zeros(count, np.int64)
        both = {
            "policy": pa.repeat(policy, count),
            "version": pa.repeat(policy, count),
            "request_id": nothing,
            "episode_id": pa.array(numbers).cast(pa.string()),
            "step": zeros,
            "agent_id": pa.array(np.arange(count) % agents).cast(pa.string()),
            "observation": zeros,
        }
        decisions = dict.fromkeys(("action", "own_action", "module_action"), zeros) | {
            "log_prob": pa.nulls(count, pa.float32()),
            "intervention": nothing,
            "seed": pa.nulls(count, pa.uint64()),
            "prev_reward": pa.nulls(count, pa.float64()),
        }
        if world.by:
            decisions["tags"] = _maps("site", episodes["site"][numbers].astype(str))
        if version > 1:
            decisions["explored"] = zeros == 1
        if world.has_alias(version):
            shares, which = np.unique(share, return_inverse=True)
            decisions |= {
                "alias": pa.repeat("live", count),
                "probability": (share if is_new else 1 - share).astype(float),
                "split": pa.array([f"live:new={it:g},old={1 - it:g}" for it in shares]).take(which),
            }
        rewards = {
            "reward": episodes["return"][numbers],
            "terminated": zeros == 0,
            "truncated": zeros == 1,
        }
        if world.violations:
            rewards["info"] = _maps("violations", episodes["violations"][numbers].astype(float))
        origin = {"policy": policy, "version": policy}
        origin |= {"observation_space": SPACE, "action_space": SPACE}
        about = {"policyserve.log_version": str(version), "policyserve.origin": json.dumps(origin)}
        refused = episodes["refused"][numbers]
        kinds = [("decisions", decisions, 0, ~refused), ("rewards", rewards, 10**6, ~refused)]
        if refused.any():
            refusals = decisions | {"refusal": pa.repeat("action_failed", count)}
            kinds.append(("refusals", refusals, 0, refused))
        for kind, own, delay, kept in kinds:
            time = {"time": pa.array(start + delay, pa.timestamp("us", "UTC"))}
            file = folder / kind / policy / "2025-01-01" / "20250101T000000.000000Z-0.parquet"
            file.parent.mkdir(parents=True, exist_ok=True)
            table = pa.table(time | both | own, metadata=about).filter(kept)
            pq.write_table(table, file, use_dictionary=False, write_statistics=False)


def _maps(name: str, values: np.ndarray) -> pa.Array:
    return pa.MapArray.from_arrays(range(len(values) + 1), [name] * len(values), values)


def by_files(world: World, episodes: dict[str, np.ndarray], version: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder), episodes, world, version)
        found = policyserve.log_compare(folder, "old", **world.criteria())["verdicts"]
    return found[0] if found else {"verdict": "inconclusive"}


def in_memory(
    world: World, episodes: dict[str, np.ndarray], version: int, confidence: float = 0.95
) -> dict:
    share, is_new = episodes["share"], episodes["is_new"]
    criteria = Criteria.of(**world.criteria())
    plays = np.zeros(len(share), play_type(len(criteria.limits)))
    plays["group"] = episodes["site"] + 1 if world.by else 0
    plays["measures"] = episodes["violations"][:, None]
    plays["start"], plays["end"] = episodes["start"], episodes["start"] + 10**6
    plays["episode"], plays["total"] = np.arange(len(plays)), episodes["return"]
    plays["length"], plays["whole"] = 1, ~episodes["refused"]
    if world.has_alias(version):
        plays["stratum"] = np.unique(share, return_inverse=True)[1]
        plays["probability"] = np.where(is_new, share, 1 - share)
    sites = [None, *map(str, range(world.sites))]
    # Without `by`, it still compares within groups, and only leaves out their rows.
    comparison = Comparison("new", "old", replace(criteria, by=None), sites)
    comparison.add(plays, is_new)
    return comparison.verdict(confidence)


def verdicts(
    world: World, seed: int, version: int, looks: Iterable[int], compare: Callable = in_memory
) -> Iterator[str]:
    """The verdict once each of these numbers of episodes has been played."""
    episodes = world.play(seed)
    for count in looks:
        so_far = {name: column[:count] for name, column in episodes.items()}
        yield compare(world, so_far, version)["verdict"]


def share_wrong(
    world: World, runs: int, version: int, compare: Callable = in_memory, looks: int = 10
) -> float:
    """Of the runs, in which any look gives a wrong verdict."""
    counts = np.arange(1, looks + 1) * world.a_day * len(world.shares) // looks
    looked = (verdicts(world, seed, version, counts, compare) for seed in range(runs))
    return sum(any(map(world.is_wrong, each)) for each in looked) / runs


def episodes_needed(
    share: float,
    gain: float,
    runs: int,
    version: int,
    compare: Callable = in_memory,
    like: World = FLEETS["Sites are alike"],
) -> float:
    """The mean at the first pass of a steady canary, with a look whenever they grow by 10%."""
    usual = (4000 + (0 if like.by else 10 * like.site_spread**2)) / gain**2 / share / (1 - share)
    counts = np.unique((usual / 4 * 1.1 ** np.arange(40)).astype(int))
    world = replace(like, shares=(share,) * (counts[-1] // 2000 + 1), gain=gain)
    firsts = []
    for seed in range(runs):
        looked = zip(counts, verdicts(world, seed, version, counts, compare), strict=True)
        firsts.append(next(count for count, verdict in looked if verdict == "pass"))
    return float(np.mean(firsts))


def stepped(steps: list[float], seed: int, gain: float = 0.0, looks: int = 20) -> str:
    """How `promote --steps` ends in a fleet, if each step may take 4,000 episodes."""
    compare = partial(in_memory, confidence=step_confidence(steps))
    counts = np.geomspace(50, 4000, looks, dtype=int)
    for place, share in enumerate(it / 100 for it in steps if it < 100):
        world = replace(FLEET, shares=(share, share), mean=daily, gain=gain)
        looked = verdicts(world, seed * len(steps) + place, 2, counts, compare)
        if (word := next((it for it in looked if it != "inconclusive"), "inconclusive")) != "pass":
            return word
    return "pass"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("wrong", "needed", "sites", "steps"))
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--formats", type=int, nargs="+", choices=(1, 2), default=(1, 2))
    parser.add_argument("--worlds", default="", help="only those with this text in their names")
    parser.add_argument("--files", action="store_true")
    args = parser.parse_args()
    compare = by_files if args.files else in_memory
    if args.measure == "steps":
        for gain in (0, 5):
            ends = Counter(stepped([10, 50, 100], seed, gain) for seed in range(args.runs))
            print(f"{gain}% better: {dict(ends)}")
        return
    print("| Case |", *(f"Format {version} |" for version in args.formats))
    if args.measure == "wrong":
        for name, world in (it for it in WORLDS.items() if args.worlds in it[0]):
            shares = (share_wrong(world, args.runs, it, compare) for it in args.formats)
            print(f"| {name} |", *(f"{it:.1%} |" for it in shares), flush=True)
    elif args.measure == "sites":
        for (name, like), (share, gain) in product(FLEETS.items(), STEADY):
            if (
                like.by or not like.site_spread or (share, gain) == (0.5, 20)
            ):  # the others take long
                counts = (
                    episodes_needed(share, gain, args.runs, it, compare, like)
                    for it in args.formats
                )
                case = f"{name}; {gain}% better, share {share:.0%}"
                print(f"| {case} |", *(f"{it:,.0f} |" for it in counts), flush=True)
    else:
        for share, gain in STEADY:
            counts = (episodes_needed(share, gain, args.runs, it, compare) for it in args.formats)
            name = f"{gain}% better, share {share:.0%}"
            print(f"| {name} |", *(f"{it:,.0f} |" for it in counts), flush=True)


if __name__ == "__main__":
    main()
