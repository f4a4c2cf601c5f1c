import httpx
import pytest

from api.toy_policies import Site, linear, serving


@pytest.fixture(scope="module")
def site():
    return Site({"plain": linear(), "memory": linear(1, recurrent=True)})


@pytest.fixture(scope="module")
def url(site):
    with serving(site) as url:
        yield url


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, trust_env=False) as http:
        yield http
