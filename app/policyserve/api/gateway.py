"""The application behind every path that no policy or job owns."""

from collections.abc import Iterable
from typing import Any

from starlette.responses import Response

from policyserve.api.app import App
from policyserve.api.fleet import Fleet
from policyserve.api.limits import Limits
from policyserve.errors import UnavailableError


def build_gateway(
    fleet: Fleet, *, limits: Limits | None = None, keys: Iterable[str] | None = None
) -> App:
    app = App(limits=limits, keys=keys, raw_bodies=True, openapi_url="/openapi.json")

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def readiness() -> dict[str, str]:
        if await fleet.unready():
            raise UnavailableError("Not every policy is ready.")
        return {"status": "ready"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await fleet.metrics(), media_type="text/plain; version=0.0.4")

    @app.get("/v1/policies")
    async def list_policies() -> dict[str, Any]:
        policies = await fleet.policies()
        return {
            "policies": [known or {"id": name, "ready": False} for name, known in policies.items()],
            "aliases": fleet.aliases(),
        }

    return app
