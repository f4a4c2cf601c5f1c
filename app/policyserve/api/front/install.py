"""Put the door and the fast lane in front of a uvicorn server's application."""

import logging
import os
from functools import partial
from typing import Any

import uvicorn

from policyserve.api.front.door import Door
from policyserve.api.front.heads import Heads
from policyserve.api.front.lane import FindLane

LANE_VARIABLE = "POLICYSERVE_FAST_LANE"

logger = logging.getLogger("policyserve")


def put_in_front(config: uvicorn.Config, find_lane: FindLane | None) -> None:
    """Call it before the server runs."""
    adapt_connections(config, None if os.environ.get(LANE_VARIABLE) == "0" else find_lane)
    config.loaded_app = Door(config.loaded_app)
    # A few kilobytes could inflate to megabytes, and an idle stream would hold zlib's buffers.
    config.ws_per_message_deflate = False


def adapt_connections(config: uvicorn.Config, find_lane: FindLane | None = None) -> None:
    """The part of `put_in_front` that a server with a door of its own needs."""
    if not config.loaded:
        config.load()
    try:
        from policyserve.api.front import connections

        connections.check_uvicorn(config)
    except (ImportError, AttributeError, TypeError) as error:
        logger.warning("This uvicorn has moved what the fast lane needs (%s).", error)
        return
    protocol: Any = connections.Connection
    if find_lane:
        protocol = partial(connections.LaneConnection, Heads(find_lane))
    config.http_protocol_class = protocol
