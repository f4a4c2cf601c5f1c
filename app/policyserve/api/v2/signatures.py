"""A policy's tensors in the Open Inference Protocol, to and from `act_batch`'s fields."""

import reprlib
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from policyserve import nests, spaces
from policyserve.api.calls import Answer
from policyserve.api.descriptions import Description, acts_alone
from policyserve.api.v2.tensors import InferRequest, datatype_of, parameters, write_answers
from policyserve.errors import InputError
from policyserve.nests import Array, Nest
from policyserve.wire.fields import ACT, PLURALS
from policyserve.wire.observations import mismatch

_PER_ROW = {field.name: field.tensor for field in ACT if field.tensor}


class Signature:
    """A nested space has a tensor for each leaf, such as `observation.sensors.0`."""

    def __init__(self, description: Description) -> None:
        self._structure = _structure(orjson.dumps(description["observation_space"]))
        self._observations = nests.named_leaves(self._structure, "observation")
        self._action_structure = _structure(orjson.dumps(description["action_space"]))
        self._actions = nests.named_leaves(self._action_structure, "action")
        self._prev_actions = nests.named_leaves(self._action_structure, "prev_action")
        self._includes, self._acts_alone = description["include"], acts_alone(description)
        self._state = ["state"] if description["stateful"] else []
        needs = {"prev_reward": "needs_prev_reward", "agent_id": "agent_ids"}
        self._required = self._state + [name for name, why in needs.items() if description[why]]

    def metadata(self) -> dict[str, Any]:
        self._require_alone()

        def tensors(leaves: dict[str, Any], per_row: list[str]) -> list[dict[str, Any]]:
            return [
                {"name": name, "datatype": datatype_of(leaf.dtype), "shape": [-1, *leaf.shape]}
                for name, leaf in leaves.items()
            ] + [{"name": name, "datatype": _PER_ROW[name], "shape": [-1]} for name in per_row]

        return {
            "inputs": tensors(self._observations, self._required),
            "outputs": tensors(self._actions, self._state),
        }

    def query(self, inputs: dict[str, Array], requests: Sequence[InferRequest]) -> dict[str, Any]:
        """`inputs` are those of `requests`, which have one layout."""
        self._require_alone()
        self._check_names(inputs)
        first = requests[0]
        count = len(inputs[next(iter(self._observations))])
        observations = nests.rebuild(
            self._structure,
            [_shaped(n, inputs[n], (count, *leaf.shape)) for n, leaf in self._observations.items()],
        )
        explore = parameters(first.document).get("explore", False)
        query = {"observations": observations, "explore": explore}
        if first.head.split:
            query["split"] = first.head.split
        rows = range(count // len(requests))
        for name in first.row_parameters:
            query[PLURALS[name]] = [it.row_parameters[name] for it in requests for _ in rows]
        for name in inputs.keys() & _PER_ROW.keys():
            query[PLURALS[name]] = _shaped(name, inputs[name], (count,)).tolist()
        for name in query.keys() & {"states", "episode_ids"}:  # a tensor has no null
            query[name] = [None if text == "" else text for text in query[name]]
        if "tags" in query:
            query["tags"] = [_parsed_tags(it) for it in query["tags"]]
        if self._prev_actions.keys() & inputs.keys():
            parts = self._prev_actions.items()
            leaves = [_shaped(n, inputs[n], (count, *leaf.shape)) for n, leaf in parts]
            done = nests.rebuild(self._action_structure, leaves)
            query["prev_actions"] = [nests.take(done, row) for row in range(count)]
        if wanted := first.wanted():
            # Now, or a decision that nobody got would be logged. An include's parts show later.
            fields = {it: it.partition(".")[0] for it in wanted}
            own = [it for it in wanted if it != "state" and fields[it] not in self._includes]
            self._check_wanted(own, [*self._actions, *self._state])
            query["include"] = [name for name in self._includes if name in fields.values()]
        return query

    def answers(
        self, model: str, answer: dict[str, Any], requests: Sequence[InferRequest]
    ) -> list[Answer]:
        """`answer` is that of `act_batch` to their query."""
        wanted = requests[0].wanted()
        default = parameters(requests[0].document).get("binary_data_output")
        outputs = self._outputs(answer, wanted)
        head = {"model_name": model, "model_version": answer["version"]}

        def is_binary(name: str) -> bool:
            return bool(wanted.get(name, {}).get("binary_data", default))

        def write(outputs: dict[str, Array], requests: Sequence[InferRequest]) -> list[Answer]:
            return write_answers(head, [it.id for it in requests], outputs, is_binary)

        declared, fits = self._as_declared(outputs)
        if fits or len(requests) == 1:
            return write(declared, requests)
        parts = zip(*(np.split(it, len(requests)) for it in outputs.values()), strict=True)
        return [  # so that no answer's type depends on its neighbours
            write(self._as_declared(dict(zip(outputs, own, strict=True)))[0], [request])[0]
            for own, request in zip(parts, requests, strict=True)
        ]

    def _as_declared(self, outputs: dict[str, Array]) -> tuple[dict[str, Array], bool]:
        """And whether all fit. RLlib gives fractions even for a Box of integers."""
        declared, fits = dict(outputs), True
        for name, leaf in self._actions.items():
            if name in outputs and outputs[name].dtype != leaf.dtype:
                if np.array_equal(cast := outputs[name].astype(leaf.dtype), outputs[name]):
                    declared[name] = cast
                else:
                    fits = False
        return declared, fits

    def _outputs(self, answer: dict[str, Any], wanted: Collection[str]) -> dict[str, Array]:
        """With no names, the action and any state."""
        found = nests.named_leaves(_stacked(answer["actions"]), "action")
        if self._state or "state" in wanted:
            found["state"] = np.array([state or "" for state in answer["states"]], object)
        for name in self._includes:
            if name in answer:
                found |= nests.named_leaves(_stacked(answer[name]), name)
        self._check_wanted(wanted, found)
        return {name: found[name] for name in wanted} or found

    def _require_alone(self) -> None:
        if not self._acts_alone:
            raise InputError(
                "This policy acts for all its agents at once, which /v2 has no tensors for. Use "
                "its route act_agents, under /v1/policies."
            )

    def _check_wanted(self, wanted: Collection[str], found: Collection[str]) -> None:
        for name in wanted:
            if name not in found:
                offered = list(dict.fromkeys([*found, *self._includes]))
                raise InputError(f"outputs: expected names from {offered}, received {name!r}.")

    def _check_names(self, inputs: Collection[str]) -> None:
        required = [*self._observations, *self._required]
        if any(name.partition(".")[0] == "prev_action" for name in inputs):
            required += self._prev_actions
        unknown = [name for name in inputs if name not in (*required, *_PER_ROW)]
        if unknown or any(name not in inputs for name in required):
            start = " An empty string as state starts an episode." if self._state else ""
            raise InputError(
                f"inputs: expected {required}, received {reprlib.repr(list(inputs))}.{start}"
            )


@lru_cache(256)
def _structure(space_json: bytes) -> Nest:
    return spaces.structure(spaces.from_json(orjson.loads(space_json)))


def _shaped(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    """Triton has no scalars, so its callers write a batch of them as a column."""
    if array.shape != shape and not (len(shape) == 1 and array.shape == (*shape, 1)):
        if array.shape == shape[1:]:
            raise InputError(
                f"{name}: expected the batch's axis first, as in {[1, *array.shape]}, received "
                f"shape {list(array.shape)}."
            )
        raise InputError(
            f"{name}: expected shape {[-1, *shape[1:]]} with {shape[0]} rows, as the first tensor "
            f"has, received {list(array.shape)}."
        )
    return array.reshape(shape)


def _parsed_tags(given: Any) -> Any:
    """A tensor or a parameter holds no map, so tags come as the text of a JSON object."""
    try:
        return orjson.loads(given or "null") if isinstance(given, str) else given
    except orjson.JSONDecodeError:
        raise mismatch("tags", 'a JSON object as text, such as {"site": "s07"}', given) from None


def _stacked(values: Any) -> Nest:
    return values if isinstance(values, np.ndarray) else nests.stack(values)
