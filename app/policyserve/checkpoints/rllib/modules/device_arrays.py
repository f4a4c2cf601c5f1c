"""Move nests of arrays to and from a torch device, with one transfer each way."""

from typing import Any

import numpy as np
import torch
import tree

from policyserve import nests
from policyserve.errors import InputError
from policyserve.nests import Nest

_ALIGNMENT = 8


def choose_device(device: str) -> str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device: {device} was asked for, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices. Use cpu, or a machine with a GPU and a "
            "CUDA build of torch."
        )
    return device


def to_tensors(nest: Nest, device: str) -> Nest:
    """Copies, since modules may write to their input. Doubles become floats, as in RLlib."""
    tensors = [
        torch.from_numpy(np.array(leaf, np.float32 if leaf.dtype == np.float64 else None))
        for leaf in tree.flatten(nest)
    ]
    return tree.unflatten_as(nest, tensors if device == "cpu" else move_together(tensors, device))


def to_arrays(nest: Nest) -> Nest:
    leaves: list[Any] = tree.flatten(nest)
    on_device = [i for i, x in enumerate(leaves) if torch.is_tensor(x) and x.device.type != "cpu"]
    if on_device:
        moved = move_together([leaves[i].detach() for i in on_device], "cpu")
        for i, tensor in zip(on_device, moved, strict=True):
            leaves[i] = tensor
    arrays = [x.detach().numpy() if torch.is_tensor(x) else np.asarray(x) for x in leaves]
    return tree.unflatten_as(nest, arrays)


def move_together(tensors: list[torch.Tensor], device: str) -> list[torch.Tensor]:
    """Each transfer waits for the device, so the tensors cross as one buffer of bytes."""
    if len(tensors) == 1:
        return [tensors[0].to(device)]
    parts = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in tensors]
    padded = [torch.nn.functional.pad(part, (0, -len(part) % _ALIGNMENT)) for part in parts]
    moved = torch.cat(padded).to(device).split([len(part) for part in padded])
    return [
        buffer[: len(part)].view(tensor.dtype).reshape(tensor.shape)
        for buffer, part, tensor in zip(moved, parts, tensors, strict=True)
    ]


def close(first: Nest, second: Nest) -> bool:
    ours, theirs = nests.leaves(first), nests.leaves(second)
    return len(ours) == len(theirs) and all(
        a.shape == b.shape
        and (np.array_equal(a, b) or np.allclose(a, b, rtol=2e-5, atol=2e-5, equal_nan=True))
        for a, b in zip(ours, theirs, strict=True)
    )
