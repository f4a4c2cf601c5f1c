"""Play multi-agent episodes, simultaneous or turn-based, by the rules of RLlib's episodes.

An agent acts whenever it is given an observation. Its step ends at its next observation, or when
it is done, and earns every reward that it got in between. Rewards before its first turn count for
nothing. `SamplerRules` says where the old API stack differs.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from policyserve import nests
from policyserve.errors import EnvError
from policyserve.nests import Array, Nest
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.rollouts.envs.pool import (
    EnvFault,
    check_env_order,
    read_reward,
    stack_observations,
)
from policyserve.rollouts.episodes import (
    Ending,
    EpisodeResult,
    Play,
    actions_for_envs,
    decision_columns,
)
from policyserve.rollouts.players.lineup import PolicyActor, draw_seeds
from policyserve.wire.observations import describe_value

_ALL = "__all__"


@dataclass(slots=True)
class _Agent:
    id: Any
    module: str
    actor: PolicyActor
    scored: bool
    memory: Array | None
    observation: Nest = None
    """Like `memory` and `decision`, a batch of one row."""
    decision: dict[str, Nest] | None = None
    """Set from its action until that step ends."""
    steps: int = 0
    reward: float = 0.0
    total_reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    done: bool = False


@dataclass(slots=True)
class _Game:
    env: Any
    index: int
    seed: int
    steps: int = 0
    agents: dict[Any, _Agent] = field(default_factory=dict)
    to_act: list[_Agent] = field(default_factory=list)
    actions: dict[Any, Any] = field(default_factory=dict)
    just_done: list[_Agent] = field(default_factory=list)
    """Those that the last step ended, and gave a last observation."""
    outside_steps: dict[Any, float] = field(default_factory=dict)
    """By agent, the rewards that count although they belong to none of its steps."""


_Turns = list[tuple[_Game, _Agent]]


class MultiAgentPlayer:
    def __init__(self, play: Play) -> None:
        self._play = play
        self._waiting = iter(play.indices)
        self._checked: set[tuple[Any, str]] = set()
        self._rows: dict[str, list[tuple[str, dict[str, Nest]]]] = defaultdict(list)

    def run(self) -> None:
        play = self._play
        seeds = [play.first_seed + index for index in play.indices[: play.width]]
        play.pool.ask_resets(starting := play.pool.envs[: len(seeds)], seeds)
        games = [game for env in starting if (game := self._start(env))]
        while games:
            self._decide(games)
            results = play.step(
                [game.env for game in games],
                [game.actions for game in games],
                np.array([game.seed for game in games]),
                np.array([game.steps for game in games]),
            )
            going = [self._advance(*each) for each in zip(games, *results, strict=True)]
            self._flush_rows()
            after = (g if on else self._start(g.env) for g, on in zip(games, going, strict=True))
            games = [game for game in after if game]

    def _start(self, env: Any) -> _Game | None:
        index = next(self._waiting, None)
        if index is None:
            return None
        game = _Game(env, index, self._play.first_seed + index)
        for agent_id, value in _by_agent(self._play.start(env, index)).items():
            agent = self._admit(game, agent_id)
            agent.observation = self._read(game, agent, value, None)
            game.to_act.append(agent)
        return game

    def _admit(self, game: _Game, agent_id: Any) -> _Agent:
        lineup, scored = self._play.lineup.side_of(agent_id), self._play.lineup.is_scored(agent_id)
        module = lineup.module_for(agent_id, game.seed)
        if (agent_id, module) not in self._checked:
            lineup.check_fits(module, game.env, agent_id)
            self._checked.add((agent_id, module))
        actor = lineup.actors[module]
        memory = actor.memory.initial(1) if actor.memory else None
        game.agents[agent_id] = _Agent(agent_id, module, actor, scored, memory)
        return game.agents[agent_id]

    def _read(self, game: _Game, agent: _Agent, value: Any, step: int | None) -> Nest:
        space = agent.actor.observation_space
        stacked = stack_observations(space, [value], lambda _: (game.seed, step))
        check_env_order(agent.actor, value)
        return stacked

    def _decide(self, games: list[_Game]) -> None:
        turns = _Turns()
        for game in games:
            if self._play.rules.old_stack:  # an env may carry out actions in the dict's order
                modules = list(dict.fromkeys(agent.module for agent in game.to_act))
                game.to_act.sort(key=lambda agent: modules.index(agent.module))
            game.actions = dict.fromkeys(agent.id for agent in game.to_act)
            if any(agent.actor.joint for agent in game.to_act):
                self._decide_together(game)
            else:
                turns += [(game, agent) for agent in game.to_act]
        for its_turns in _by_actor(turns):
            self._decide_for(its_turns)

    def _decide_for(self, turns: _Turns) -> None:
        actor, batch = self._batch(turns)
        outcome = self._play.act(actor, batch, lambda i: (turns[i][0].seed, turns[i][0].steps))
        self._take(actor, turns, outcome)

    def _decide_together(self, game: _Game) -> None:
        acting, done = (_by_actor([(game, a) for a in of]) for of in (game.to_act, game.just_done))
        shares = [[self._batch(each) for each in group] for group in (acting, done)]
        outcomes = self._play.act_together(shares[0], shares[1], lambda _: (game.seed, game.steps))
        for (actor, _), turns, outcome in zip(shares[0], acting, outcomes, strict=True):
            self._take(actor, turns, outcome)

    def _batch(self, turns: _Turns) -> tuple[PolicyActor, Batch]:
        actor, agents = turns[0][1].actor, [agent for _, agent in turns]
        names = [str(agent.id) for agent in agents]
        batch = Batch(nests.concatenate([agent.observation for agent in agents]), len(agents))
        batch.prev_rewards, batch.agents = np.array([agent.reward for agent in agents]), names
        if actor.memory:
            batch.memory = nests.concatenate([agent.memory for agent in agents])
        if self._play.explore:
            seeds = np.array([game.seed for game, _ in turns])
            batch.seeds = draw_seeds(seeds, np.array([agent.steps for agent in agents]), names)
        return actor, batch

    def _take(self, actor: PolicyActor, turns: _Turns, outcome: PolicyOutput) -> None:
        columns = {} if self._play.logs is None else decision_columns(actor, outcome)
        for row, action in enumerate(actions_for_envs(outcome, len(turns))):
            (game, agent), only = turns[row], slice(row, row + 1)
            game.actions[agent.id], agent.reward = action, 0.0
            agent.decision = {name: nests.take(nest, only) for name, nest in columns.items()}
            agent.decision["env_t"] = np.array([game.steps])
            if outcome.memory is not None:
                agent.memory = outcome.memory[only]

    def _advance(self, game: _Game, *result: Any) -> bool:
        """Take in one env step. False if it was the episode's last."""
        observations, rewards, terminateds, truncateds = map(_by_agent, result)
        old_stack = self._play.rules.old_stack
        ending = _ending({} if old_stack else game.agents, terminateds, truncateds)
        if ending is None and game.steps + 1 >= self._play.max_steps:
            ending = "max_steps"
        for agent_id, value in rewards.items():
            self._reward(game, agent_id, read_reward(value, game.seed, game.steps))
        game.to_act, game.just_done = [], []
        for agent_id in {**observations, **game.agents}:
            terminated = bool(terminateds.get(agent_id)) or ending == "terminated"
            cut = ending == "truncated" or (ending == "max_steps" and not terminated)
            truncated = bool(truncateds.get(agent_id) or truncateds.get(_ALL)) or cut
            if agent_id not in game.agents and (terminated or truncated):
                continue
            agent = game.agents.get(agent_id) or self._admit(game, agent_id)
            if agent.done:
                continue
            agent.terminated, agent.truncated = (
                agent.terminated or terminated,
                agent.truncated or truncated,
            )
            if agent_id in observations or ending is not None or not old_stack:
                self._update(game, agent, observations.get(agent_id))
        game.steps += 1
        if ending is not None:
            self._end(game, ending)
        return ending is None

    def _reward(self, game: _Game, agent_id: Any, reward: float) -> None:
        rules, agent = self._play.rules, game.agents.get(agent_id)
        if agent is not None and not agent.done:
            agent.reward += reward
        elif rules.counts_every_reward:
            game.outside_steps[agent_id] = game.outside_steps.get(agent_id, 0.0) + reward
        elif agent is not None and reward and not rules.old_stack:
            what = f"the env rewarded the agent {agent_id!r}, which was already done."
            raise EnvFault.at(game.seed, game.steps, what)

    def _end(self, game: _Game, ending: Ending) -> None:
        returns = {str(agent.id): agent.total_reward for agent in game.agents.values()}
        for agent_id, reward in game.outside_steps.items():
            returns[str(agent_id)] = returns.get(str(agent_id), 0.0) + reward
        ours, theirs = (
            sum(
                value
                for name, value in returns.items()
                if self._play.lineup.is_scored(name) == side
            )
            for side in (True, False)
        )
        self._play.end(
            EpisodeResult(game.index, game.seed, ours, game.steps, ending, returns, theirs)
        )

    def _update(self, game: _Game, agent: _Agent, value: Any) -> None:
        terminated, truncated = agent.terminated, agent.truncated
        agent.done = terminated or truncated
        if value is None and not agent.done:
            return
        # An agent that ends with no observation repeats its last one, as in RLlib.
        latest = agent.observation if value is None else self._read(game, agent, value, game.steps)
        if agent.decision is not None:
            if self._play.logs is not None and agent.scored:
                row = {
                    "eps_id": np.array([game.index]),
                    "t": np.array([agent.steps]),
                    "seed": np.array([game.seed]),
                    "obs": agent.observation,
                    **agent.decision,
                    "rewards": np.array([agent.reward]),
                    "new_obs": latest,
                    "terminateds": np.array([terminated]),
                    "truncateds": np.array([truncated]),
                }
                self._rows[agent.module].append((str(agent.id), row))
            agent.total_reward += agent.reward
            agent.steps += 1
        agent.observation, agent.decision = latest, None
        if not agent.done:
            game.to_act.append(agent)
        elif value is not None:
            game.just_done.append(agent)

    def _flush_rows(self) -> None:
        for module, named_rows in self._rows.items():
            agents, rows = zip(*named_rows, strict=True)
            columns = {name: nests.concatenate([row[name] for row in rows]) for name in rows[0]}
            self._play.log(module).append(columns, agents)
        self._rows.clear()


def _by_actor(turns: _Turns) -> list[_Turns]:
    grouped: dict[tuple[str, int], _Turns] = defaultdict(list)
    for turn in turns:
        grouped[turn[1].module, id(turn[1].actor)].append(turn)
    return list(grouped.values())


def _ending(
    known: Mapping[Any, _Agent], terminateds: Mapping[Any, Any], truncateds: Mapping[Any, Any]
) -> Ending | None:
    """An episode also ends once all the `known` agents are done."""
    if terminateds.get(_ALL):
        return "terminated"
    agents = known.values()
    if agents and all(a.done or terminateds.get(a.id) or truncateds.get(a.id) for a in agents):
        some_terminated = any(a.terminated or terminateds.get(a.id) for a in agents)
        return "terminated" if some_terminated else "truncated"
    return "truncated" if truncateds.get(_ALL) else None


def _by_agent(value: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise EnvError(
            f"A multi-agent env returns dicts by agent ID, but this one gave "
            f"{describe_value(value)}. Check --env."
        )
    return value
