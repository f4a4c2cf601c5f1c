"""Rebuild Gymnasium's and Gym's spaces from inert pickles."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from policyserve.checkpoints.pickles.custom_spaces import library_base, unknown_space
from policyserve.checkpoints.pickles.inert import attributes
from policyserve.spaces import Repeated, Simplex, Space


def rebuild_space(saved: Any) -> Space:
    fields = attributes(saved)
    match library_base(saved):
        case "Box":
            return Box(fields["low"], fields["high"], dtype=np.dtype(fields["dtype"]).type)
        case "Discrete":
            return Discrete(int(fields["n"]), start=int(fields.get("start", 0)))
        case "MultiDiscrete":
            return MultiDiscrete(fields["nvec"], dtype=fields["dtype"], start=fields.get("start"))
        case "MultiBinary":
            return MultiBinary(fields["n"])
        case "Dict" | "FlexDict":
            return Dict([(key, rebuild_space(part)) for key, part in fields["spaces"].items()])
        case "Tuple":
            return Tuple([rebuild_space(part) for part in fields["spaces"]])
        case "Simplex":
            return Simplex(fields.get("_shape") or fields["shape"], fields["dtype"])
        case "Repeated":
            return Repeated(rebuild_space(fields["child_space"]), int(fields["max_len"]))
        case "Sequence":
            return Sequence(
                rebuild_space(fields["feature_space"]), stack=fields.get("stack", False)
            )
        case "Text":
            shortest, characters = int(fields["min_length"]), fields["_char_str"]
            return Text(int(fields["max_length"]), min_length=shortest, charset=characters)
    return unknown_space(saved)
