"""Time `policy.act` over the client's own connections, and over HTTP libraries in their place.

It needs wrk, and `pip install urllib3 httpcore httpx aiohttp pyreqwest pycurl`. A library replaces
the client's whole session, so it is spared the retries and the reading of errors.
"""

import argparse
import asyncio
import copy
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from datetime import timedelta
from io import BytesIO
from statistics import median
from types import SimpleNamespace
from typing import Any

import aiohttp
import httpcore
import httpx
import numpy as np
import pycurl
import urllib3
from harness.processes import running
from harness.report import table
from harness.trials import MSGPACK, progress, require_same
from harness.wrk import Request, require_wrk, run_wrk
from pyreqwest.client import ClientBuilder, SyncClientBuilder

import policyserve
from policyserve.serving.launcher.modes import free_port
from policyserve.wire.packing import pack, unpack

Post = Callable[[bytes], Awaitable[Any]]
"""Sends a body, and gives that of the answer. A blocking one never suspends."""

_TIMEOUT_S = 30
_OURS = "ours"
_OBSERVATION = np.array([0, 0, 0.1, 0.5], np.float32)


def blocking_libraries(url: str, stack: AsyncExitStack) -> dict[str, Post]:
    pool = stack.enter_context(urllib3.connection_from_url(url, timeout=_TIMEOUT_S, retries=False))
    core = stack.enter_context(httpcore.ConnectionPool())
    x = stack.enter_context(httpx.Client(timeout=_TIMEOUT_S, trust_env=False))
    builder = SyncClientBuilder().no_proxy().timeout(timedelta(seconds=_TIMEOUT_S))
    rust = stack.enter_context(builder.default_headers(MSGPACK).build())
    curl, path = _curl(url), urllib3.util.parse_url(url).path

    async def by_urllib3(body: bytes) -> bytes:
        return pool.urlopen("POST", path, body, MSGPACK).data

    async def by_httpcore(body: bytes) -> bytes:
        return core.request("POST", url, content=body, headers=MSGPACK).content

    async def by_httpx(body: bytes) -> bytes:
        return x.post(url, content=body, headers=MSGPACK).content

    async def by_pyreqwest(body: bytes) -> bytes:
        return rust.post(url).body_bytes(body).build().send().bytes().to_bytes()

    async def by_pycurl(body: bytes) -> bytes:
        curl.setopt(pycurl.POSTFIELDS, body)
        curl.setopt(pycurl.WRITEDATA, answer := BytesIO())
        curl.perform()
        return answer.getvalue()

    return _by_name(by_urllib3, by_httpcore, by_httpx, by_pyreqwest, by_pycurl)


async def asyncio_libraries(url: str, stack: AsyncExitStack) -> dict[str, Post]:
    enter = stack.enter_async_context
    session = await enter(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S)))
    x = await enter(httpx.AsyncClient(timeout=_TIMEOUT_S, trust_env=False))
    builder = ClientBuilder().no_proxy().timeout(timedelta(seconds=_TIMEOUT_S))
    rust = await enter(builder.default_headers(MSGPACK).build())
    curl, multi = _curl(url), await enter(pycurl.AsyncCurlMulti())

    async def by_aiohttp(body: bytes) -> bytes:
        async with session.post(url, data=body, headers=MSGPACK) as answer:
            return await answer.read()

    async def by_httpx(body: bytes) -> bytes:
        return (await x.post(url, content=body, headers=MSGPACK)).content

    async def by_pyreqwest(body: bytes) -> bytes:
        answer = await rust.post(url).body_bytes(body).build().send()
        return (await answer.bytes()).to_bytes()

    async def by_pycurl(body: bytes) -> bytes:
        curl.setopt(pycurl.POSTFIELDS, body)
        curl.setopt(pycurl.WRITEDATA, answer := BytesIO())
        await multi.perform(curl)
        return answer.getvalue()

    return _by_name(by_aiohttp, by_httpx, by_pyreqwest, by_pycurl)


def _curl(url: str) -> pycurl.Curl:
    curl = pycurl.Curl()
    curl.setopt(pycurl.URL, url)
    curl.setopt(pycurl.PROXY, "")
    curl.setopt(pycurl.TIMEOUT, _TIMEOUT_S)
    curl.setopt(pycurl.HTTPHEADER, [f"{name}: {value}" for name, value in MSGPACK.items()])
    return curl


def _by_name(*posts: Post) -> dict[str, Post]:
    return {post.__name__.removeprefix("by_"): post for post in posts}


def over(post: Post, policy: Any) -> Any:
    async def post_packed(path: str, body: bytes) -> Any:
        return unpack(await post(body), tuples=True)

    policy = copy.copy(policy)
    policy._session = SimpleNamespace(post_packed=post_packed)
    return policy


async def measure(policy: Any, seconds: int, expected: Any) -> tuple[float, float]:
    """One caller's p50, and the CPU time that a call takes in all its threads, in microseconds."""
    awaits = asyncio.iscoroutinefunction(policy.act)
    cpu, ticks = time.process_time(), [time.perf_counter()]
    while ticks[-1] - ticks[0] < seconds:
        step = await policy.act(_OBSERVATION) if awaits else policy.act(_OBSERVATION)
        ticks.append(time.perf_counter())
    cpu = time.process_time() - cpu
    require_same("The server", step.action, expected)
    return 1e6 * np.median(np.diff(ticks)), 1e6 * cpu / (len(ticks) - 1)


async def compare(server: str, rounds: int, seconds: int) -> str:
    url = f"{server}/v1/policies/default/act"
    request = Request(url, pack({"observation": _OBSERVATION}), MSGPACK)
    expected = policyserve.load("demo").act(_OBSERVATION).action
    async with AsyncExitStack() as stack:
        plain = stack.enter_context(policyserve.Client(server)).policy()
        awaited = await (await stack.enter_async_context(policyserve.AsyncClient(server))).policy()
        policies = {}
        for kind, ours, libraries in (
            ("Client", plain, blocking_libraries(url, stack)),
            ("AsyncClient", awaited, await asyncio_libraries(url, stack)),
        ):
            policies[kind, _OURS] = ours
            policies |= {(kind, name): over(post, ours) for name, post in libraries.items()}
        runs = defaultdict(list)
        for number in range(rounds):
            progress(f"Round {number + 1} of {rounds}")
            wrk = 1000 * run_wrk(request, 1, seconds).p50_ms
            for (kind, name), policy in policies.items():
                await asyncio.sleep(0.01)  # the loop notices the connections that idled out
                p50, cpu = await measure(policy, seconds, expected)
                if name == _OURS:
                    our_p50, our_cpu = p50, cpu
                runs[kind, name].append((p50, cpu, p50 / wrk, p50 / our_p50, cpu / our_cpu))
    rows = []
    for names, figures in runs.items():
        p50, cpu, *ratios = zip(*figures, strict=True)
        spreads = [f"{median(it):.2f} ({min(it):.2f} to {max(it):.2f})" for it in ratios]
        rows.append((*names, f"{median(p50):.0f}", f"{median(cpu):.0f}", *spreads))
    ratios = "p50 over wrk's", "p50 over ours", "CPU over ours"
    return table(("Client", "Connections", "p50 µs", "CPU µs", *ratios), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=1, help="of each measurement")
    args = parser.parse_args()
    require_wrk()
    port = free_port()
    command = [sys.executable, "-m", "policyserve", "serve", "demo", "--no-ray", "--port", port]
    with running(command, {"POLICYSERVE_API_KEYS": ""}):
        print(asyncio.run(compare(f"http://127.0.0.1:{port}", args.rounds, args.seconds)))


if __name__ == "__main__":
    main()
