"""Refuse a module whose output depends on anything but its input and its saved weights.

A memory kept on the module would be shared by every episode that a replica or a worker serves.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from policyserve import nests
from policyserve.checkpoints.rllib.modules.attributes import Attribute
from policyserve.checkpoints.rllib.modules.network import ReferenceCall, TorchNetwork, keeps_memory
from policyserve.errors import IncurableError
from policyserve.nests import Nest

_ROUNDS = 24
_LEAPS = (10**2, 10**3, 10**4, 10**6, 10**9)


def require_pure(
    network: TorchNetwork, examples: Callable[[int], dict[str, Nest]]
) -> ReferenceCall:
    """Gives the call that the network repeats whenever its module has changed itself."""
    pool = examples(16)
    for rows in (8, 1):  # a memory may start anew whenever the size of the batch changes
        inputs, *others = (nests.take(pool, slice(i, i + rows)) for i in range(4))
        reference = ReferenceCall(inputs, network.rebuilt().repeatably(inputs))
        used = network.rebuilt()
        # Uneven runs of other inputs, so that no period stays out of step with the comparison.
        for turn in range(_ROUNDS):
            for other in others[: 1 + turn % 3]:
                used.repeatably(other)
            if not reference.holds_for(used):
                raise keeps_memory(network)
    if not reference.holds_for(network.rebuilt(seed=1)):
        raise IncurableError(
            f"{network.recipe.name} has random weights that its checkpoint does not hold, "
            "so they cannot be restored. Register every layer and tensor (nn.ModuleList, "
            "register_buffer) and train again."
        )
    before = used.attributes.snapshot()
    used.repeatably(others[0])
    scratch = set()
    for name, attribute in used.attributes.changed_since(before).items():
        if _holds_with(used, reference, attribute, object()):
            scratch.add(name)  # written before it is read
        elif not all(_holds_with(used, reference, attribute, v) for v in _later(attribute.value)):
            raise keeps_memory(network, name)
    return replace(reference, scratch=frozenset(scratch))


def _holds_with(
    network: TorchNetwork, reference: ReferenceCall, attribute: Attribute, value: Any
) -> bool:
    attribute.holder[attribute.key] = value
    try:
        return reference.holds_for(network)
    except Exception:  # it used the value, and could not
        return False
    finally:
        attribute.holder[attribute.key] = attribute.value


def _later(value: Any) -> list[Any]:
    """What a counter or a growing list may hold after many more calls than a probe can make."""
    if isinstance(value, list):
        return [value * 10, value * 1000]
    if isinstance(value, int | float) or hasattr(value, "dtype"):
        return [value + leap + odd for leap in _LEAPS for odd in (0, 1)]
    return []
