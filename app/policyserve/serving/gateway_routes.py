"""The application behind every path that no policy or job owns.

A served policy's requests never come here. The gateway has its routes so as to document them, to
redirect an alias, and to say why any other ID gets no answer.
"""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, Request, Security, WebSocket
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, RedirectResponse, Response

from policyserve.api import bodies, problems
from policyserve.api.aliases import Alias
from policyserve.api.app import App
from policyserve.api.docs_page import docs_routes
from policyserve.api.fleet import Fleet, find_alias, not_ready, relay_batch
from policyserve.api.limits import Limits
from policyserve.api.v1 import schemas
from policyserve.api.v1.job_routes import job_routes
from policyserve.api.v1.openapi import policy_document
from policyserve.api.v1.posts import as_answer
from policyserve.api.v2 import inference_protocol
from policyserve.api.v2.relay import Relay
from policyserve.errors import InputError, NotFoundError, UnavailableError

_SUMMARY = "Trained RLlib policies, acting exactly as they did in training."


def build_gateway(fleet: Fleet, relay: Relay, *, keys: Iterable[str] | None = None) -> App:
    app = App(
        limits=relay.limits,
        keys=keys,
        raw_bodies=True,
        title="policyserve",
        summary=_SUMMARY,
        version=version("policyserve"),
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    # The dependency only documents the key; App checks it.
    keyed: dict[str, Any] = {
        "dependencies": [Security(schemas.BEARER)],
        "responses": schemas.refusals(),
    }
    app.include_router(_policy_routes(fleet, app.limits), tags=["policies"], **keyed)
    v2: dict[str, Any] = {"tags": ["Open Inference Protocol"], "responses": schemas.v2_refusals()}
    app.include_router(inference_protocol.health_routes(fleet), **v2)
    app.include_router(inference_protocol.model_routes(fleet, relay, app.version), **keyed | v2)
    app.include_router(
        job_routes(None),
        dependencies=[Security(schemas.BEARER), Depends(_no_jobs)],
        responses=schemas.refusals(),
    )
    app.include_router(_health_routes(fleet), tags=["server"])
    app.include_router(docs_routes())

    @app.get("/metrics", tags=["server"], response_class=_Metrics, **keyed)
    async def metrics() -> Response:
        """In Prometheus' text format, summed over the replicas."""
        return _Metrics(await fleet.metrics())

    @app.websocket("/v1/policies/{policy_id}/stream")
    async def stream(websocket: WebSocket, policy_id: str) -> None:
        if await find_alias(fleet, policy_id) is None:
            raise not_ready(policy_id)
        raise InputError(
            f"policy: expected a policy ID, received the alias {policy_id!r}. A stream cannot be "
            f"redirected: at each episode's start, GET /v1/policies/{policy_id} names the ID."
        )

    return app


class _Metrics(Response):
    media_type = "text/plain; version=0.0.4"


async def _no_jobs() -> None:
    raise NotFoundError(
        "This server runs no jobs, or they have not started yet. They need Ray, and a place for "
        "their results: see --storage."
    )


def _health_routes(fleet: Fleet) -> APIRouter:
    router = APIRouter()

    @router.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    @router.get("/healthz")
    async def health() -> schemas.Status:
        """The server is up."""
        return schemas.Status(status="ok")

    @router.get("/readyz", responses={"503": schemas.refusals()["503"]})
    async def readiness() -> schemas.Status:
        """Every policy has loaded and computed an action."""
        if waiting := await fleet.unready():  # open to all, so it names none
            raise UnavailableError(f"Applications that are not ready yet: {len(waiting)}.")
        return schemas.Status(status="ready")

    return router


def _policy_routes(fleet: Fleet, limits: Limits) -> APIRouter:
    router = APIRouter(prefix="/v1/policies")

    async def redirect(request: Request, policy_id: str, route: str) -> Response:
        alias = await find_alias(fleet, policy_id)
        if alias is None:
            raise not_ready(policy_id)
        document = await _document(request, alias, limits) if route else {}
        owners = alias.share_out(*_episodes(document, limits))
        split = alias.split()
        if len(owners) > 1 and route == "/act_batch":
            query = document | {"split": split}
            path, its_id = request.scope["path"], problems.request_id(request.scope).encode()
            answer = await relay_batch(fleet, path, its_id, owners, query, limits)
            return _batch_response(request, answer)
        chosen = next(iter(owners))
        location = f"{request.scope['root_path']}/v1/policies/{chosen}{route}"
        if route.startswith("/act") and split:
            location += f"?split={split}"
        return JSONResponse(_table(alias, split), 307, {"Location": location})

    def add(operation: schemas.Operation) -> None:
        async def endpoint(request: Request, policy_id: str) -> Response:
            return await redirect(request, policy_id, operation.path)

        router.add_api_route(
            f"/{{policy_id}}{operation.path}",
            endpoint,
            methods=["POST" if operation.takes else "GET"],
            name=operation.name,
            description=operation.description,
            status_code=operation.status,
            responses=schemas.gives(operation.gives, operation.status),
            openapi_extra=schemas.takes(operation.takes[0]) if operation.takes else None,
        )

    @router.get("", responses={200: {"model": schemas.Listing}})
    async def list_policies() -> Response:
        """Every policy's description, and the aliases."""
        policies = await fleet.policies()
        listing = {
            "policies": [known or {"id": name, "ready": False} for name, known in policies.items()],
            "aliases": {alias: dict(weights) for alias, weights in fleet.aliases().items()},
        }
        return Response(bodies.encode(listing, as_msgpack=False), media_type="application/json")

    for operation in (schemas.DESCRIBE, *schemas.POSTS):
        add(operation)

    @router.get("/{policy_id}/openapi.json")
    async def policy_openapi(request: Request, policy_id: str) -> Response:
        """These routes with one policy's own types, to generate a client from."""
        # Not a redirect: a client that is made for an alias must go on calling the alias.
        if (alias := await find_alias(fleet, policy_id)) is None:
            raise not_ready(policy_id)
        weights = alias.weights
        names = sorted(weights, key=weights.__getitem__, reverse=True)
        if not (policies := [it for name in names if (it := alias.policies[name])]):
            raise not_ready(names[0])
        root = request.scope["root_path"]
        return JSONResponse(
            await run_in_threadpool(policy_document, policy_id, policies, root, is_alias=True)
        )

    return router


async def _document(request: Request, alias: Alias, limits: Limits) -> dict[str, Any]:
    packed = bodies.sends_msgpack(dict(request.scope["headers"]))
    known = [it for name, it in alias.policies.items() if it and name in alias.configured]
    budgets = [limits.budget(it["observation_space"], limits.max_observations) for it in known]
    budget = max(budgets, key=lambda it: it.values, default=limits.tensor_budget())
    return bodies.decode(await request.body(), packed, budget)


def _episodes(document: dict[str, Any], limits: Limits) -> tuple[list[Any], list[Any]]:
    """Each row's state and episode ID. Rows that are past the limit are refused later."""

    def column(name: str) -> list[Any]:
        rows = document.get(f"{name}s")
        return rows[: limits.max_observations] if isinstance(rows, list) else [document.get(name)]

    return column("state"), column("episode_id")


def _batch_response(request: Request, answer: dict[str, Any]) -> Response:
    if "code" in answer:
        return problems.problem_response(answer, "")
    headers = dict(request.scope["headers"])
    head, body = as_answer(answer, bodies.wants_msgpack(headers, bodies.sends_msgpack(headers)))
    return Response(body, head.status, head.fields)


def _table(alias: Alias, split: str | None) -> dict[str, Any]:
    try:
        weights = alias.weights
    except UnavailableError:  # an episode under way can still finish
        weights = {}
    table: dict[str, Any] = {"weights": weights, "versions": alias.versions}
    return table | {"split": split} if split else table
