"""Env steps that are read and computed together get what each would get alone."""

import json

import httpx
import numpy as np
import pytest

from api.hosted import Caller, host, hosting, post
from api.toy_policies import Site, linear, serving
from api.toy_teams import FIXED, crew, observe, rower
from api.typed_policies import team
from policyserve import Agents, InputError, Policy, StateVersionError, nests
from policyserve.api.limits import Limits
from policyserve.api.v1.team_actions import TeamActions
from policyserve.policy.batch import Batch

ROW = [1.0, 2.0, 3.0, 4.0]


def count_passes(function):
    """The rows of each forward pass, by module."""
    sizes = {module: [] for module in function.team.functions}
    for module, own in function.team.functions.items():

        def run(inputs, *rest, run=own.network.run, module=module):
            sizes[module].append(len(nests.leaves(inputs["obs"])[0]))
            return run(inputs, *rest)

        own.network.run = run
    return sizes


def random_requests(agents, seed, count):
    """Each is some way into an episode of its own."""
    rng, requests = np.random.default_rng(seed), []
    for number in range(count):
        request = {"state": None}
        for step in range(rng.integers(1, 4)):
            if step:
                request = {"state": agents.act_agents(**request).state}
                request["prev_rewards"] = {a: rng.normal() for a in FIXED if rng.random() < 0.7}
            due = rng.permutation(list(FIXED))[: rng.integers(4)].tolist()
            request["observations"] = nests.to_plain(observe(rng, due))
            request["done"] = [agent for agent in due if rng.random() < 0.1]
            if rng.random() < 0.3:
                request["prev_actions"] = {"bow": [rng.uniform(-9, 9)]}
            request["explore"] = bool(rng.random() < 0.5)
            named = {"episode_id": f"e{number}", "step": step, "tags": {"site": "a"}}
            request |= named if rng.random() < 0.5 else {"seed": int(rng.integers(2**40))}
        requests.append(request)
    return requests


def alone(agents, request):
    step = agents.act_agents(**request)
    return {"actions": nests.to_plain(step.actions), "state": step.state, "version": step.version}


@pytest.mark.parametrize("seed", range(5))
def test_steps_in_a_batch_get_what_they_get_alone(seed):
    function = crew()
    agents, route = Agents(function.team), TeamActions(function, Limits())
    requests, groups, kinds = random_requests(agents, seed, 60), {}, {}
    for request in requests:
        groups.setdefault(route.key(request), []).append(request)
    for group in groups.values():
        batch = route.read_many(group)
        assert batch.size % len(group) == 0
        kinds.setdefault(batch.kind, []).append((batch, group))
    assert len(kinds) == 2
    for parts in kinds.values():
        sizes = count_passes(counted := crew())
        output, row = counted(Batch.join([batch for batch, _ in parts])), 0
        assert [len(it) for it in sizes.values()] == [1, 1]
        for batch, group in parts:
            answers = nests.to_plain(route.write(batch, output, row))
            assert answers == [alone(agents, request) for request in group]
            row += batch.size


def test_a_bad_request_fails_alone_in_the_lane():
    agents = Agents(crew().team)
    requests = random_requests(agents, 0, 24)
    bad = {"observations": {"bow": [1], "stern": ROW}, "state": None}
    with hosting({"crew": host("crew", crew())}) as (url, ordinary):
        callers = [Caller(url) for _ in range(len(requests) + 1)]
        for caller, request in zip(callers, [bad, *requests], strict=True):
            caller.send(post("crew/act_agents", request))
        refusal, *answers = (json.loads(caller.answer()[2]) for caller in callers)
        for caller in callers:
            caller.__exit__()
    assert refusal["detail"].startswith("observations.bow: expected") and not ordinary
    assert answers == [alone(agents, request) for request in requests]


def test_every_other_way_of_asking_points_to_act_agents():
    tensor = {"name": "observation", "shape": [1, 4], "datatype": "FP32", "data": ROW}
    site = Site({"crew": crew(), "one": team({"a": linear()}, default="a")}, {"live": {"crew": 1}})
    with serving(site) as url, httpx.Client(base_url=url, trust_env=False) as http:
        example = http.get("/v1/policies/crew").json()["example_request"]
        answers = [
            http.post("/v1/policies/crew/act", json=example),
            http.post("/v1/policies/crew/act_batch", json=example),
        ]
        for name in ("crew", "live"):
            answers.append(http.get(f"/v2/models/{name}"))
            answers.append(http.post(f"/v2/models/{name}/infer", json={"inputs": [tensor]}))
        assert [(it.status_code, "act_agents" in it.text) for it in answers] == [(422, True)] * 6
        assert http.post("/v2/models/one/infer", json={"inputs": [tensor]}).is_success


def test_steps_of_agents_that_depend_on_each_other_are_never_joined():
    joint = linear()
    joint.joint = True
    route = TeamActions(team({"shared": joint}, default="shared"), Limits())
    requests = [{"observations": {"a": ROW, "b": ROW}} for _ in range(2)]
    assert len(set(map(route.key, requests))) == 2
    assert len({batch.kind for batch in [route.read(it) for it in requests]}) == 2


@pytest.mark.parametrize("joint", [False, True])
def test_an_agent_goes_on_from_what_was_done_though_it_waited(joint):
    function, policy = crew(), Policy(rower())
    function.team.functions["rower"].joint = joint
    agents = Agents(function.team)
    state = agents.act_agents({"bow": ROW}, state=None).state
    told = {"prev_actions": {"bow": [-7]}, "prev_rewards": {"bow": 1}}
    state = agents.act_agents({"stern": ROW}, state=state, **told).state
    step = agents.act_agents({"bow": ROW}, state=state, prev_rewards={"bow": 2})
    state = policy.act(ROW, state=None).state
    expected = policy.act(ROW, state=state, prev_reward=3, prev_action=[-7])
    assert step.actions["bow"] == expected.action == -6.5
    after = agents.act_agents({"bow": ROW}, state=step.state, prev_rewards={})
    assert after.actions["bow"] == -6
    memory = agents.act_agents({"bow": ROW}, state=None, prev_actions={"bow": [-7]})
    assert memory.actions["bow"] == -6.5


def test_a_named_step_draws_as_act_does_and_keeps_its_sides():
    modules = {"a": linear(), "b": linear(1)}
    function = team(modules, mapping=lambda agent, episode: "ab"[hash(episode) % 2])
    agents, still = Agents(function.team), [0.0] * 4
    for number in range(20):
        named = {"episode_id": f"e{number}", "step": 0, "explore": True}
        first, again = (agents.act_agents({7: still}, state=None, **named) for _ in range(2))
        assert (first.actions, first.state) == (again.actions, again.state)
        assert first.actions[7] == Policy(linear()).act(still, agent_id=7, **named).action


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"step": -1}, "step: expected"),
        ({"episode_id": ""}, "episode_id: expected"),
        ({"tags": {"site": 7}}, r"tags\['site'\]"),
        ({"split": "wrong"}, "split: expected"),
        ({"prev_actions": [0]}, "prev_actions: expected a dict by agent"),
        ({"prev_actions": {"bow": [10]}}, r"prev_actions.bow\[0\]: expected a number from -9"),
        ({"prev_actions": {"mate": [0]}}, "prev_actions: expected one of the agents"),
        ({"prev_action": [0]}, "prev_actions"),
        ({"explore": 1}, "explore: expected"),
    ],
)
def test_a_wrong_field_is_named(fields, message):
    route, good = TeamActions(crew(), Limits()), {"observations": {"bow": ROW}, "state": None}
    with pytest.raises(InputError, match=message):
        route.read(good | fields)
    assert route.key(good | fields) != route.key(good) or not route.read_many([good, good | fields])


def test_a_stateless_team_refuses_the_token_of_one_that_it_replaced():
    token = Agents(crew().team).act_agents({"bow": ROW}, state=None).state
    route = TeamActions(team({"shared": linear()}, default="shared"), Limits())
    with pytest.raises(StateVersionError, match="keeps no state"):
        route.read({"observations": {"bow": ROW}, "state": token})
