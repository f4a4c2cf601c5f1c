"""What policyserve is measured against. `python peers.py NAME PORT MODULE_FOLDER` runs a peer."""

import os
import signal
import sys
from typing import Any


def no_op(args: dict[str, Any]) -> Any:
    """A Serve application that does nothing, with a policy replica's options: the ceiling."""
    from ray import serve
    from starlette.requests import Request
    from starlette.responses import Response

    from policyserve.serving.replicas import REPLICA_OPTIONS

    class NoOp:
        async def __call__(self, request: Request) -> Response:
            return Response(b"{}", media_type="application/json")

    return serve.deployment(NoOp, **REPLICA_OPTIONS).bind()


class BareModule:
    """The usual recipe: the RLModule alone, and the greedy action of its distribution."""

    def __init__(self, folder: str, device: str) -> None:
        import torch
        from ray.rllib.core.rl_module.rl_module import RLModule

        self._torch, self._device = torch, device
        self._module = RLModule.from_checkpoint(folder).to(device)
        self._discrete = hasattr(self._module.action_space, "n")

    def act(self, observation: Any) -> Any:
        batch = self._torch.tensor([observation], dtype=self._torch.float32, device=self._device)
        with self._torch.no_grad():
            outputs = self._module.forward_inference({"obs": batch})
        if "actions" in outputs:
            return outputs["actions"][0].tolist()
        logits = outputs["action_dist_inputs"][0]
        return (logits.argmax() if self._discrete else logits[: len(logits) // 2]).tolist()


def stock_serve(port: int, folder: str, device: str) -> None:
    """Ray Serve with every default, as RLlib's serving example has it."""
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    import ray
    from ray import serve
    from starlette.requests import Request

    @serve.deployment(ray_actor_options={"num_gpus": 0.25} if device == "cuda" else {})
    class Stock:
        def __init__(self) -> None:
            self._module = BareModule(folder, device)

        async def __call__(self, request: Request) -> dict[str, Any]:
            return {"action": self._module.act((await request.json())["observation"])}

    # Its access log is written as usual, but not sent on to this process's terminal.
    ray.init(address="local", include_dashboard=False, log_to_driver=False)
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(Stock.bind())
    print("Ready", flush=True)
    signal.pause()


PEERS = {"stock_serve": stock_serve}

if __name__ == "__main__":
    PEERS[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
