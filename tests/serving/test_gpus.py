"""The shared server's Ray has one logical GPU, whether or not the machine has a device."""

import pytest
import torch

from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import policy_application
from serving.servers import ON_RAY

pytestmark = ON_RAY

HAS_CUDA = torch.cuda.is_available()


def on_gpu(checkpoint, share, replicas=1, **args):
    app = policy_application("gpu", PolicyArgs(source=str(checkpoint), **args))
    app["deployments"][0] |= {"num_replicas": replicas, "ray_actor_options": {"num_gpus": share}}
    return app


def refusal(server, app):
    before, config = server.config, server.config
    config["applications"].append(app)
    try:
        return server.apply(config, expect_refusal=True)
    finally:
        server.apply(before)


def test_replicas_share_a_gpu_and_no_more_are_placed_than_fit(server):
    with server.serving(gpu=on_gpu("demo", 0.5, replicas=2, device="cpu")):
        assert len(server.replicas("gpu")) == 2
        assert server.metric("policyserve_policy_replicas", policy="gpu", device="cpu") == 2
    assert "need 1.5 GPU, and this machine has 1" in refusal(server, on_gpu("demo", 0.5, 3))


@pytest.mark.skipif(HAS_CUDA, reason="needs a machine without CUDA")
def test_a_replica_with_a_gpu_but_no_cuda_fails_clearly(server):
    printed = refusal(server, on_gpu("demo", 0.25))
    assert "gpu did not start: device: cuda was asked for" in printed
    assert "Traceback" not in printed
