"""`/v2`'s `infer` for the lane: requests of one layout as one `act_batch`, and their answers."""

from collections.abc import Hashable, Sequence
from typing import Any

from policyserve.api import bodies, problems
from policyserve.api.calls import Answer, Call
from policyserve.api.descriptions import Description
from policyserve.api.limits import Limits
from policyserve.api.v1.actions import Actions
from policyserve.api.v2 import tensors
from policyserve.api.v2.signatures import Signature
from policyserve.api.v2.tensors import InferRequest
from policyserve.errors import NotFoundError
from policyserve.nests import Array
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.wire.fields import PLURALS, Document
from policyserve.wire.observations import mismatch
from policyserve.wire.step_keys import read_key

_FIELDS = ("inputs", "outputs", "parameters", "id")
_KSERVES_OWN = ("model_name",)  # the path decides which model answers
_SWITCHES = ("explore", "binary_data_output")
_PARAMETERS = (*_SWITCHES, *tensors.ROW_PARAMETERS)
_TRITONS_OWN = ("priority", "timeout", "sequence_id", "sequence_start", "sequence_end")
_FOR_THE_LOG = frozenset(PLURALS[it] for it in ("episode_id", "step", "agent_id", "tags"))


class InferRoute:
    """A `lane.Route`."""

    def __init__(self, description: Description, actions: Actions, limits: Limits) -> None:
        self._id, self._version = description["id"], description["version"]
        self._signature = Signature(description)
        self._actions, self._limits = actions, limits
        self._budget = limits.tensor_budget()

    def decode(self, call: Call) -> tuple[Hashable, InferRequest]:
        request = InferRequest(call.head, call.body, self._budget)
        return request.layout(), request

    def read(self, requests: Sequence[InferRequest]) -> Batch:
        inputs = read_inputs(requests, self._limits)
        check_version(requests[0].head.version, self._version)
        query = self._signature.query(inputs, requests)
        if logged := _FOR_THE_LOG.intersection(query):
            rows = len(next(iter(inputs.values()))) // len(requests)
            for start, request in zip(range(0, rows * len(requests), rows), requests, strict=True):
                request.fields = {name: query[name][start : start + rows] for name in logged}
                request.fields["split"] = query.get("split")
        return self._actions.read_act_batch(query)

    def write(
        self,
        calls: Sequence[Call],
        requests: Sequence[InferRequest],
        batch: Batch,
        output: PolicyOutput,
        row: int,
    ) -> list[Answer]:
        [answer] = self._actions.write_act_batch(batch, output, row)
        return self._signature.answers(self._id, answer, requests)

    def fields(self, request: InferRequest) -> Document:
        return request.fields


def read_inputs(requests: Sequence[InferRequest], limits: Limits) -> dict[str, Array]:
    """Checks all that does not depend on the policy, and gives the tensors by name."""
    inputs = tensors.read_inputs(requests, limits)
    _check_options(requests[0].document)
    for request in requests:
        if request.row_parameters:
            given = request.row_parameters
            read_key(given.get("episode_id"), given.get("step"), None, "parameters.".__add__)
        if request.id is not None and not tensors.is_text(request.id):
            raise mismatch("id", "a short string", request.id)
    tensors.named_items(requests[0].document, "outputs")
    bodies.check_size(sum(array.nbytes for array in inputs.values()), limits)
    return inputs


def check_version(asked: str | None, served: str) -> None:
    if asked not in (None, served):
        raise NotFoundError(f"version: expected {served!r} or none, received {str(asked)[:100]!r}.")


def _check_options(body: dict[str, Any]) -> None:
    """A misspelt `explore` must not pass for greedy, so unknown names are refused."""
    for name in body:
        if name not in (*_FIELDS, *_KSERVES_OWN):
            raise problems.unknown_field(name, _FIELDS)
    for name, value in tensors.parameters(body).items():
        if name not in (*_PARAMETERS, *_TRITONS_OWN):
            raise problems.unknown_field(name, _PARAMETERS, within="parameters")
        if name in _SWITCHES and type(value) is not bool:
            raise mismatch(f"parameters.{name}", "true or false", value)
