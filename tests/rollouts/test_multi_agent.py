"""Turns, rewards and endings are held to RLlib's own MultiAgentEpisode."""

from collections import defaultdict

import numpy as np
import pytest

from jobs.toy_envs import Table
from jobs.toy_jobs import returns, rows_in, run, walker
from policyserve import EnvError, InputError
from policyserve.policy.policy import Policy
from policyserve.rollouts.players.lineup import Lineup

MODULES = {"first": walker(1), "rest": walker(2)}


def seat(agent, episode_id):
    return "first" if agent == "north" else "rest"


def play_in_rllib_episode(seed):
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

    env, episode, states = Table(), MultiAgentEpisode(), defaultdict(lambda: None)
    observations, _ = env.reset(seed=seed)
    episode.add_env_reset(observations=observations)
    while not episode.is_done:
        actions = {}
        for agent in [agent for agent in observations if agent in episode.get_agents_to_act()]:
            own = episode.agent_episodes[agent]
            step = Policy(MODULES[seat(agent, "")]).act(
                observations[agent],
                state=states[agent],
                prev_reward=own.get_rewards(-1) if len(own) else None,
            )
            actions[agent], states[agent] = step.action, step.state
        observations, rewards, terminateds, truncateds, _ = env.step(actions)
        episode.add_env_step(
            observations, actions, rewards, terminateds=terminateds, truncateds=truncateds
        )
    return episode


def test_steps_and_returns_match_rllibs_episodes(tmp_path):
    summary = run(
        tmp_path, "Table", policies=[Lineup(MODULES, seat)], episodes=80, record="columns"
    )
    result, recorded = summary["results"][0], defaultdict(list)
    for module in MODULES:
        for row in rows_in(tmp_path / "steps" / module):
            assert seat(row["agent_id"], "") == module
            recorded[row["eps_id"], row["agent_id"]].append(row)
    for index in range(80):
        episode = play_in_rllib_episode(index)
        assert result["lengths"][index] == len(episode)
        assert result["returns"][index] == pytest.approx(episode.get_return())
        for agent, own in episode.agent_episodes.items():
            rows = recorded.pop((index, str(agent)))
            assert [row["t"] for row in rows] == list(range(len(own)))
            assert [row["actions"] for row in rows] == own.get_actions()
            assert [row["rewards"] for row in rows] == pytest.approx(own.get_rewards())
            seen = [row["obs"] for row in rows] + [rows[-1]["new_obs"]]
            np.testing.assert_array_equal(seen, own.get_observations())
            assert rows[-1]["terminateds"] == own.is_terminated
            assert rows[-1]["terminateds"] or rows[-1]["truncateds"]
            assert result["agent_returns"][str(agent)][index] == pytest.approx(own.get_return())
    assert not recorded


def test_max_steps_closes_the_step_of_every_agent_that_was_waiting(tmp_path):
    summary = run(tmp_path, "Table", max_steps=3, record="columns")
    rows = rows_in(tmp_path / "steps")
    last = {(row["eps_id"], row["agent_id"]): row for row in rows}
    assert all(row["terminateds"] or row["truncateds"] for row in last.values())
    assert sum(row["rewards"] for row in rows) == pytest.approx(sum(returns(summary)))
    assert max(summary["results"][0]["lengths"]) == 3


def test_agents_draw_apart_and_by_seed(tmp_path):
    everything = returns(run(tmp_path / "all", "Table", explore=True))
    assert (
        returns(run(tmp_path / "one", "Table", explore=True, seed=9, episodes=1))
        == everything[9:10]
    )


def test_assigned_agents_stand_in_for_a_mapping(tmp_path):
    assigned = Lineup(MODULES, None, {"north": "first", "east": "rest", "3": "rest"})
    summary = run(tmp_path / "all", "Table", policies=[assigned, Lineup(MODULES, seat)])
    assert returns(summary, 0) == returns(summary, 1)
    with pytest.raises(InputError, match=r"No module plays .*--agent AGENT=MODULE"):
        run(tmp_path / "some", "Table", policies=[Lineup(MODULES, None, {"north": "first"})])


@pytest.mark.parametrize(("env", "message"), [("Table", "'north', 'east'"), ("Walk", "one agent")])
def test_an_assignment_to_an_agent_that_the_env_lacks_is_refused(tmp_path, env, message):
    with pytest.raises(InputError, match=f"--agent nroth=rest: .*{message}"):
        run(tmp_path, env, policies=[Lineup(MODULES, seat, {"nroth": "rest"})])


def test_a_mapping_by_episode_hash_is_the_same_in_every_process(run_python):
    code = (
        "from policyserve.rollouts.players.lineup import Lineup;"
        "lineup = Lineup(dict.fromkeys('ab'), lambda agent, id_: 'ab'[hash(id_) % 2]);"
        "print(''.join(lineup.module_for(0, seed) for seed in range(40)))"
    )
    lineup = Lineup(dict.fromkeys("ab"), lambda agent, id_: "ab"[hash(id_) % 2])
    sides = "".join(lineup.module_for(0, seed) for seed in range(40))
    assert set(sides) == {"a", "b"}
    assert run_python("-c", code).stdout.strip() == sides


def test_several_modules_cannot_play_a_single_agent_env(tmp_path):
    with pytest.raises(EnvError, match="--module-id"):
        run(tmp_path, policies=[Lineup(MODULES, seat)])
