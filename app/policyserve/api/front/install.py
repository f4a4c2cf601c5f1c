"""Put buffering and the fast lane in front of a uvicorn server's application."""

import logging
import os
from functools import partial
from types import ModuleType
from typing import Any

import uvicorn
from starlette.responses import Response

from policyserve.api.calls import FindTaker
from policyserve.api.front import buffering
from policyserve.api.front.heads import Heads
from policyserve.api.front.lane_streams import OpenStreams
from policyserve.api.v1.policy_routes import FindApp

LANE_VARIABLE = "POLICYSERVE_FAST_LANE"

logger = logging.getLogger("policyserve")


def put_in_front(config: uvicorn.Config, find_taker: FindTaker | None, find_app: FindApp) -> None:
    """Call it before the server runs."""
    if not config.loaded:
        config.load()
    config.loaded_app = buffering.BufferingMiddleware(config.loaded_app, find_app)
    # A few kilobytes could inflate to megabytes, and an idle stream would hold zlib's buffers.
    config.ws_per_message_deflate = False
    if connections := _connections(config):
        protocol: Any = connections.Connection
        if find_taker and os.environ.get(LANE_VARIABLE) != "0":
            heads, streams = Heads(find_taker, config.root_path), OpenStreams(buffering.MOST_IDLE)
            protocol = partial(connections.LaneConnection, heads, streams)
        config.http_protocol_class = protocol


def use_our_connections() -> None:
    """In each server that this process starts, for where its config is out of reach."""
    if connections := _connections(uvicorn.Config(Response(), log_config=None)):
        uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{connections.__name__}:Connection"


def _connections(config: uvicorn.Config) -> ModuleType | None:
    try:
        from policyserve.api.front import connections

        connections.check_uvicorn(config)
    except (ImportError, AttributeError, TypeError) as error:
        logger.warning("This uvicorn has moved what the fast lane needs (%s).", error)
        return None
    return connections
