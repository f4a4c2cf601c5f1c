import asyncio

import pytest

from api.toy_policies import Site, linear, serving
from policyserve import AsyncClient, Client


class Driven:
    """Lets a test call an async object as if it were the sync one."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        found = getattr(self._target, name)
        if not asyncio.iscoroutinefunction(found):
            return found

        def call(*args, **kwargs):
            result = self._runner.run(found(*args, **kwargs))
            return Driven(result, self._runner) if name == "policy" else result

        return call


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Makes clients of each kind in turn."""
    made = []

    def connect(url, **options):
        if request.param == "sync":
            made.append(Client(url, **options))
        else:
            made.append(Driven(AsyncClient(url, **options), runner))
        return made[-1]

    with asyncio.Runner() as runner:
        yield connect
        for client in made:
            client.close()


@pytest.fixture(scope="module")
def _served():
    site = Site({})
    with serving(site) as url:
        yield site, url


@pytest.fixture
def site(_served):
    site = _served[0]
    site.__init__({"plain": linear(), "old": linear(1, True), "new": linear(2, True)})
    return site


@pytest.fixture
def url(_served, site):
    return _served[1]
