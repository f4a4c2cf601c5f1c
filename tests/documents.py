import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language, containing=""):
    """The code blocks that have this text, at least one, from a page of docs/ or a whole path."""
    found = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)
    chosen = [code for code in found if containing in code]
    assert chosen, f"{page} has no {language} block with {containing!r}"
    return chosen
