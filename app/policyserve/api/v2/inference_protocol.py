"""Open Inference Protocol v2, as KServe and Triton speak it. A model is a policy or an alias."""

from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from policyserve.api.calls import INFER, Head, respond
from policyserve.api.descriptions import Description
from policyserve.api.fleet import Fleet, describe_all, find_alias, not_ready
from policyserve.api.v1 import schemas
from policyserve.api.v2.inference import check_version
from policyserve.api.v2.relay import Relay
from policyserve.api.v2.signatures import Signature
from policyserve.errors import UnavailableError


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


def model_routes(fleet: Fleet, relay: Relay, release: str) -> APIRouter:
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
        policy = await _find(fleet, request, name)
        head = {"name": name, "versions": [policy["version"]], "platform": "policyserve"}
        return head | Signature(policy).metadata()

    @router.get("/models/{name}/ready")
    @router.get("/models/{name}/versions/{version}/ready", include_in_schema=False)
    async def v2_model_ready(request: Request, name: str) -> dict[str, Any]:
        policy = await _find(fleet, request, name)
        if policy["id"] in await fleet.unready():
            raise not_ready(name)
        return {"name": name, "ready": True}

    @router.post("/models/{name}/infer", **infer_options)
    @router.post("/models/{name}/versions/{version}/infer", include_in_schema=False)
    async def v2_infer(request: Request, name: str) -> Response:
        """`act_batch`, with JSON or binary tensors."""
        version, headers = request.path_params.get("version"), dict(request.scope["headers"])
        head = Head.read(name, INFER, request.scope["path"], headers, version=version)
        return await respond(relay, head, request.scope, await request.body())

    return router


async def _find(fleet: Fleet, request: Request, name: str) -> Description:
    """These clients follow no redirect, so an alias is resolved here."""
    owners, asked = [name], request.path_params.get("version")
    if alias := await find_alias(fleet, name):
        named = alias.versions.get(asked or "")
        owners = [named] if named else list(alias.share_out())
    [policy] = await describe_all(fleet, owners)
    check_version(asked, policy["version"])
    return policy
