"""Build an Algorithm in this process. With no remote workers, it needs no cluster."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import ray


@contextmanager
def algorithm_of(config):
    # The one thing that it asks of Ray is to store the config for workers that it never starts.
    with nullcontext() if ray.is_initialized() else mock.patch.object(ray, "put"):
        algorithm = config.build_algo()
        try:
            yield algorithm
        finally:
            algorithm.stop()
