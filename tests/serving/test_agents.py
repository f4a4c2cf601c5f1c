"""A multi-agent checkpoint, served whole, answers as `load_agents` does."""

import httpx
import numpy as np
import pytest
import yaml
from ray.rllib.connectors.env_to_module import FlattenObservations, PrevActionsPrevRewards

import policyserve
from parity import toys, zoo
from parity.training import algorithm_of
from policyserve import InputError
from policyserve.cli.main import main
from policyserve.serving.arguments import PolicyArgs

SEEN = {"bow": [1, 2, 3], "cox": [3, 2, 1]}


def remembering():
    return [PrevActionsPrevRewards(multi_agent=True), FlattenObservations(multi_agent=True)]


@pytest.fixture(scope="module")
def crew(tmp_path_factory):
    """A bundle, which a server loads without torch."""
    folder = tmp_path_factory.mktemp("crew")
    with algorithm_of(zoo.crew(remembering, in_turns=True, **zoo.LSTM)) as algorithm:
        algorithm.save_checkpoint(str(folder / "checkpoint"))
    return policyserve.export(folder / "checkpoint", out=folder / "bundle")


def play(agents):
    env, state, rewards, played = toys.Crew({"in_turns": True}), None, None, []
    observations, _ = env.reset(seed=0)
    for seed in range(12):
        step = agents.act_agents(
            observations, state=state, prev_rewards=rewards, explore=seed % 2 == 1, seed=seed
        )
        observations, rewards, *_ = env.step(step.actions)
        played.append((step.actions, step.state, step.version))
        state = step.state
    return played


def test_a_whole_env_step_in_one_request(any_server, crew):
    policies = {"crew": PolicyArgs(source=crew), "cox": PolicyArgs(source=crew, module_id="cox")}
    with any_server.serving(**policies), policyserve.Client(any_server.url) as client:
        assert play(client.policy("crew")) == play(policyserve.load_agents(crew))
        with pytest.raises(InputError, match="Use act_agents"):
            client.policy("crew").act(np.zeros(3), state=None)
        with pytest.raises(InputError, match="one module, so use act"):
            client.policy("cox").act_agents(SEEN, state=None)

        with httpx.Client(base_url=f"{any_server.url}/v1/policies", trust_env=False) as http:
            described = http.get("/crew").json()
            assert described["agents"] == {"bow": "rower", "stern": "rower", "cox": "cox"}
            answer = http.post("/crew/act_agents", json=described["example_request"]).json()
            assert answer["actions"].keys() == described["agents"].keys()
            for body, detail in [
                ({"observations": SEEN}, "state: expected"),
                ({"observations": [SEEN, {}], "state": None}, "send only the first"),
                ({"observations": {"mate": [1, 2, 3]}, "state": None}, "received the key 'mate'"),
                ({"observations": {"bow": [1]}, "state": None}, "observations.bow"),
                ({"observations": SEEN, "state": answer["state"]}, "prev_rewards: expected"),
                ({"observations": SEEN, "state": None, "prev_reward": 1}, "prev_rewards"),
            ]:
                refusal = http.post("/crew/act_agents", json=body)
                assert (refusal.status_code, detail in refusal.json()["detail"]) == (422, True)


def test_the_command_serves_each_module_and_the_whole(crew, capsys):
    assert main(["serve", f"game={crew}", "--print-config"]) == 0
    names = {app["name"] for app in yaml.safe_load(capsys.readouterr().out)["applications"]}
    assert names >= {"game", "game.rower", "game.cox"}


def test_the_guards_of_every_module_are_counted(lone_server, crew):
    free, limit = policyserve.load_agents(crew), 0
    with lone_server.serving(crew=PolicyArgs(source=crew, guards={"high": limit})):
        changed = 0
        for seed in range(20):
            body = {"observations": SEEN, "state": None, "explore": True, "seed": seed}
            lone_server.http.post("/v1/policies/crew/act_agents", json=body).raise_for_status()
            changed += sum(np.any(it > limit) for it in free.act_agents(**body).actions.values())
        name = "policyserve_guard_interventions_total"
        assert lone_server.metric(name, policy="crew", guard="bounds") == changed > 0
