"""A self-play mapping gives the two sides to two modules, however the agents are asked about."""

import functools
import random

import numpy as np
import pytest
from gymnasium.spaces import Box
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import policyserve
from parity.training import algorithm_of
from parity.zoo import cases
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.policy.agents import agent_states
from policyserve.rollouts.players.lineup import Lineup

SEEN = np.ones(2, np.float32)
SIDES = ("main", "rival")


class Duel(MultiAgentEnv):
    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = [0, 1]
        self.observation_spaces = self.action_spaces = dict.fromkeys([0, 1], Box(-1, 1, (2,)))

    def reset(self, *, seed=None, options=None):
        return {0: SEEN, 1: SEEN}, {}

    def step(self, actions):
        return {0: SEEN, 1: SEEN}, {0: 0.0, 1: 0.0}, {"__all__": True}, {"__all__": False}, {}


def by_number(agent, episode, **_):
    return "main" if episode.episode_id % 2 == agent else "rival"


def by_hash(agent, episode, **_):
    return "main" if hash(episode.id_) % 2 == agent else "rival"


def by_lot(agent, episode, **_):
    return (
        "main" if episode.custom_data.setdefault("main", random.randrange(2)) == agent else "rival"
    )


MAPPINGS = {"old": by_number, "hash": by_hash, "lot": by_lot}


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    """From a mapping's name to its checkpoint, and a function that tells who gave an action."""

    @functools.cache
    def build(name):
        folder, new = tmp_path_factory.mktemp(name), name != "old"
        config = (
            PPOConfig()
            .api_stack(enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new)
            .environment(Duel, disable_env_checking=True)
            .env_runners(num_env_runners=0)
            .multi_agent(policies=set(SIDES), policy_mapping_fn=MAPPINGS[name])
            .debugging(log_level="ERROR", log_sys_usage=False)
        )
        with algorithm_of(config) as algorithm:
            algorithm.save_checkpoint(str(folder))
        own = {side: policyserve.load(folder, module_id=side).act(SEEN).action for side in SIDES}
        return folder, lambda action: min(SIDES, key=lambda s: np.abs(own[s] - action).sum())

    return build


@pytest.mark.parametrize("key", [int, str])
@pytest.mark.parametrize("name", cases(MAPPINGS, quick=["old"]))
def test_each_episode_has_both_sides(game, name, key):
    folder, who = game(name)
    agents, together, in_turns = policyserve.load_agents(folder), set(), set()
    for n in range(40):
        actions = agents.act_agents({key(0): SEEN, key(1): SEEN}, state=None).actions
        together.add(tuple(map(who, actions.values())))
        first = agents.act_agents({key(0): SEEN}, state=None, seed=2 * n)
        second = agents.act_agents({key(1): SEEN}, state=first.state, seed=2 * n + 1)
        in_turns.add((who(first.actions[key(0)]), who(second.actions[key(1)])))
    assert together == in_turns == {SIDES, SIDES[::-1]}


@pytest.mark.parametrize("name", cases(MAPPINGS, quick=["old"]))
def test_evaluation_seats_both_sides_and_a_seed_gives_the_same_seats_to_a_caller(game, name):
    folder, who = game(name)
    agents, lineup = policyserve.load_agents(folder), Lineup.of(open_checkpoint(folder), None, {})
    for seed in range(20):
        random.seed(seed)
        seats = [lineup.module_for(agent, seed) for agent in (0, 1)]
        random.seed(seed)
        actions = agents.act_agents({0: SEEN, 1: SEEN}, state=None, seed=seed).actions
        assert sorted(seats) == list(SIDES)
        assert seats == list(map(who, actions.values()))


def test_a_token_that_names_no_episode_keeps_its_seats(game):
    folder, who = game("old")
    agents = policyserve.load_agents(folder)
    state = agent_states.to_token(agents.version, {"0": agent_states.AgentState("rival")}, None)
    played = [agents.act_agents({0: SEEN}, state=state, seed=n).actions[0] for n in range(8)]
    assert set(map(who, played)) == {"rival"}
