"""Serve, evaluate and record RLlib policies, acting exactly as they did in training.

The names in `__all__` are the public API; submodules are not. They load on first use, so that
importing the package, or using only the client, needs neither Ray nor torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from policyserve.errors import (
    ActionError,
    CheckError,
    CheckpointError,
    EnvError,
    InputError,
    JobError,
    NotFoundError,
    PolicyServeError,
    ServerError,
    StateVersionError,
    StorageError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
    UnknownPolicyError,
    UnsupportedError,
)
from policyserve.migrations import pickled_names
from policyserve.process.installs import explaining_missing
from policyserve.wire.steps import AgentsStep, Step, Steps

if TYPE_CHECKING:
    from policyserve.checkpoints.inspection import inspect
    from policyserve.checkpoints.loading import load, load_agents
    from policyserve.client import AsyncClient, Client
    from policyserve.decisions.compact import log_compact
    from policyserve.decisions.compare import log_compare
    from policyserve.decisions.dataset import log_dataset
    from policyserve.decisions.replay import log_replay
    from policyserve.decisions.report.report import log_report
    from policyserve.decisions.show import log_show
    from policyserve.exporting.export import export
    from policyserve.jobs.local import evaluate, rollout
    from policyserve.policy.agents.agents import Agents
    from policyserve.policy.policy import Policy
    from policyserve.verification.verify import verify

pickled_names.install()
# Otherwise ONNX Runtime keeps an identifier on disk and reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_LAZY = {
    "Agents": "policy.agents.agents",
    "AsyncClient": "client",
    "Client": "client",
    "Policy": "policy.policy",
    "evaluate": "jobs.local",
    "export": "exporting.export",
    "inspect": "checkpoints.inspection",
    "load": "checkpoints.loading",
    "load_agents": "checkpoints.loading",
    "log_compact": "decisions.compact",
    "log_compare": "decisions.compare",
    "log_dataset": "decisions.dataset",
    "log_replay": "decisions.replay",
    "log_report": "decisions.report.report",
    "log_show": "decisions.show",
    "rollout": "jobs.local",
    "verify": "verification.verify",
}

__all__ = [
    "ActionError",
    "Agents",
    "AgentsStep",
    "AsyncClient",
    "CheckError",
    "CheckpointError",
    "Client",
    "EnvError",
    "InputError",
    "JobError",
    "NotFoundError",
    "Policy",
    "PolicyServeError",
    "ServerError",
    "StateVersionError",
    "Step",
    "Steps",
    "StorageError",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
    "UnknownPolicyError",
    "UnsupportedError",
    "evaluate",
    "export",
    "inspect",
    "load",
    "load_agents",
    "log_compact",
    "log_compare",
    "log_dataset",
    "log_replay",
    "log_report",
    "log_show",
    "rollout",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'policyserve' has no attribute {name!r}")
    with explaining_missing(f"policyserve.{name}"):
        return getattr(import_module(f"policyserve.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
