"""Work that outlives the request which started it."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any


def start_task(work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    """Serve cancels what runs in a request's context when that request ends."""
    return asyncio.get_running_loop().create_task(work, context=contextvars.Context())
