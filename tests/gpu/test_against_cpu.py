"""Every path that runs on CUDA, against the CPU. `make test-gpu` gives these tests --device=cuda.

Otherwise both sides are the CPU, which shows only that the tests themselves work.
"""

import pickle

import numpy as np
import onnxruntime
import pytest
import torch

import policyserve
from checkpoints.recordings import load_case, replay
from parity.episodes import assert_same_actions, observations, play
from policyserve import nests
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config, policy_application
from serving.servers import ON_RAY, Server

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def device(request):
    chosen = request.config.getoption("--device")
    if chosen == "cuda" and not torch.cuda.is_available():
        pytest.exit(f"torch {torch.__version__} sees no GPU. See docs/operations.md#gpus.", 1)
    if chosen == "cuda" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.exit("This ONNX Runtime has no CUDA provider. Install onnxruntime-gpu.", 1)
    return chosen


def assert_close(ours, theirs):
    leaves = (nests.leaves(nests.to_plain(it)) for it in (ours, theirs))
    np.testing.assert_allclose(*leaves, atol=TOLERANCE, rtol=TOLERANCE)


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
@pytest.mark.parametrize("name", ["nested", "masked", "frames", "lstm_images", "dqn", "sac"])
def test_rllibs_networks_act_and_explore_alike(loaded, device, name, runtime):
    ours, cpu = (loaded(name, device=it, runtime=runtime) for it in (device, "cpu"))
    assert (ours.device, ours.runtime, ours.version) == (device, runtime, cpu.version)
    for policy in (ours, pickle.loads(pickle.dumps(ours))):
        for explore in (False, True):
            assert_same_actions(*(play(it, explore=explore) for it in (policy, cpu)), TOLERANCE)


def test_a_gpu_is_used_unasked(zoo, device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("needs --device=cuda on a machine with a GPU")
    assert policyserve.load(zoo / "nested").device == policyserve.load("demo").device == device


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_every_batch_size_gives_the_same_actions_and_values(loaded, device, runtime):
    policies = [loaded("frames", device=it, runtime=runtime) for it in (device, "cpu")]
    for count in (1, 3, 64, 65, 2, 600):
        rows = observations(policies[0], count, seed=count)
        ours, cpu = (it.act_batch(rows, states=None, include=["value"]) for it in policies)
        assert_close([ours.actions, ours.value], [cpu.actions, cpu.value])


@pytest.mark.parametrize("name", ["lstm", "switches", "pixels", "centres_the_batch", "crew"])
def test_rllibs_own_sampler_on_the_cpu_agrees(zoo, device, name):
    assert policyserve.verify(zoo / name, device=device, runtime="torch").disagreement is None


@pytest.mark.parametrize(
    "case",
    [
        "2.9.3/old-tf2-ppo_vision_lstm",
        "2.9.3/old-torch-ppo_vision",
        "2.9.3/old-torch-sac",
        "2.9.3/old-torch-ppo_two_agents",
    ],
)
def test_old_checkpoints_act_as_they_were_recorded(recorded, device, case):
    def load(*arguments):
        policy = load_case(*arguments, device=device)
        assert policy.device == device
        return policy

    assert "action" in replay(recorded(case), load)


def test_a_bundle_keeps_its_proof(zoo, device, tmp_path):
    bundle = policyserve.export(zoo / "frames", out=tmp_path / "bundle")
    assert policyserve.verify(bundle, device=device).disagreement is None


def test_a_job_scores_alike(example_checkpoint, device):
    ours, cpu = (
        policyserve.evaluate(example_checkpoint, episodes=4, max_steps=30, workers=1, device=it)
        for it in (device, "cpu")
    )
    assert ours["results"][0]["returns"] == cpu["results"][0]["returns"]


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=ON_RAY)], ids=["lone", "ray"])
def test_replicas_share_a_gpu_and_answer_alike(example_checkpoint, device, tmp_path, on_ray):
    sources = {"torch": str(example_checkpoint), "onnx": "demo"}
    config = build_config({})
    for runtime, source in sources.items():
        app = policy_application(runtime, PolicyArgs(source=source, device=device, runtime=runtime))
        app["deployments"][0]["ray_actor_options"] = {"num_cpus": 0.1, "num_gpus": 0.25}
        config["applications"].append(app)
    env = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'} if device == "cpu" else {}
    rows = np.random.default_rng(0).normal(size=(64, 4)) / 10
    with (
        Server(config, tmp_path, env, on_ray=on_ray) as server,
        policyserve.Client(server.url) as client,
    ):
        for runtime, source in sources.items():
            described = server.http.get(f"/v1/policies/{runtime}").json()
            assert (described["device"], described["runtime"]) == (device, runtime)
            local = policyserve.load(source, device="cpu", runtime=runtime)
            ours, cpu = (
                it.act_batch(rows, include=["probabilities"])
                for it in (client.policy(runtime), local)
            )
            assert ours.version == cpu.version
            assert_close(ours.probabilities, cpu.probabilities)
