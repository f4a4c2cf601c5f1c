"""The examples of docs/http.md and docs/client.md, run in order against a server."""

import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from api.toy_policies import Site, linear
from policyserve import PolicyServeError
from policyserve.api.front.buffering import StalledError
from policyserve.api.limits import Limits

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def site():
    return Site({"cartpole": linear()})


@pytest.fixture
def blocks(url, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def read(page):
        text = (DOCS / page).read_text().replace("127.0.0.1:8000", url.removeprefix("http://"))
        return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)

    return read


@pytest.mark.parametrize("page", ["http.md", "client.md"])
def test_python_examples(blocks, site, page):
    namespace = {}
    examples = [code for language, code in blocks(page) if language == "python"]
    assert examples
    for code in examples:
        site.observed.clear()
        exec(code, namespace)
        assert {outcome for *_, outcome in site.observed} == {"ok"}


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_examples_give_the_answers_shown(blocks):
    found = blocks("http.md")
    for (language, code), (next_language, shown) in itertools.pairwise(found):
        if language == "sh":
            answer = json.loads(subprocess.check_output(code, shell=True))
            if next_language == "json":
                assert answer.keys() == json.loads(shown).keys()
                assert answer.get("detail") == json.loads(shown).get("detail")
            else:
                assert "version" in answer


def test_the_stated_codes_and_limits_are_the_real_ones():
    def family(kind):
        return [kind, *(member for child in kind.__subclasses__() for member in family(child))]

    text, limits = (DOCS / "http.md").read_text(), Limits()
    stated = re.findall(r"^\| (\d{3}) \| `(\w+)`", text, re.MULTILINE)
    real = {(str(kind.http_status), kind.code) for kind in family(PolicyServeError)}
    assert (str(StalledError.http_status), StalledError.code) in stated
    assert set(stated) <= real
    for limit in (
        f"{limits.max_body_bytes >> 20} MiB",
        f"{limits.max_observations:,}",
        limits.max_depth,
    ):
        assert f"| {limit} |" in text
