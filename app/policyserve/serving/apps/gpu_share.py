"""Where a replica's networks run."""

import ray

from policyserve.errors import InputError


def choose_device(asked: str) -> str:
    """A replica that holds a GPU never falls back to the CPU: that would only look slow."""
    has_gpu = bool(ray.get_runtime_context().get_accelerator_ids().get("GPU"))
    if asked == "cuda" and not has_gpu:
        raise InputError(
            "device: cuda needs a share of a GPU. Set num_gpus in the deployment's "
            "ray_actor_options."
        )
    return "cuda" if has_gpu and asked != "cpu" else "cpu"
