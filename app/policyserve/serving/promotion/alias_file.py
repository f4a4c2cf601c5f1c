"""An alias in a Serve config or a RayService manifest. Its earlier splits are comments there."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import LiteralScalarString, SingleQuotedScalarString

from policyserve.errors import InputError
from policyserve.serving.launcher import serve_schema
from policyserve.serving.launcher.config import (
    GATEWAY,
    Config,
    aliases_of,
    as_config,
    builder_of,
    check_config,
    policy_applications,
)
from policyserve.serving.promotion.yaml_edits import edited
from policyserve.yaml_file import parse_yaml, read_bytes

Weights = dict[str, float]

_RECORD = "# For `policyserve rollback`: {alias} was "
_CONFIG = "serveConfigV2"


class AliasFile:
    """Changes are made in memory, and checked as a whole config, until `save`."""

    def __init__(self, path: str, alias: str) -> None:
        self._path, self._alias = path, alias
        self._read = read_bytes(path)
        self._encoding = json.detect_encoding(self._read)
        documents = parse_yaml(self._read, path, many=True).value
        text = self._read.decode(self._encoding)
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._text = text.replace("\r\n", "\n").removesuffix("\n") + "\n"
        self.is_manifest = any(isinstance(it, dict) and "kind" in it for it in documents)
        serve_schema.check_keys(config := self._config())
        serve_schema.check_without_ray(config)

    def weights(self) -> Weights:
        """Empty if there is no such alias."""
        check_config(config := self._config(), on_ray=False)
        return aliases_of(config).get(self._alias, {})

    def promote(self, policy_id: str, share: float) -> None:
        """The other policies keep their proportions in what is left."""
        known = [app.get("name") for app in policy_applications(self._config())]
        if policy_id not in known:
            raise InputError(
                f"{self._path} has no policy {policy_id!r}, only {known}. Add it there first."
            )
        before = self.weights()
        others = {name: it for name, it in before.items() if it and name != policy_id}
        if share < 100 and not others:
            raise InputError(
                f"--share: {self._alias} has no other policy to take the rest. First promote the "
                "one that serves now, without --share."
            )
        split = {name: it * (100 - share) / sum(others.values()) for name, it in others.items()}
        after = {name: _tidy(it) for name, it in (split | {policy_id: share}).items() if it}
        if same_split(before, after):
            return
        if before:
            was = self._aliases(self._config())[self._alias]
            self._text += f"{_RECORD.format(alias=self._alias)}{json.dumps(was)}\n"
        self._set(after)

    def roll_back(self) -> None:
        start = re.escape(_RECORD.format(alias=self._alias))
        records = list(re.finditer(f"^{start}(.*)\n", self._text, re.MULTILINE))
        if not records:
            raise InputError(
                f"{self._path} records no earlier split of {self._alias!r}. Choose its policy "
                f"with `policyserve promote {self._alias} ID`."
            )
        last = records[-1]
        self._text = self._text[: last.start()] + self._text[last.end() :]
        try:
            self._set(parse_yaml(last[1].encode(), "its record").value)
        except InputError as error:
            raise InputError(f"Cannot go back to {last[1]}. {error}") from None

    def save(self) -> None:
        """A server that follows the file sees the old text or the new, and nothing between."""
        content = self._text.replace("\n", self._newline).encode(self._encoding)
        target = Path(self._path).expanduser().resolve()
        if read_bytes(target) != self._read:
            raise InputError(f"{self._path} was changed meanwhile. Run this again.")
        try:
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as drafts:
                with (draft := Path(drafts, target.name)).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                shutil.copymode(target, draft)
                draft.replace(target)
        except OSError as error:
            raise InputError(f"Cannot write {self._path}: {error.strerror}.") from None

    def _set(self, split: Any) -> None:
        def in_config(documents: list[Any]) -> None:
            aliases = self._aliases(documents[0])
            if isinstance(split, dict) and isinstance(old := aliases.get(self._alias), dict):
                for name in old.keys() - split.keys():
                    del old[name]
                old.update({_as_text(name): it for name, it in split.items()})
            elif isinstance(split, dict):
                one_line = CommentedMap({_as_text(name): it for name, it in split.items()})
                one_line.fa.set_flow_style()
                aliases[_as_text(self._alias)] = one_line
            else:
                aliases[_as_text(self._alias)] = _as_text(split)

        def in_manifest(documents: list[Any]) -> None:
            spec = self._service(documents)
            spec[_CONFIG] = LiteralScalarString(edited(spec[_CONFIG], in_config))

        self._text = edited(self._text, in_manifest if self.is_manifest else in_config)
        self.weights()

    def _config(self) -> Config:
        text, where = self._text, self._path
        if self.is_manifest:
            text = self._service(list(yaml.safe_load_all(text)))[_CONFIG]
            where = f"serveConfigV2 in {where}"
        return as_config(parse_yaml(text.encode(), where).value, where)

    def _service(self, documents: list[Any]) -> Any:
        specs = [
            it["spec"]
            for it in documents
            if isinstance(it, dict) and it.get("kind") == "RayService"
            if isinstance(it.get("spec"), dict) and "applications" in str(it["spec"].get(_CONFIG))
        ]
        if len(specs) != 1 or not isinstance(specs[0][_CONFIG], str):
            raise InputError(
                f"{self._path}: expected one RayService with a Serve config as the text of its "
                "serveConfigV2. If Kustomize fills that in from a file, give that file."
            )
        return specs[0]

    def _aliases(self, config: Any) -> Any:
        """It adds whatever is missing on the way there."""
        gateway: Any = next((it for it in config["applications"] if builder_of(it) == GATEWAY), {})
        if not gateway.get("deployments"):
            gateway["deployments"] = [{"name": "Gateway"}]
        place = gateway["deployments"][0]
        for key in ("user_config", "aliases"):
            if not isinstance(place.get(key), dict) or not place[key]:
                place[key] = {}
            place = place[key]
        return place


def same_split(one: Weights, other: Weights) -> bool:
    return shares(one) == shares(other)


def shares(weights: Weights) -> Weights:
    """In percent."""
    return {name: _tidy(100 * it / sum(weights.values())) for name, it in weights.items() if it}


def _tidy(weight: float) -> float:
    rounded = float(f"{weight:.6g}")
    return int(rounded) if rounded.is_integer() else rounded


def _as_text(name: Any) -> Any:
    """Ray reads YAML 1.1, where `on` and `010` need the quotes that ruamel.yaml leaves out."""
    is_plain = yaml.safe_dump(name).startswith(str(name))
    return name if is_plain else SingleQuotedScalarString(name)
