"""What `promote` and `rollback` do to a file. test_updates.py has them with a server."""

import json
import os
import random
import re
import shutil
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

import policyserve
from policyserve.cli.main import main
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import aliases_of, build_config, dump_config
from policyserve.serving.launcher.modes import free_port
from policyserve.serving.promotion.json_edits import with_value

ROOT = Path(__file__).parents[2]
SPLIT = "production: { cartpole: 100 }"
TEXT = (ROOT / "serve_config.yaml").read_text() + "".join(
    f"\n  # The policy {name}.\n  - name: '{name}'\n    route_prefix: /v1/policies/{name}\n"
    "    import_path: policyserve.serving:policy\n    args: { source: demo }  # spaced out\n"
    for name in ("next", "on", "010")
)
ALIASES = TEXT[TEXT.index("    deployments:") : TEXT.index(SPLIT) + len(SPLIT) + 1]
MANIFEST = f"""\
apiVersion: v1
kind: Namespace
metadata: {{ name: policyserve }} # first
---
# The service.
apiVersion: ray.io/v1
kind: RayService
spec:
  serveConfigV2: | # as text
{textwrap.indent(TEXT, "    ")}
  rayClusterConfig: # after it
    workerGroupSpecs:
    - {{ groupName: "on", suspend: no }}
"""
STYLES = {
    "one line": TEXT.replace(SPLIT, f"{SPLIT} # live"),
    "a name": TEXT.replace(SPLIT, "production: cartpole # live"),
    "a block": TEXT.replace(SPLIT, "production: # live\n              cartpole: 3 # since May"),
    "no last newline": TEXT.rstrip(),
    "an end marker": f"---\n{TEXT}...\n",
    "printed": dump_config(yaml.safe_load(TEXT)),
    "four spaces": yaml.safe_dump(yaml.safe_load(TEXT), indent=4),
    "JSON": json.dumps(yaml.safe_load(TEXT), indent=2),
    "a manifest in JSON": json.dumps(list(yaml.safe_load_all(MANIFEST))[-1]),
    "flow style": yaml.safe_dump(yaml.safe_load(TEXT), default_flow_style=True, default_style='"'),
    "a manifest": MANIFEST,
    "a rendered manifest": yaml.safe_dump_all(yaml.safe_load_all(MANIFEST)),
}


class File:
    def __init__(self, path, capsys):
        self.path, self._capsys = path, capsys
        path.write_text(TEXT)

    def run(self, *arguments, status=0):
        before = self.path.read_bytes()
        assert main([*arguments, "--config", str(self.path)]) == status, self._capsys.readouterr()
        assert status == 0 or self.path.read_bytes() == before
        return "".join(self._capsys.readouterr())

    def config(self):
        document = list(yaml.safe_load_all(self.path.read_bytes()))[-1]
        return yaml.safe_load(document["spec"]["serveConfigV2"]) if "spec" in document else document

    def split(self, alias="production"):
        return aliases_of(self.config())[alias]


@pytest.fixture
def file(tmp_path, capsys):
    return File(tmp_path / "serve.yaml", capsys)


@pytest.mark.parametrize("style", STYLES)
def test_each_rollback_undoes_one_promotion_and_comments_stay(file, style):
    file.path.write_text(text := STYLES[style])
    first, comments = file.config(), re.findall(r"(?<!\S)# [\w ]+", text)
    assert "cartpole (90%), next (10%)" in file.run("promote", "production", "next", "--share=10")
    assert file.split() == {"cartpole": 90, "next": 10}
    for _ in range(2):  # the second changes nothing, and leaves nothing to undo
        file.run("promote", "production", "next")
    assert file.split() == {"next": 100}
    if style != "a rendered manifest":  # where they are inside one folded string
        assert [it for it in comments if it not in file.path.read_text()] == []
    file.run("rollback", "production")
    assert file.split() == {"cartpole": 90, "next": 10}
    file.run("rollback", "production")
    assert file.config() == first
    assert "records no earlier split" in file.run("rollback", "production", status=2)


@pytest.mark.parametrize("text", [TEXT, MANIFEST], ids=["config", "manifest"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_aliass_line_changes_in_a_file_from_windows(file, text, encoding):
    file.path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    file.path.chmod(0o640)
    file.run("promote", "production", "next", "--share", "12.5%")
    expected = text.replace(SPLIT, "production: {cartpole: 87.5, next: 12.5}")
    expected += '# For `policyserve rollback`: production was {"cartpole": 100}\n'
    assert file.path.read_bytes() == expected.replace("\n", "\r\n").encode(encoding)
    assert file.path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.replace(ALIASES, ""),
        TEXT.replace(SPLIT, ""),
        TEXT.replace(ALIASES, "    deployments: [{ name: Gateway, num_replicas: 2 }]\n"),
        dump_config(build_config({"on": PolicyArgs(source="demo")})),
    ],
    ids=["beside another", "no deployments", "no aliases", "no user_config", "printed"],
)
def test_an_alias_is_created_under_names_that_stay_text(file, text):
    file.path.write_text(text)
    file.run("promote", "no", "on")
    assert file.split("no") == {"on": 100}
    assert [it for it in text.splitlines() if "#" in it and it not in file.path.read_text()] == []


def test_the_other_policies_keep_their_proportions(file):
    file.run("promote", "production", "next", "--share", "25")
    file.run("promote", "production", "010", "--share", "20")
    assert file.split() == {"cartpole": 60, "next": 20, "010": 20}
    file.run("promote", "production", "010", "--share", "0")
    assert file.split() == {"cartpole": 75, "next": 25}


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (TEXT, "production nxt", "has no policy 'nxt'"),
        (TEXT, "next cartpole", "a policy has this ID"),
        (TEXT, "a/b next", "names that match"),
        (TEXT, "staging next --share 10", "no other policy to take the rest"),
        (TEXT, "production next --wait ftp://x", "url"),
        (TEXT.replace("  port", "\tport"), "production next", "line 7, is not valid YAML"),
        (TEXT.replace("user_config", "userconfig"), "production next", "unknown key"),
        ("", "production next", "not a Ray Serve config"),
        ("applications: []", "production next", "has no policy"),
        ((ROOT / "deploy/base/rayservice.yaml").read_text(), "production next", "give that file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_and_the_file_stays(file, text, arguments, message):
    file.path.write_text(text)
    assert message in file.run("promote", *arguments.split(), status=2)


@pytest.mark.parametrize("share", ["-1", "101", "nan", "ten", "1,5"])
def test_a_share_is_a_percentage(file, share):
    with pytest.raises(SystemExit, match="2"):
        file.run("promote", "production", "next", f"--share={share}")


def test_a_rollback_to_a_policy_that_is_gone_is_refused(file):
    file.run("promote", "production", "next")
    file.path.write_text(re.sub(r"(name: |policies/)cartpole", r"\1other", file.path.read_text()))
    assert "received 'cartpole'" in file.run("rollback", "production", status=2)


def test_a_rollback_mends_an_alias_whose_policy_is_gone(file):
    file.run("promote", "production", "next")
    file.path.write_text(re.sub(r"(name: '|policies/)next", r"\1other", file.path.read_text()))
    file.run("rollback", "production")
    assert file.split() == {"cartpole": 100}


@pytest.mark.parametrize("flag", ["--wait", "--dashboard"])
def test_nothing_is_saved_if_the_server_is_not_there(file, flag):
    url = f"http://127.0.0.1:{free_port()}"
    assert "was left as it is" in file.run("promote", "production", "next", flag, url, status=1)


def with_aliases(*lines):
    return TEXT.replace(SPLIT, ("\n" + " " * 12).join(lines))


SHARED = {
    "a map": with_aliases("production: &both { cartpole: 100 }", "staging: *both"),
    "a block": with_aliases("production: &both", "  cartpole: 100", "staging: *both"),
    "as dumped": with_aliases("production: &id001", "  cartpole: 100", "staging: *id001"),
    "a name": with_aliases("production: &both cartpole", "staging: *both"),
    "a weight": with_aliases("production: { cartpole: &all 100 }", "staging: { cartpole: *all }"),
    "a merge": with_aliases("production: &both { cartpole: 100 }", "staging: { <<: *both }"),
    "merged aliases": with_aliases("<<: { production: &it { cartpole: 1 }, staging: *it }"),
}


@pytest.mark.parametrize("style", SHARED)
@pytest.mark.parametrize(("moved", "other"), [("staging", "production"), ("production", "staging")])
def test_an_alias_that_shares_an_anchor_stays(file, style, moved, other):
    file.path.write_text(SHARED[style])
    first = file.config()
    before = file.split(other)
    file.run("promote", moved, "next", "--share=10")
    assert (file.split(moved), file.split(other)) == ({"cartpole": 90, "next": 10}, before)
    file.run("rollback", moved)
    assert file.config() == first


def test_an_anchor_that_shares_all_aliases_with_another_application_is_refused(file):
    other = "  - { name: mine, import_path: 'mine:app', route_prefix: /mine, args: *all }\n"
    file.path.write_text(TEXT.replace("aliases:", "aliases: &all") + other)
    assert "Edit it by hand" in file.run("promote", "production", "next", status=2)


def test_promotes_at_once_all_count(file):
    file.path.write_text(STYLES["JSON"])
    commands = [["promote", f"a{n}", "next", "--config", str(file.path)] for n in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(main, commands)) == [0] * 4
    assert [file.split(f"a{n}") for n in range(4)] == [{"next": 100}] * 4
    assert os.listdir(file.path.parent) == [file.path.name]


@pytest.mark.parametrize("may_chown", [True, False])
def test_the_file_keeps_its_owner(file, monkeypatch, may_chown):
    try:
        os.chown(file.path, 1234, 5678)
    except OSError:
        pytest.skip("needs root")
    if not may_chown:
        monkeypatch.setattr(os, "chown", lambda *arguments: None)
    file.path.chmod(0o660)
    file.run("promote", "production", "next")
    file.run("rollback", "production")
    found = file.path.stat()
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == (1234, 5678, 0o660)
    assert file.split() == {"cartpole": 100}


def test_json_stays_json_that_a_server_takes_and_comes_back_as_it_was(file):
    text = STYLES["JSON"].replace('"demo"', '"demo",\n        "deadline_s": 0.00001') + "\n"
    file.path.write_text(text)
    file.run("promote", "production", "next", "--share=10")
    assert json.loads(file.path.read_text()) == file.config()
    assert main(["serve", "--no-ray", "--print-config", "--config", str(file.path)]) == 0
    file.run("rollback", "production")
    assert file.path.read_text() == text


@pytest.mark.parametrize("name", ["promoted.yaml", "promoted.json"])
def test_the_first_releases_history_rolls_back(file, tmp_path, name):
    file.path = Path(shutil.copy(Path(__file__).with_name("stored_history") / name, tmp_path))
    for split in ({"v1": 90, "v2": 10}, {"v1": 1}):
        file.run("rollback", "production")
        assert file.split() == split
        assert name.endswith(".yaml") or json.loads(file.path.read_text())


@pytest.fixture
def with_other_env(file):
    """Its source is relative to the config, and the command runs elsewhere."""
    shutil.copytree(ROOT / "tests/bundles/format-1/sac", file.path.with_name("pendulum"))
    file.path.write_text(TEXT.replace("source: demo }", "source: pendulum }", 1))
    return file


def test_other_spaces_need_force_and_can_be_rolled_back(with_other_env):
    file = with_other_env
    said = file.run("promote", "production", "next", status=2)
    assert "--force" in said
    assert str(policyserve.load("demo").action_space) in said
    assert "cannot share" in file.run(
        "promote", "production", "next", "--share=5", "--force", status=2
    )
    file.run("promote", "production", "next", "--force")
    assert file.split() == {"next": 100}
    file.run("rollback", "production")
    assert "not checked" not in file.run("promote", "production", "on")


def test_a_source_that_only_the_server_can_read_is_named(file):
    file.path.write_text(TEXT.replace("source: demo }", "source: /models/next }", 1))
    assert "spaces of next were not checked" in file.run("promote", "production", "next")


@pytest.mark.parametrize("indent", [None, 2])
def test_json_is_edited_to_any_value(indent):
    chance = random.Random(0)

    def value(depth):
        kind = chance.randrange(4) if depth else 0
        if kind == 0:
            return chance.choice([None, 2, 0.5, "", 'é"#: {', "\N{ROCKET}"])
        keys = chance.sample("abc", chance.randrange(4))
        return (
            [value(depth - 1) for _ in keys] if kind == 1 else {k: value(depth - 1) for k in keys}
        )

    for _ in range(200):
        old, new = {"a": value(3)}, {"a": value(3)}
        text = json.dumps(old, indent=indent, ensure_ascii=bool(indent))
        assert json.loads(with_value(text, new)) == new
        assert with_value(text, old) == text
