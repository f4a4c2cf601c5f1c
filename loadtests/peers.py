"""What policyserve is measured against. `python peers.py NAME PORT FOLDER DEVICE` runs one."""

import os
import signal
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from typing import Any

import numpy as np


def no_op(args: dict[str, Any]) -> Any:
    """A Serve application that does nothing, with a policy replica's options: the ceiling."""
    from ray import serve
    from starlette.requests import Request
    from starlette.responses import Response

    from policyserve.serving.apps.replicas import REPLICA_OPTIONS

    class NoOp:
        async def __call__(self, request: Request) -> Response:
            return Response(b"{}", media_type="application/json")

    return serve.deployment(NoOp, **REPLICA_OPTIONS).bind()


class BareModule:
    """The usual recipe: the RLModule alone, and the greedy action of its distribution."""

    def __init__(self, folder: str, device: str) -> None:
        import torch
        from ray.rllib.core.rl_module.rl_module import RLModule

        torch.set_num_threads(1)  # more threads only slow a small network down
        self._torch, self._device = torch, device
        self._module = RLModule.from_checkpoint(folder).to(device).eval()
        self._discrete = hasattr(self._module.action_space, "n")

    def act(self, observation: Any) -> Any:
        return self.act_batch([observation])[0]

    def act_batch(self, observations: list[Any]) -> list[Any]:
        batch = self._torch.from_numpy(np.array(observations, np.float32)).to(self._device)
        with self._torch.inference_mode():
            outputs = self._module.forward_inference({"obs": batch})
        if "actions" in outputs:
            return outputs["actions"].tolist()
        logits = outputs["action_dist_inputs"]
        return (logits.argmax(1) if self._discrete else logits.chunk(2, 1)[0]).tolist()


def stock_serve(port: int, folder: str, device: str) -> None:
    """Ray Serve with its defaults, as RLlib's serving example has it."""
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ |= {"RAY_worker_niceness": "0"}  # as ours has it, or the load would crowd it out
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


def fastapi(port: int, folder: str, device: str) -> None:
    """One process with uvloop and httptools, no access log, and no hop to a thread."""
    import uvicorn
    from fastapi import FastAPI
    from pydantic import BaseModel

    class Question(BaseModel):
        observation: list[float]

    class Answer(BaseModel):
        action: int | list[float]

    app, module = FastAPI(), BareModule(folder, device)

    @app.post("/predict")
    async def predict(question: Question) -> Answer:
        return Answer(action=module.act(question.observation))

    _say_when_ready(f"http://127.0.0.1:{port}/docs")
    uvicorn.run(app, port=port, loop="uvloop", http="httptools", log_level="warning")


def litserve(port: int, folder: str, device: str) -> None:
    """One worker and the fast queue. Of waits from 0 to 100 ms, this one gave the most answers."""
    from lit_policy import BatchedPolicy
    from litserve import LitServer

    api = BatchedPolicy(folder, max_batch_size=64, batch_timeout=0.03)
    server = LitServer(api, accelerator=device, devices=1, fast_queue=True)
    _say_when_ready(f"http://127.0.0.1:{port}/health")
    server.run("127.0.0.1", port, log_level="warning", generate_client_file=False)


def _say_when_ready(url: str) -> None:
    def watch() -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while True:
            with suppress(OSError), direct.open(url, timeout=5):
                print("\nReady", flush=True)
                return
            time.sleep(0.5)

    threading.Thread(target=watch, daemon=True).start()


PEERS = {peer.__name__: peer for peer in (stock_serve, fastapi, litserve)}

if __name__ == "__main__":
    PEERS[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
