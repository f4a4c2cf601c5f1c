"""Toy policies with every kind of space and of need, for the tests of their OpenAPI documents."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from api.toy_policies import Site, echo, linear
from policyserve.policy.agents.served import TeamFunction
from policyserve.policy.agents.team import Team
from policyserve.policy.state.memory import Lookback
from policyserve.policy.transforms import Transform
from policyserve.spaces import Repeated, Simplex

EVERY_KIND = Dict(
    grid=Box(0, 255, (2, 2, 3), np.uint8),
    level=Box(-1, 1, ()),
    gear=Discrete(3, start=-1),
    dials=MultiDiscrete([2, 5]),
    switches=MultiBinary(2),
    shares=Simplex((2,)),
    pair=Tuple([Discrete(2), Box(0, 1, (1,), np.bool_)]),
    note=Text(5),
    queue=Sequence(Discrete(4)),
    stacked=Sequence(Dict(at=Box(0, 1, (2,))), stack=True),
    units=Repeated(Dict(health=Discrete(100)), 2),
)


class Needy(Transform):
    name, agents, lookback = "needy", ("red", "blue"), Lookback(rewards=1)

    def apply(self, turn):
        pass

    def describe(self):
        return self.name


def team(functions, **options):
    options = {"agent_ids": (), "fixed": {}, "mapping": None, "version": "0" * 16} | options
    return TeamFunction(Team(functions=functions, **options))


def typed_site(**options):
    modules = {"rower": linear(recurrent=True), "cox": echo(Discrete(3))}
    fixed = {"bow": "rower", "stern": "rower", "cox": "cox"}
    functions = {
        "plain": linear(),
        "every": echo(EVERY_KIND),
        "needy": replace(linear(), input_transforms=[Needy()], version="1" * 16),
        "crew": team(modules, agent_ids=tuple(fixed), fixed=fixed),
        "swarm": team({"shared": linear()}, default="shared"),
    }
    return Site(functions, {"live": {"plain": 9, "needy": 1}}, **options)
