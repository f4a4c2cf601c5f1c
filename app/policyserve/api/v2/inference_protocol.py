"""Open Inference Protocol v2, as KServe and Triton speak it. A model is a policy or an alias."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from policyserve.api import bodies, problems
from policyserve.api.descriptions import Description
from policyserve.api.fleet import Fleet, describe_all, find_alias, not_ready, relay_batch
from policyserve.api.limits import Limits
from policyserve.api.v1 import schemas
from policyserve.api.v2 import tensors
from policyserve.api.v2.signatures import Signature
from policyserve.errors import NotFoundError, UnavailableError
from policyserve.wire.observations import mismatch
from policyserve.wire.step_keys import read_key

_FIELDS = ("inputs", "outputs", "parameters", "id")
_KSERVES_OWN = ("model_name",)  # the path decides which model answers
_SWITCHES = ("explore", "binary_data_output")
_PARAMETERS = (*_SWITCHES, "episode_id", "step", "tags")
_TRITONS_OWN = ("priority", "timeout", "sequence_id", "sequence_start", "sequence_end")


def health_routes(fleet: Fleet) -> APIRouter:
    router = APIRouter(prefix="/v2/health")

    @router.get("/live")
    async def v2_live() -> dict[str, bool]:
        return {"live": True}

    @router.get("/ready")
    async def v2_ready() -> dict[str, bool]:
        if await fleet.unready():
            raise UnavailableError("Not every model is ready.")
        return {"ready": True}

    return router


def model_routes(fleet: Fleet, limits: Limits, release: str) -> APIRouter:
    router = APIRouter(prefix="/v2")
    infer_options: dict[str, Any] = {
        "openapi_extra": schemas.takes(schemas.InferRequest, "application/octet-stream"),
        "responses": {200: {"content": {"application/octet-stream": {}}}},
    }

    @router.get("")
    async def v2_server() -> dict[str, Any]:
        return {"name": "policyserve", "version": release, "extensions": ["binary_tensor_data"]}

    @router.get("/models/{name}")
    @router.get("/models/{name}/versions/{version}", include_in_schema=False)
    async def v2_model(request: Request, name: str) -> dict[str, Any]:
        """The tensors that it requires, and those that it gives unasked."""
        policy, *_ = await _find(fleet, request, name)
        head = {"name": name, "versions": [policy["version"]], "platform": "policyserve"}
        return head | Signature(policy).metadata()

    @router.get("/models/{name}/ready")
    @router.get("/models/{name}/versions/{version}/ready", include_in_schema=False)
    async def v2_model_ready(request: Request, name: str) -> dict[str, Any]:
        policy, *_ = await _find(fleet, request, name)
        if policy["id"] in await fleet.unready():
            raise not_ready(name)
        return {"name": name, "ready": True}

    @router.post("/models/{name}/infer", **infer_options)
    @router.post("/models/{name}/versions/{version}/infer", include_in_schema=False)
    async def v2_infer(request: Request, name: str) -> Response:
        """`act_batch`, with JSON or binary tensors."""
        body, inputs = tensors.read_request(
            await request.body(), request.headers.get(tensors.HEADER_LENGTH), limits
        )
        options = _read_options(body)
        wanted = {o["name"]: tensors.parameters(o) for o in tensors.named_items(body, "outputs")}
        states, named = (
            inputs[it].flat[: limits.max_observations].tolist() if it in inputs else []
            for it in ("state", "episode_id")
        )
        episodes = [episode or None for episode in named or [options.get("episode_id")]]
        if states and not named:  # the one ID is every row's
            episodes *= len(states)
        policy, owners, split = await _find(fleet, request, name, states, episodes)
        signature = Signature(policy)
        query = signature.query(inputs, wanted, options)
        if split:
            query["split"] = split

        bodies.check_size(sum(array.nbytes for array in inputs.values()), limits)
        answer = await relay_batch(fleet, request.scope, owners, query, limits)
        if "code" in answer:
            return problems.problem_response(answer, "/v2")
        _check_version(request, answer["version"])  # it may have changed meanwhile

        def is_binary(output: str) -> bool:
            default = options.get("binary_data_output")
            return bool(wanted.get(output, {}).get("binary_data", default))

        answered = policy["id"] if len(owners) == 1 else name
        head = {"model_name": answered, "model_version": answer["version"]}
        if body.get("id") is not None:
            head["id"] = body["id"]
        content, headers = tensors.write_answer(head, signature.outputs(answer, wanted), is_binary)
        return Response(content, headers=headers)

    return router


async def _find(
    fleet: Fleet,
    request: Request,
    name: str,
    states: Sequence[Any] = (),
    episodes: Sequence[Any] = (),
) -> tuple[Description, dict[str, list[int]], str | None]:
    """These clients follow no redirect, so an alias is resolved here.

    It gives the policy whose tensors are used, each policy's rows, and the alias's split.
    """
    owners: dict[str, list[int]] = {name: []}
    split = None
    if alias := await find_alias(fleet, name):
        if named := alias.versions().get(request.path_params.get("version", "")):
            owners = {named: []}
        else:
            owners, split = alias.share_out(states, episodes), alias.split()
    policy = max(await describe_all(fleet, owners), key=lambda it: it["stateful"])
    _check_version(request, policy["version"])
    return policy, owners, split


def _check_version(request: Request, served: str) -> None:
    asked = request.path_params.get("version", served)
    if asked != served:
        raise NotFoundError(f"version: expected {served!r} or none, received {asked[:100]!r}.")


def _read_options(body: dict[str, Any]) -> dict[str, Any]:
    """A misspelt `explore` must not pass for greedy, so unknown names are refused."""
    for name in body:
        if name not in (*_FIELDS, *_KSERVES_OWN):
            raise problems.unknown_field(name, _FIELDS)
    options = tensors.parameters(body)
    for name, value in options.items():
        if name not in (*_PARAMETERS, *_TRITONS_OWN):
            raise problems.unknown_field(name, _PARAMETERS, within="parameters")
        if name in _SWITCHES and type(value) is not bool:
            raise mismatch(f"parameters.{name}", "true or false", value)
    read_key(options.get("episode_id"), options.get("step"), None, "parameters.".__add__)
    if body.get("id") is not None and not tensors.is_text(body["id"]):
        raise mismatch("id", "a short string", body["id"])
    return options
