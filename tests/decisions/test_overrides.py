"""Tags, measures and what was really done: from a caller, through a server, to a dataset."""

import json
import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import httpx
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from websockets.sync.client import connect

import policyserve
from api.toy_policies import Site, echo, serving
from policyserve import Client, InputError, Policy, UnavailableError
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.decisions.writer import DecisionLog
from policyserve.policy.networks.network import ACTIONS, STATE_IN, STATE_OUT
from policyserve.policy.old_stack_transforms import PREVIOUS_ACTION, FeedPreviousAction
from policyserve.policy.transforms import Clip, PerAgent, Unsquash
from policyserve.policy.unsquashing import bounds_of, to_module_actions
from policyserve.serving.rules.function import build_rule
from policyserve.spaces import to_json
from policyserve.wire.outcomes import MAX_MEASURES
from policyserve.wire.packing import MSGPACK, pack
from policyserve.wire.tags import MAX_TAGS

POWER = Box(0, 10, (1,))
SITE = {"site": "s07"}


class Drifting:
    """Its last action, plus a tenth of all that it has observed."""

    runtime, device, extras = "numpy", "cpu", frozenset()

    def __init__(self):
        self.initial_state = {"sum": np.zeros(1, np.float32)}

    def run(self, inputs, seeds, want_value):
        total = inputs[STATE_IN]["sum"] + inputs["obs"]
        return {ACTIONS: inputs[PREVIOUS_ACTION] + total / 10, STATE_OUT: {"sum": total}}


class Summing:
    def __init__(self):
        self.seen = [0.0]

    def __call__(self, observation):
        self.seen[0] += float(observation[0])
        return [self.seen[0] % 10]


class SummingWithALock:
    def __init__(self):
        self.total, self.lock = 0.0, threading.Lock()

    def act(self, observation):
        with self.lock:
            self.total += float(observation[0])
        return [self.total % 10]


def drifting(convert=Unsquash):
    return replace(
        echo(POWER),
        network=Drifting(),
        input_transforms=[FeedPreviousAction(POWER)],
        action_transforms=[convert(POWER)],
        version="d" * 16,
    )


def guarded(**guards):
    return echo(POWER).guarded({"max_change": 1} | guards)


@contextmanager
def logging_site(folder, function):
    """A fault in `site.faults` is "down", which the log never sees, or "late", which it does."""
    site, unlogged = Site({}, {"live": {"a": 1}}), []
    with closing(DecisionLog(str(folder), "a", function, 600, 2**26)) as log:

        def compute(batch):
            fault = site.faults.pop() if site.faults else None
            output = None if fault == "down" else log.decide(batch)
            if fault:
                unlogged.append(True)
                raise UnavailableError("late")
            return output, 0

        refuse = log.refuse
        log.refuse = lambda *refusal: (unlogged and unlogged.pop()) or refuse(*refusal)
        site.add("a", function, compute, log=log)
        with (
            serving(site) as url,
            Client(url, retries=0) as client,
            httpx.Client(trust_env=False) as http,
        ):
            site.url, site.client, site.http, http.base_url = url, client, http, url
            yield site


@pytest.mark.parametrize("name", ["a", "live"])
@pytest.mark.parametrize("how", ["act", "stream", "act_batch", "episode"])
def test_max_change_goes_on_from_a_fallback(tmp_path, name, how):
    with logging_site(tmp_path, guarded()) as site:
        policy = site.client.policy(name, stream=how == "stream", deadline=5, fallback=[2])
        episode, state, done = policy.episode(), None, []
        for fault in ["down", None, None, "late", "down", None, None]:
            site.faults += [fault]
            if how == "episode":
                action = episode.act([9]).action
            elif how == "act_batch":
                steps = policy.act_batch([[9]], states=state)
                action, state = steps.actions[0], steps.states
            else:
                step = policy.act([9], state=state)
                action, state = step.action, step.state
            done.append(action[0])
    assert done == [2, 3, 4, 2, 2, 3, 4]


def test_bounds_come_before_max_change():
    policy = Policy(guarded(low=5))
    assert policy.act([9], state=None, prev_action=[0]).action == 5
    steps = policy.act_batch([[9]] * 2, states=None, prev_actions=[None, [6]])
    assert steps.actions.tolist() == [[9], [7]]


def test_a_policy_reads_what_was_done_in_its_own_units():
    policy = Policy(drifting())
    first = policy.act([0], state=None)
    assert first.action == 5
    assert policy.act([0], state=first.state, prev_action=[8]).action == pytest.approx(8)


@pytest.mark.parametrize("guards", [{"strict": False}, {"high": 9}, {"max_change": 3}])
def test_to_be_told_its_own_action_changes_nothing(guards):
    policy, state, last = Policy(drifting().guarded(guards)), None, None
    for observation in np.random.default_rng(0).normal(0, 8, (40, 1)):
        told = policy.act(observation, state=state, prev_action=last)
        assert told.state == policy.act(observation, state=state).state
        state, last = told.state, told.action


def test_unsquashing_is_undone_for_each_agent():
    rng = np.random.default_rng(0)
    bounds = {"x": POWER, "y": Box(-3, 1, (1,))}
    transform = PerAgent({name: Unsquash(space) for name, space in bounds.items()})
    agents, own = rng.choice(["x", "y"], 20), rng.uniform(-1, 1, (20, 1)).astype(np.float32)
    given = np.array([Unsquash(bounds[a]).convert(it) for a, it in zip(agents, own, strict=True)])
    found = to_module_actions(bounds_of([transform]), given, agents)
    np.testing.assert_allclose(found, own, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_policy_replays_its_own_log_through_fallbacks_and_overrides(tmp_path, seed):
    rng, function = np.random.default_rng(seed), drifting().guarded({"max_change": 0.7})
    with logging_site(tmp_path, function) as site:
        policy = site.client.policy("a", deadline=5, fallback=[1])
        for _ in range(4):
            episode = policy.episode()
            for _ in range(12):
                site.faults += [rng.choice([None, None, None, "late", "down"])]
                episode.act(rng.normal(0, 0.3, 1))
                episode.reward(1, applied_action=[7] if rng.random() < 0.2 else None)
    replayed = policyserve.log_replay(tmp_path, Policy(function))
    assert (replayed["agreement"], replayed["passed_over"]) == (1, 0)


@pytest.mark.parametrize("rule", [Summing, SummingWithALock])
def test_a_rule_forgets_a_late_step_in_replay_as_it_did_in_service(tmp_path, rule):
    source = f"{__name__}:{rule.__name__}"
    with logging_site(tmp_path, build_rule(source, SourceOptions(), (to_json(POWER),) * 2)) as site:
        episode = site.client.policy("a", deadline=5, fallback=[1]).episode("e")
        for fault in ("late", None, "late", "late", None, "down", "late", None):
            site.faults += [fault]
            episode.act([1])
            episode.reward(1)
    replayed = policyserve.log_replay(tmp_path, source)
    assert (replayed["agreement"], replayed["decisions"]) == (1, 7)
    [shown] = policyserve.log_show(tmp_path, "e", step=7, source=source)["influences"]
    assert (shown["agrees"], shown["action"]) == (True, [3])


@pytest.mark.parametrize(("convert", "learnt"), [(Unsquash, [0.5, -0.8]), (Clip, [7.5, 1])])
def test_a_dataset_holds_what_was_done(tmp_path, convert, learnt):
    with logging_site(tmp_path / "log", drifting(convert)) as site:
        episode = site.client.policy("a", deadline=5, fallback=[1]).episode("e", tags=SITE)
        episode.act([0])
        episode.reward(1, info={"cost": np.float32(2), "broke": True}, applied_action=[7.5])
        site.faults += ["late"]
        episode.act([0])
        episode.reward(2)
        own = episode.act([0]).action
        episode.reward(3, True, False, [0], applied_action=own)
    summary = policyserve.log_dataset(tmp_path / "log", "a", tmp_path / "out", where=SITE)
    assert (summary["steps"], summary["overridden_steps"]) == (3, 2)
    steps = pd.read_parquet(tmp_path / "out" / "steps")
    np.testing.assert_allclose(np.ravel(list(steps["actions_for_env"])), [7.5, 1, 1], atol=1e-6)
    np.testing.assert_allclose(np.ravel(list(steps["actions"]))[:2], learnt, atol=1e-6)
    assert steps["rewards"].tolist() == [1, 2, 3]
    shown = policyserve.log_show(tmp_path / "log", "e")["steps"]
    assert shown[0]["info"] == {"cost": 2, "broke": 1}


def test_every_protocol_logs_tags(tmp_path):
    space = Dict(level=POWER, mode=Discrete(2))
    seen = {"level": [1], "mode": 0}

    def act(name):
        return {"observation": seen, "episode_id": name, "step": 0, "tags": {"by": name}}

    def tensor(name, datatype, data, *shape):
        return {"name": name, "datatype": datatype, "shape": [1, *shape], "data": data}

    def parts(of):
        return [tensor(f"{of}.level", "FP32", [1], 1), tensor(f"{of}.mode", "INT64", [0])]

    with logging_site(tmp_path, echo(space)) as site:
        post, path = site.http.post, "/v1/policies/a"
        post(f"{path}/act", json=act("json"))
        post(f"{path}/act", content=pack(act("msgpack")), headers={"content-type": MSGPACK})
        with connect(f"ws{site.url.removeprefix('http')}{path}/stream", proxy=None) as stream:
            stream.send(json.dumps(act("stream")))
            stream.recv()
        policy = site.client.policy("live")
        policy.act_batch([seen] * 2, episode_ids=["all", "b"], tags={"by": "all"})
        policy.act_batch([seen] * 2, episode_ids=["c", "each"], tags=[None, {"by": "each"}])
        inputs = [*parts("observation"), *parts("prev_action")]
        options = {"episode_id": "parameter", "tags": '{"by": "parameter"}'}
        post("/v2/models/a/infer", json={"inputs": inputs, "parameters": options})
        inputs += [tensor("tags", "BYTES", ['{"by": "tensor"}'])]
        post("/v2/models/a/infer", json={"inputs": inputs, "parameters": {"episode_id": "tensor"}})
        assert post(f"{path}/act", json=act("refused") | {"observation": 1}).status_code == 422
    for name in ("json", "msgpack", "stream", "all", "each", "parameter", "tensor", "refused"):
        [step] = policyserve.log_show(tmp_path, name)["steps"]
        assert step["tags"] == {"by": name}
        assert step["prev_action"] == (seen if name in ("parameter", "tensor") else None)
    assert policyserve.log_show(tmp_path, "c")["steps"][0]["tags"] is None


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with logging_site(tmp_path_factory.mktemp("log"), echo(POWER)) as site:
        yield site


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tags": dict.fromkeys("abcdefghi", "x")}, "tags: expected at most 8 tags, received 9"),
        ({"tags": {"site": "x" * 129}}, r"tags\['site'\]: expected a string of 1 to 128"),
        ({"tags": {"site": 7}}, r"tags\['site'\]: .* received int 7"),
        ({"tags": {"site": ["a"]}}, r"tags\['site'\]: .* received a list"),
        ({"tags": {"x" * 65: "a"}}, "tags: expected names of 1 to 64"),
        ({"tags": {"a=b": "c"}}, "without '=', received 'a=b'"),
        ({"tags": "site=s07"}, "tags: expected names with a text"),
        ({"prev_action": [11]}, r"prev_action\[0\]: expected a number from 0 to 10"),
    ],
)
def test_bad_fields_of_act_are_named(site, fields, message):
    for policy in (Policy(echo(POWER)), site.client.policy("a")):
        with pytest.raises(InputError, match=message):
            policy.act([1], **fields)
    if "tags" in fields:
        with pytest.raises(InputError, match=message):
            policy.episode(**fields)
        with pytest.raises(InputError, match=r"^tags\[1\]"):
            policy.act_batch([[1]] * 2, tags=[SITE, fields["tags"]])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"info": {"cost": "3"}}, "info['cost']: expected a finite number"),
        ({"info": {"cost": float("nan")}}, "info['cost']: expected a finite number"),
        ({"info": {"cost": None}}, "info['cost']: expected a finite number"),
        ({"info": {str(i): 1 for i in range(33)}}, "info: expected at most 32 measures"),
        ({"info": [1]}, "info: expected names with a number"),
        ({"applied_action": [-1]}, "applied_action[0]: expected a number from 0 to 10"),
        ({"applied_action": [1, 2]}, "applied_action: expected numbers of shape (1,)"),
    ],
)
def test_bad_fields_of_a_reward_are_named(site, fields, message):
    body = json.dumps({"rewards": [{"episode_id": "e", "step": 0, "reward": 1} | fields]})
    answer = site.http.post("/v1/policies/a/rewards", content=body)
    assert answer.status_code == 422
    assert answer.json()["detail"].startswith(f"rewards[0].{message}")
    episode = site.client.policy("a").episode()
    episode.act([1])
    with pytest.raises(InputError) as raised:
        episode.reward(1, **fields)
    assert str(raised.value).startswith(message)


@pytest.mark.parametrize("packed", [False, True])
def test_the_longest_batch_has_room_for_every_tag_and_measure(site, packed):
    def post(route, body):
        headers = {"content-type": MSGPACK if packed else "application/json"}
        content = pack(body) if packed else json.dumps(body)
        site.http.post(
            f"/v1/policies/a/{route}", content=content, headers=headers
        ).raise_for_status()

    tags, info = (
        dict.fromkeys(map(str, range(MAX_TAGS)), "x"),
        dict.fromkeys(map(str, range(MAX_MEASURES)), 1),
    )
    row = {"observations": [1], "tags": tags, "prev_actions": [1], "episode_ids": "e", "steps": 0}
    post("act_batch", {name: [value] * 4096 for name, value in row.items()})
    reward = {"episode_id": "e", "step": 0, "reward": 1, "info": info, "applied_action": [1]}
    post("rewards", {"rewards": [reward] * 4096})


@pytest.mark.parametrize("fields", ['"tags": {"a": "1", "a": "2"}', '"tags": {}, "tags": {}'])
def test_a_repeated_tag_is_refused(site, fields):
    answer = site.http.post("/v1/policies/a/act", content=f'{{"observation": [1], {fields}}}')
    assert "expected each key once" in answer.json()["detail"]


def test_the_policys_own_document_types_the_actions(site):
    schemas = site.http.get("/v1/policies/a/openapi.json").json()["components"]["schemas"]
    action = schemas["ActAnswer"]["properties"]["action"]["$ref"]
    assert schemas["Reward"]["properties"]["applied_action"]["$ref"] == action
    assert {"$ref": action} in schemas["ActRequest"]["properties"]["prev_action"]["anyOf"]
