"""The function that RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names."""

from starlette.middleware import Middleware

from policyserve.api.front.buffering import BufferingMiddleware
from policyserve.api.front.install import use_our_connections
from policyserve.serving import ray_private


def middlewares() -> list[Middleware]:
    """For Serve's Python proxy. Serve also asks in each replica, where ours buffer already."""
    if ray_private.in_replica():
        return []
    use_our_connections()
    return [Middleware(BufferingMiddleware)]
