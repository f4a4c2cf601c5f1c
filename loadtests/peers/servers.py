"""Triton and FastAPI around the policy's own graph, in each set-up that their docs suggest."""

import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from harness.processes import running, scratch
from harness.trials import JSON, Endpoint, Query

import policyserve
from peers.bare_graph import BareGraph
from policyserve import spaces
from policyserve.serving.launcher.modes import free_port

TRITON, FASTAPI = "Triton", "FastAPI with ONNX Runtime"

_TRITON_THREADS = 2, 8  # the second is its default
_TRITON_MODELS = (1, 0), (2, 0), (1, 500)  # instances, and the batcher's delay in microseconds
_TRITON_CONFIG = """
backend: "python"
max_batch_size: 256
input {{ name: "obs" data_type: TYPE_FP32 dims: {width} }}
output {{ name: "action" data_type: {action_type} dims: -1 }}
instance_group {{ kind: KIND_CPU count: {instances} }}
dynamic_batching {{ max_queue_delay_microseconds: {delay} }}
"""


def bare_graph(policy: policyserve.Policy) -> BareGraph | None:
    """None unless the graph takes the raw observation, and nothing else."""
    space = policy.observation_space
    if policy.runtime != "onnx" or not isinstance(space, Box):
        return None
    graph = BareGraph(_model(policy), isinstance(policy.action_space, Discrete))
    inputs = [(it.name, it.type, tuple(it.shape[1:])) for it in graph.session.get_inputs()]
    return graph if inputs == [("obs", "tensor(float)", space.shape)] else None


class Peers:
    """They skip the policy's connectors, so their answers are checked against the bare graph."""

    def __init__(self, stack: ExitStack, policy: policyserve.Policy, graph: BareGraph) -> None:
        self._stack, self._folder = stack, scratch(stack)
        self._rows = spaces.examples(policy.observation_space, 9)[1:].astype(np.float32)
        self._actions = graph.act(self._rows)
        self._discrete = isinstance(policy.action_space, Discrete)
        (path := self._folder / "graph.onnx").write_bytes(_model(policy))
        self._env = {"GRAPH": str(path), "DISCRETE": str(self._discrete)}

    def fastapi(self) -> list[Endpoint]:
        endpoints = []
        for workers in sorted({1, os.cpu_count() or 1}):
            port, queries = free_port(), self._queries(lambda row: {"observation": row})
            url = f"http://127.0.0.1:{port}/predict"
            endpoints.append(Endpoint(f"{workers} worker(s)", url, JSON, queries))
            command = [sys.executable, "-m", "uvicorn", "peers.fastapi_app:app", f"--port={port}"]
            command += ["--loop=uvloop", "--http=httptools", f"--workers={workers}"]
            command += ["--no-access-log", "--no-proxy-headers", "--no-server-header"]
            self._stack.enter_context(running(command, self._env, endpoints[-1].check))
        return endpoints

    def triton(self, venv: Path) -> list[Endpoint]:
        """`venv` holds NVIDIA's nvidia-pytriton wheel, which has the server's own binary."""
        [packages] = venv.resolve().glob("lib/python*/site-packages")
        home, models = packages / "pytriton" / "tritonserver", self._folder / "models"
        version = packages.parent.name.removeprefix("python")
        backends = shutil.copytree(home / "backends", self._folder / "backends")
        stub = home / "python_backend_stubs" / version / "triton_python_backend_stub"
        shutil.copy(stub, backends / "python")
        for instances, delay in _TRITON_MODELS:
            model = models / f"m{instances}-{delay}"
            (model / "1").mkdir(parents=True)
            shutil.copy(Path(__file__).with_name("triton_model.py"), model / "1" / "model.py")
            shutil.copy(Path(__file__).with_name("bare_graph.py"), model / "1")
            kind = "TYPE_INT64" if self._discrete else "TYPE_FP32"
            sizes = {"width": self._rows.shape[1], "instances": instances, "delay": delay}
            (model / "config.pbtxt").write_text(_TRITON_CONFIG.format(action_type=kind, **sizes))
        libraries = packages / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")
        env = self._env | {
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
            "PYTHONHOME": sys.base_prefix,
            "PYTHONPATH": str(packages),
            "PATH": f"{venv.resolve() / 'bin'}{os.pathsep}{os.environ['PATH']}",
        }
        tensor = {"name": "obs", "datatype": "FP32", "shape": [1, self._rows.shape[1]]}
        queries = self._queries(lambda row: {"inputs": [tensor | {"data": row}]})
        endpoint = partial(Endpoint, headers=JSON, queries=queries, action_of=_first_output)
        endpoints = []
        for threads in _TRITON_THREADS:
            port = free_port()
            for instances, delay in _TRITON_MODELS:
                name = f"{threads} HTTP threads, {instances} instance(s), a delay of {delay} µs"
                url = f"http://127.0.0.1:{port}/v2/models/m{instances}-{delay}/infer"
                endpoints.append(endpoint(name, url))
            command = [home / "bin" / "tritonserver", f"--model-repository={models}"]
            command += [f"--backend-directory={backends}", "--http-address=127.0.0.1"]
            command += [f"--http-port={port}", f"--http-thread-count={threads}"]
            command += ["--allow-grpc=false", "--allow-metrics=false", "--exit-timeout-secs=1"]
            self._stack.enter_context(running(command, env, endpoints[-1].check))
        return endpoints

    def _queries(self, body_of: Callable[[list[float]], Any]) -> list[Query]:
        return [
            Query(json.dumps(body_of(row), separators=(",", ":")).encode(), action)
            for row, action in zip(self._rows.tolist(), self._actions, strict=True)
        ]


def _model(policy: policyserve.Policy) -> bytes:
    return policy._function.network.graphs.act


def _first_output(answer: Any) -> Any:
    return answer["outputs"][0]["data"]
