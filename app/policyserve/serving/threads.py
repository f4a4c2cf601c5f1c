"""Give a heavy network several cores. A light one is quicker on one."""

import os
from time import thread_time

from policyserve.api.batcher import best_time
from policyserve.policy.function import PolicyFunction
from policyserve.policy.networks.onnx_network import THREADS_VARIABLE, OnnxNetwork

_HEAVY_ROW_S = 0.001
_MOST_UNRESERVED = 4
_TRIAL_ROWS = 4


def spread_over_cores(function: PolicyFunction, reserved_cpus: float) -> None:
    network = function.network
    if not isinstance(network, OnnxNetwork) or network.device != "cpu":
        return
    threads = int(reserved_cpus) or min(_MOST_UNRESERVED, os.cpu_count() or 1)
    if threads > 1 and not os.environ.get(THREADS_VARIABLE) and _row_s(function) > _HEAVY_ROW_S:
        network.use_threads(threads)


def _row_s(function: PolicyFunction) -> float:
    """In CPU time, since other replicas are starting too."""
    return best_time(function, _TRIAL_ROWS, thread_time) / _TRIAL_ROWS
