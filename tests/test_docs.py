import json
import re
from pathlib import Path

import pytest

import policyserve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


@pytest.mark.parametrize("page", ["README.md", "docs/http.md"])
def test_the_first_answer_shown_is_the_demos(page):
    text = (ROOT / page).read_text()
    request = json.loads(re.search(r"cartpole/act -d '(.*)'", text)[1])
    step = policyserve.load("demo").act(**request)
    shown = json.loads(re.search(r"```json\n(.*)", text)[1])
    assert shown == {"action": step.action, "state": step.state, "version": step.version}
