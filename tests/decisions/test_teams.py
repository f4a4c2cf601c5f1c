"""The log of `act_agents`, written through a real server and client, and held against the env."""

import asyncio
import shutil
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from api.hosted import host, hosting
from api.toy_policies import echo, linear
from api.toy_teams import FIXED, ORDERS, Regatta, crew, observe, rower
from api.typed_policies import team
from decisions.toy_logs import command
from policyserve import (
    Agents,
    AsyncClient,
    Client,
    InputError,
    Policy,
    log_compact,
    log_compare,
    log_dataset,
    log_replay,
    log_report,
    log_show,
)
from policyserve.api.aliases import mixes_spaces
from policyserve.decisions.reading import partition

ROW = [1.0, 2.0, 3.0, 4.0]
GAMES = 40


@contextmanager
def logging(log, **functions):
    policies = {name: host(name, it, log=str(log)) for name, it in functions.items()}
    with hosting(policies) as (url, _), Client(url, retries=0) as client:
        yield client, f"{url}/v1/policies"
    for policy in policies.values():
        asyncio.run(policy.close())


def play(policy, seed, name=None):
    """Gives each agent's steps, as a dataset is to hold them, and all that it earned."""
    env, steps, earned = Regatta(seed), defaultdict(list), defaultdict(float)
    episode = policy.episode(name or f"e{seed}", explore=True, tags={"site": f"s{seed % 2}"})
    observations = env.reset()
    while not episode.done:
        actions = episode.act_agents(observations).actions
        applied = {"bow": np.float32([1.5])} if "bow" in actions and env.steps % 3 == 1 else {}
        for agent, action in (actions | applied).items():
            steps[agent].append({"env_t": env.steps, "action": action, "rewards": 0.0})
        observations, rewards, terminated, truncated = env.step()
        info = {agent: {"cost": 1} for agent in rewards}
        episode.reward(
            rewards, terminated, truncated, observations, info=info, applied_action=applied
        )
        for agent, reward in rewards.items():
            earned[agent] += reward
            for step in steps.get(agent, [])[-1:]:
                step["rewards"] += reward
    return dict(steps), {agent: earned[agent] for agent in steps}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    log = tmp_path_factory.mktemp("teams")
    games = {}
    for half in range(2):  # two files of each kind
        with logging(log, old=crew(), new=crew(1)) as (client, _):
            for seed in range(half * GAMES // 2, (half + 1) * GAMES // 2):
                games[seed] = play(client.policy("new" if seed % 4 == 3 else "old"), seed)
    return log, games


def of_old(games):
    return {seed: game for seed, game in games.items() if seed % 4 != 3}


@pytest.mark.parametrize("part_bytes", [2**25, 50_000])
def test_an_episode_counts_once_with_the_mean_of_its_agents(played, monkeypatch, part_bytes):
    monkeypatch.setattr(partition, "PART_BYTES", part_bytes)
    log, games = played
    old, new = log_compare(log, "old", by="site", limits="cost<=99")["results"]
    returns = [np.mean(list(earned.values())) for _, earned in of_old(games).values()]
    assert (old["episodes"], new["episodes"]) == (len(returns), GAMES - len(returns))
    assert old["mean_return"] == pytest.approx(np.mean(returns))
    assert old["mean_length"] == pytest.approx(np.mean([Regatta(s).length for s in of_old(games)]))
    assert old["overridden"] > 0 == sum(old["left_out"].values())
    assert log_compare(log, "old", where="site=s1")["results"][0]["episodes"] == GAMES // 4


def test_the_report_and_the_table_of_an_episode(played, tmp_path, capsys):
    log, games = played
    report = log_report(log, tmp_path / "page.html", baseline="old", by="site")
    [old] = (it for it in report["results"] if it["policy"] == "old")
    assert old["decisions"] == sum(len(s) for g, _ in of_old(games).values() for s in g.values())
    assert old["mean_return"] == pytest.approx(log_compare(log, "old")["results"][0]["mean_return"])
    assert old["guarded_share"] > 0 and old["left_out"] == 0
    for seed, (steps, earned) in games.items():
        shown = log_show(log, f"e{seed}")
        assert (shown["return"], shown["left_out"]) == (sum(earned.values()), None)
        decided = {
            (it["agent_id"], it["step"], it["module_id"]) for it in shown["steps"] if it["action"]
        }
        assert decided == {(a, it["env_t"], FIXED[a]) for a in steps for it in steps[a]}
    tables = "".join(command(capsys, "show", log, "--episode", f"e{s}")[0] for s in range(12))
    assert "no agent acted" in tables and "module_id" in tables and "refused" not in tables


def test_a_dataset_has_each_modules_steps(played, tmp_path):
    log, games = played
    summary = log_dataset(log, "old", tmp_path / "columns")
    assert sum(summary["left_out"].values()) == 0
    index = pd.read_parquet(tmp_path / "columns" / "episodes")
    rows = {it: pd.read_parquet(f"{summary['dataset']}/{it}") for it in ("rower", "cox")}
    assert len(index) == sum(len(steps) for steps, _ in of_old(games).values())
    for part in index.itertuples():
        expected = games[int(part.episode_id[1:])][0][part.agent_id]
        own = rows[part.module_id].query(f"eps_id == {part.eps_id}")
        assert own.t.tolist() == list(range(len(expected)))
        assert own[["env_t", "rewards"]].values.tolist() == [
            [it["env_t"], it["rewards"]] for it in expected
        ]
        assert (own.terminateds | own.truncateds).tolist() == [False] * (len(own) - 1) + [True]
        if part.module_id == "rower":
            assert [it[0] for it in own.actions_for_env] == [it["action"][0] for it in expected]
    as_episodes = log_dataset(log, "old", tmp_path / "episodes", format="episodes")
    assert as_episodes["steps"] == summary["steps"]


def test_a_team_agrees_with_its_own_log_and_another_does_not(played):
    log, games = played
    counts = {a: sum(len(s.get(a, ())) for s, _ in of_old(games).values()) for a in FIXED}
    same = log_replay(log, Agents(crew().team), policy="old")
    assert (same["agreement"], same["passed_over"]) == (1, 0)
    assert same["decisions"] == sum(counts.values())
    other = log_replay(log, Agents(crew(1).team), policy="old")
    assert other["agreement"] < 0.8 and "cox" not in {it["agent_id"] for it in other["differences"]}
    one = log_replay(log, Policy(rower()), policy="old")
    assert (one["agreement"], one["decisions"]) == (1, counts["bow"] + counts["stern"])
    with pytest.raises(InputError, match=r"--module-id.*one of \['rower', 'cox'\]"):
        log_replay(log, lambda observation: observation, policy="old")
    rule = log_replay(log, lambda observation: observation, policy="old", module_id="cox")
    assert (rule["agreement"], rule["decisions"]) == (1, counts["cox"])
    joint = crew()
    joint.team.functions["rower"].joint = True
    with pytest.raises(InputError, match="depend on each other"):
        log_replay(log, Agents(joint.team))


def test_a_late_step_of_each_agent_is_explained(played):
    log, games = played
    for seed in (0, 1, 2, 4, 5):
        steps, _ = games[seed]
        last = max(it["env_t"] for own in steps.values() for it in own)
        found = log_show(log, f"e{seed}", step=last, source=Agents(crew().team))["influences"]
        acted = {agent for agent, own in steps.items() if own[-1]["env_t"] == last}
        assert {(it["agent_id"], it["agrees"]) for it in found} == {(it, True) for it in acted}


def test_any_reader_opens_it_and_compacting_changes_nothing(tmp_path):
    for seed in range(3):
        with logging(tmp_path, old=crew()) as (client, _):
            play(client.policy("old"), seed)
    before = [log_show(tmp_path, f"e{seed}") for seed in range(3)]
    rows = pd.read_parquet(tmp_path / "decisions" / "old")
    assert all(it.observation[it.module_id] is not None for it in rows.itertuples())
    assert log_compact(tmp_path)["removed"] >= 6
    assert [log_show(tmp_path, f"e{seed}") for seed in range(3)] == before


def lose(log, kind, step):
    """As a crash would."""
    for path in (log / kind).rglob("*.parquet"):
        table = pq.ParquetFile(path).read()
        pq.write_table(table.filter(pc.field("step") != step), path)


def in_turns(policy, name, length=4):
    episode, rng = policy.episode(name), np.random.default_rng(0)
    for step in range(length):
        episode.act_agents(observe(rng, ["stern" if step == 1 else "bow"]))
        episode.reward({"bow": 1, "stern": 2}, step == length - 1, False, {})


@pytest.mark.parametrize(
    ("kind", "step", "fault", "replayed"),
    [
        ("decisions", 0, "missing_step", 0),
        ("decisions", 1, "missing_step", 1),
        ("decisions", 3, "missing_step", 3),
        ("rewards", 1, "missing_reward", 4),
        ("rewards", 3, "unfinished", 4),
    ],
)
def test_a_lost_step_of_any_agent_leaves_the_episode_out(tmp_path, kind, step, fault, replayed):
    with logging(tmp_path, old=crew()) as (client, _):
        in_turns(client.policy("old"), "game")
    lose(tmp_path, kind, step)
    [old] = log_compare(tmp_path, "old")["results"]
    assert (old["episodes"], old["left_out"][fault]) == (0, 1)
    assert log_show(tmp_path, "game")["left_out"] == fault
    if replayed:
        again = log_replay(tmp_path, Agents(crew().team))
        assert (again["agreement"], again["decisions"]) == (1, replayed)
    if kind == "rewards":  # what an agent earned while it waited may have gone with them
        with pytest.raises(InputError, match="no whole episode"):
            log_dataset(tmp_path, "old", tmp_path / "out")


@pytest.mark.parametrize("step", range(3))
def test_only_games_that_lost_no_step_count_whatever_their_agents_earned(played, tmp_path, step):
    log, games = shutil.copytree(played[0], tmp_path / "log"), of_old(played[1])
    for kind in ("decisions", "refusals"):
        lose(log, kind, step)
    whole = {f"e{seed}" for seed in games if Regatta(seed).length <= step}
    [old, _] = log_compare(log, "old")["results"]
    assert old["episodes"] == len(whole)
    if whole:
        log_dataset(log, "old", tmp_path / "out")
        assert set(pd.read_parquet(tmp_path / "out" / "episodes").episode_id) == whole


def test_a_step_in_which_nobody_acted_is_no_refusal_even_if_every_decision_is_lost(tmp_path):
    with logging(tmp_path, old=crew()) as (client, _):
        episode = client.policy("old").episode("game")
        episode.act_agents(observe(np.random.default_rng(0), ["bow"]))
        episode.reward({"bow": 1})
        episode.act_agents({})
    lose(tmp_path, "decisions", 0)
    [old] = log_compare(tmp_path, "old")["results"]
    assert {name for name, count in old["left_out"].items() if count} == {"missing_step"}


def test_the_lost_rewards_of_a_step_in_which_nobody_acted_are_missed(tmp_path):
    with logging(tmp_path, old=crew()) as (client, _):
        episode = client.policy("old").episode("game")
        for step, seen in enumerate([{"bow": ROW}, {}, {"bow": ROW}]):
            episode.act_agents(seen)
            episode.reward({}, step == 2, False, {})
    assert log_show(tmp_path, "game")["left_out"] is None
    lose(tmp_path, "rewards", 1)
    assert log_show(tmp_path, "game")["left_out"] == "missing_reward"


@pytest.mark.parametrize("leaves", ["bow", "stern"])
def test_show_and_compare_give_one_reason_where_agents_have_several(tmp_path, leaves):
    with logging(tmp_path, old=crew()) as (client, _):
        episode = client.policy("old").episode("game")
        for step in range(2):
            episode.act_agents({"bow": ROW, "stern": ROW})
            episode.reward({}, {leaves: step == 1}, False, {})
    lose(tmp_path, "rewards", 0)
    assert log_compare(tmp_path, "old")["results"][0]["left_out"]["unfinished"] == 1
    assert log_show(tmp_path, "game")["left_out"] == "unfinished"


def test_a_refusal_counts_against_its_policy_unless_a_retry_is_answered(tmp_path):
    wrong = {"mate": ROW}
    with logging(tmp_path, old=crew(), new=crew(1)) as (client, _):
        old, new = client.policy("old"), client.policy("new")
        for policy, name, step in [(old, "retried", 1), (new, "passed on", 0), (new, "lost", 0)]:
            with pytest.raises(InputError):
                policy.act_agents(wrong, state=None, episode_id=name, step=step, tags={"a": "b"})
        for name in ("retried", "passed on"):
            in_turns(old, name)
        new.act_agents({"bow": ROW}, state=None, episode_id="moved", step=0)
        old.act_agents({"stern": ROW}, state=None, episode_id="moved", step=1)
    old, new = log_compare(tmp_path, "old")["results"]
    assert (old["episodes"], sum(old["left_out"].values())) == (1, 0)
    assert (new["left_out"]["refused"], new["left_out"]["changed_policy"]) == (2, 1)
    assert log_show(tmp_path, "lost")["steps"][0]["refusal"] == "invalid_input"
    assert log_dataset(tmp_path, "old", tmp_path / "out")["episodes"] == 2


def test_since_takes_a_team_by_when_its_first_agent_began(tmp_path):
    with logging(tmp_path, old=crew()) as (client, _):
        across = client.policy("old").episode("across")
        across.act_agents({"bow": ROW})
        across.reward({})
        in_turns(client.policy("old"), "after")
        across.act_agents({"stern": ROW})
        across.reward({}, True, False, {})
    since = log_show(tmp_path, "after")["steps"][0]["time"]
    [old] = log_compare(tmp_path, "old", since=since)["results"]
    assert (old["episodes"], old["mean_return"], sum(old["left_out"].values())) == (1, 6, 0)


def test_rewards_are_checked_against_their_agents_spaces(tmp_path):
    reward = {"episode_id": "e", "step": 0, "reward": 1, "terminated": True, "observation": ROW}
    with logging(tmp_path, old=crew()) as (_, url), httpx.Client(trust_env=False) as http:

        def detail(**fields):
            return http.post(f"{url}/old/rewards", json=reward | fields).json().get("detail")

        assert detail(agent_id="bow") is None
        assert detail().startswith("agent_id: expected the agent that earned it")
        assert detail(agent_id="mate").startswith("agent_id: expected one of the agents")
        assert detail(agent_id="cox").startswith("observation: expected a dict")


def test_a_shared_module_logs_both_ways_of_asking(tmp_path):
    with logging(tmp_path, swarm=team({"shared": linear()}, default="shared")) as (client, _):
        together, single = (client.policy("swarm").episode(agent_id=it) for it in (None, "lone"))
        assert together.act_agents({0: ROW, 1: ROW}).actions.keys() == {0, 1}
        together.reward({0: 1, 1: 3}, {0: True, 1: True}, {}, {0: ROW, 1: ROW})  # as PettingZoo
        single.act(ROW)
        single.reward(4, True, False, ROW)
    assert together.done and log_compare(tmp_path, "swarm")["results"][0]["mean_return"] == 3
    rows = pd.read_parquet(tmp_path / "decisions").fillna("")
    assert rows[["agent_id", "module_id"]].values.tolist() == [
        ["0", "shared"],
        ["1", "shared"],
        ["lone", ""],
    ]
    assert log_replay(tmp_path, Policy(linear()))["decisions"] == 3


def test_self_play_is_replayed_with_the_sides_that_it_had(tmp_path):
    def league():
        modules = {"a": linear(), "b": linear(1)}
        return team(modules, mapping=lambda agent, episode: "ab"[(hash(episode) + len(agent)) % 2])

    rng = np.random.default_rng(0)
    with logging(tmp_path, league=league()) as (client, _):
        for _ in range(20):
            episode = client.policy("league").episode()
            episode.act_agents(seen := observe(rng, ["x", "yy"]))
            episode.reward({"x": 1}, True, False, seen)
    assert log_replay(tmp_path, Agents(league().team))["agreement"] == 1
    assert log_replay(tmp_path, Policy(linear()), module_id="a")["decisions"] == 20
    assert log_dataset(tmp_path, "league", tmp_path / "out")["episodes"] == 40


def test_teams_that_group_their_agents_differently_are_compared(tmp_path):
    modules = {"left": rower(), "right": rower(1), "steers": echo(ORDERS)}
    apart = team(modules, fixed=dict(zip(FIXED, modules, strict=True)), version="2" * 16)
    other = team({"a": linear(), "b": echo(ORDERS)}, fixed={"bow": "a", "stern": "a"})
    with logging(tmp_path, old=crew(), apart=apart, other=other) as (client, _):
        for name in ("old", "apart", "other"):
            in_turns(client.policy(name), name)
        described = {it["id"]: it for it in client.policies()}
    assert [it["policy"] for it in log_compare(tmp_path, "old")["results"]] == ["old", "apart"]
    assert not mixes_spaces([described["old"], described["apart"]])
    assert mixes_spaces([described["old"], described["other"]])


def test_drift_is_sought_in_each_module(tmp_path):
    modules = {"a": linear(), "b": linear(1)}
    rng = np.random.default_rng(0)
    with logging(tmp_path, pair=team(modules, fixed={"x": "a", "y": "b"})) as (client, _):
        policy = client.policy("pair")
        for number in range(600):
            seen = observe(rng, "xy")
            seen["y"][2] *= 1000 if number > 450 else 1
            policy.act_agents(seen, episode_id=f"e{number}", step=0)
    assert [it["field"] for it in log_report(tmp_path)["drift"]] == ["b.observation[2]"]


def test_a_replay_forgets_a_step_whose_answer_came_too_late(tmp_path):
    seen, named = {"bow": ROW, "stern": ROW}, {"episode_id": "e", "prev_rewards": {"stern": 1}}
    with logging(tmp_path, old=crew()) as (client, _):
        act = partial(client.policy("old").act_agents, **named)
        state = act(seen, state=None, step=0).state
        act({"bow": ROW}, state=state, step=1)
        state = act({"stern": ROW}, state=state, step=2, prev_actions={"bow": [-7]}).state
        assert act(seen, state=state, step=3).actions["bow"] == -6.5
    again = log_replay(tmp_path, Agents(crew().team))
    assert (again["agreement"], again["decisions"]) == (1, 6)


def test_a_split_tags_and_each_requests_id_are_logged(tmp_path):
    split = "live:new=0.25,old=0.75"

    async def ask(url):
        async with httpx.AsyncClient(trust_env=False) as http, AsyncClient(url) as client:
            episode = (await client.policy("old")).episode("awaited")
            await episode.act_agents({"bow": ROW})
            await episode.reward({"bow": 2}, {"__all__": True}, {}, {})
            first = {"observations": {"bow": ROW, "stern": ROW}, "state": None, "step": 0}
            posts = (
                http.post(
                    f"{url}/v1/policies/old/act_agents?split={split}",
                    json=first | {"episode_id": name, "tags": {"site": name}},
                    headers={"x-request-id": name},
                )
                for name in "abcdefgh"
            )
            await asyncio.gather(*posts)

    with logging(tmp_path, old=crew()) as (_, url):
        asyncio.run(ask(url.removesuffix("/v1/policies")))
    assert log_show(tmp_path, "awaited")["return"] == 2
    for name in "abcdefgh":
        steps = log_show(tmp_path, name)["steps"]
        logged = [(it["request_id"], it["tags"], it["probability"]) for it in steps]
        assert logged == [(name, {"site": name}, 0.75)] * 2


def test_a_stored_log_of_several_modules_still_opens():
    log = Path(__file__).parent / "stored_team_v2"
    steps, earned = log_show(log, "e1")["steps"], log_compare(log, "old")["results"][0]
    assert {it["module_id"] for it in steps} == {"rower", "cox", None}
    assert (earned["episodes"], sum(earned["left_out"].values())) == (3, 0)
    assert log_replay(log, Agents(crew().team))["agreement"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reward": 1}, "reward: expected a dict by agent"),
        ({"reward": {"mate": 1}}, "reward: expected one of the agents"),
        ({"reward": {"bow": "1"}}, r"reward\['bow'\]: expected a finite number"),
        ({"terminated": {"bow": True}}, "expected the env's last observations"),
        ({"truncated": True, "observation": {"bow": [1]}}, r"observation\['bow'\]: expected"),
        ({"info": {"cost": 1}}, "info: expected one of the agents"),
        ({"applied_action": {"stern": [0]}}, "expected agents that got an action"),
    ],
)
def test_a_wrong_report_is_refused_and_can_be_made_again(tmp_path, arguments, message):
    with logging(tmp_path, old=crew()) as (client, _):
        episode = client.policy("old").episode("e")
        episode.act_agents({"bow": ROW})
        with pytest.raises(InputError, match=message):
            episode.reward(**{"reward": {}} | arguments)
        with pytest.raises(InputError, match="either with act_agents"):
            episode.act(ROW)
        episode.reward({"bow": 1}, True, False, {})
    assert log_show(tmp_path, "e")["left_out"] is None
