"""An alias in a Serve config or a RayService manifest."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import yaml
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import LiteralScalarString, SingleQuotedScalarString

from policyserve.errors import InputError
from policyserve.serving.arguments import POLICIES_PREFIX, PolicyArgs, absolute
from policyserve.serving.launcher import serve_schema
from policyserve.serving.launcher.config import (
    GATEWAY,
    POLICY,
    Config,
    aliases_of,
    as_config,
    builder_of,
    check_config,
    policy_applications,
)
from policyserve.serving.promotion import history, saving
from policyserve.serving.promotion.json_edits import is_json
from policyserve.serving.promotion.step import Step
from policyserve.serving.promotion.yaml_edits import documents_of, edited
from policyserve.storage.yaml_file import parse_yaml

Weights = dict[str, float]

_CONFIG = "serveConfigV2"
_OF_ONE_SOURCE = (
    "source",
    "version",
    "training_config",
    "assume_default_connectors",
    "metric",
    "mode",
)

_OF_A_NETWORK = ("module_id", "runtime", "device")
_OF_A_RULE = ("observation_space", "action_space")


class AliasFile:
    """Changes are made in memory, and checked as a whole config, until `save`."""

    def __init__(self, path: str, alias: str) -> None:
        self.path, self.alias = path, alias
        self.promoted_from: Weights | None = None
        self._read = saving.read_saved(path)
        self._encoding = json.detect_encoding(self._read)
        documents = parse_yaml(self._read, path, many=True).value
        text = self._read.decode(self._encoding)
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._text = text.replace("\r\n", "\n").removesuffix("\n") + "\n"
        self.is_manifest = any(isinstance(it, dict) and "kind" in it for it in documents)
        if path.lower().endswith(".json") and not self.is_manifest:
            self._text = history.as_json(self._text)
        serve_schema.check_keys(config := self._config())
        serve_schema.check_without_ray(config)

    def weights(self) -> Weights:
        """Empty if there is no such alias."""
        check_config(config := self._config(), on_ray=False)
        return aliases_of(config).get(self.alias, {})

    def policies(self) -> dict[str, PolicyArgs]:
        return {it["name"]: PolicyArgs(**it["args"]) for it in policy_applications(self._config())}

    def promote(self, policy_id: str, share: float) -> None:
        """The other policies keep their proportions in what is left."""
        after = self._split_with(policy_id, share)
        if not same_split(self.weights(), after):
            self.end_steps()
            self._remember()
            self._set(after)

    def step(self) -> Step | None:
        """Where `promote --steps` has got to. None if the alias has since been moved by hand."""
        step = Step.read(history.pop(self._history(), self.alias, history.AT)[1])
        return step if step and shares(self.weights()).get(step.policy) == step.share else None

    def take_step(self, policy_id: str, share: float) -> None:
        """All the steps of a run are one promotion, so one rollback undoes them."""
        after, is_first = self._split_with(policy_id, share), self.step() is None
        self.end_steps()
        if is_first:
            self._remember()
        self._set(after)
        step = Step(policy_id, shares(after)[policy_id], datetime.now(UTC))
        self._edit_history(lambda text: history.push(text, self.alias, step.record(), history.AT))

    def end_steps(self) -> None:
        if history.pop(self._history(), self.alias, history.AT)[1] is not None:
            self._edit_history(lambda text: history.pop(text, self.alias, history.AT)[0])

    def leader(self, but: str) -> str | None:
        """The policy with the largest share, of the others."""
        others = {name: it for name, it in shares(self.weights()).items() if name != but}
        return max(others, key=others.__getitem__, default=None)

    def add_policy(self, policy_id: str, source: str) -> bool:
        """With the settings of the one that it is to replace. False if it is there already."""
        if not source:
            raise InputError(
                "--source: expected a checkpoint, a bundle or a rule, received nothing."
            )
        check_config(config := self._config(), on_ray=False)
        known = {it["name"]: it for it in policy_applications(config)}
        if policy_id in known:
            if (its := known[policy_id]["args"]["source"]) not in (source, absolute(source)):
                raise InputError(
                    f"--source: {self.path} already has a policy {policy_id}, from {its}. Give "
                    "the new one another ID."
                )
            return False
        model = known.get(self.leader(policy_id) or "", {"import_path": POLICY, "args": {}})
        left_out = _OF_ONE_SOURCE + (
            _OF_A_NETWORK if PolicyArgs(source=source).is_rule else _OF_A_RULE
        )
        args = {key: it for key, it in model["args"].items() if key not in left_out}
        application: Config = {"name": policy_id, "route_prefix": POLICIES_PREFIX + policy_id}
        application = application | model | application
        application["args"] = {"source": source if self.is_manifest else absolute(source)} | args

        def change(documents: list[Any]) -> None:
            documents[0]["applications"].append(_as_texts(application))

        self._edit_config(lambda text: edited(text, change))
        self.weights()
        return True

    def remove_policy(self, policy_id: str) -> None:
        def change(documents: list[Any]) -> None:
            applications = documents[0]["applications"]
            del applications[[it.get("name") for it in applications].index(policy_id)]

        self._edit_config(lambda text: edited(text, change))
        self.weights()

    def roll_back(self) -> None:
        _, split = history.pop(self._history(), self.alias)
        if split is None:
            raise InputError(
                f"{self.path} records no earlier split of {self.alias!r}. Choose its policy "
                f"with `policyserve promote {self.alias} ID`."
            )
        self.end_steps()
        self._edit_history(lambda text: history.pop(text, self.alias)[0])
        try:
            self._set(split)
        except InputError as error:
            raise InputError(f"Cannot go back to {json.dumps(split)}. {error}") from None

    def save(self) -> bool:
        """False, with nothing written, if the file has changed since it was read."""
        content = self._text.replace("\n", self._newline).encode(self._encoding)
        return saving.replace_if_unchanged(self.path, self._read, content)

    def _split_with(self, policy_id: str, share: float) -> Weights:
        known = [app.get("name") for app in policy_applications(self._config())]
        if policy_id not in known:
            raise InputError(
                f"{self.path} has no policy {policy_id!r}, only {known}. Add it there first, or "
                "with --source."
            )
        before = self.promoted_from = self.weights()
        others = {name: it for name, it in before.items() if it and name != policy_id}
        if share < 100 and not others:
            raise InputError(
                f"--share: {self.alias} has no other policy to take the rest. First promote the "
                "one that serves now, without --share."
            )
        split = {name: it * (100 - share) / sum(others.values()) for name, it in others.items()}
        return {name: _tidy(it) for name, it in (split | {policy_id: share}).items() if it}

    def _remember(self) -> None:
        if self.weights():
            was = aliases_in(self._config())[self.alias]
            self._edit_history(lambda text: history.push(text, self.alias, was))

    def _history(self) -> str:
        """The text that holds it. A manifest in JSON has no place for it but its config."""
        return self._config_text() if is_json(self._text) else self._text

    def _edit_history(self, edit: Callable[[str], str]) -> None:
        if is_json(self._text):
            self._edit_config(edit)
        else:
            self._text = edit(self._text)

    def _set(self, split: Any) -> None:
        def change(documents: list[Any]) -> None:
            aliases = aliases_in(documents[0])
            if isinstance(split, dict) and _has_own_map(aliases, self.alias):
                old = aliases[self.alias]
                for name in old.keys() - split.keys():
                    del old[name]
                old.update({_as_text(name): it for name, it in split.items()})
            elif isinstance(split, dict):
                one_line = CommentedMap({_as_text(name): it for name, it in split.items()})
                one_line.fa.set_flow_style()
                aliases[_as_text(self.alias)] = one_line
            else:
                aliases[_as_text(self.alias)] = _as_text(split)

        self._edit_config(lambda text: edited(text, change))
        self.weights()

    def _edit_config(self, edit: Callable[[str], str]) -> None:
        def in_manifest(documents: list[Any]) -> None:
            spec = self._service(documents)
            spec[_CONFIG] = LiteralScalarString(edit(spec[_CONFIG]))

        self._text = edited(self._text, in_manifest) if self.is_manifest else edit(self._text)

    def _config_text(self) -> str:
        return self._service(documents_of(self._text))[_CONFIG] if self.is_manifest else self._text

    def _config(self) -> Config:
        text = self._config_text()
        where = f"serveConfigV2 in {self.path}" if self.is_manifest else self.path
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
                f"{self.path}: expected one RayService with a Serve config as the text of its "
                "serveConfigV2. If Kustomize fills that in from a file, give that file."
            )
        return specs[0]


def aliases_in(config: Any) -> Any:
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


def _has_own_map(aliases: Any, alias: str) -> bool:
    """Whether it can be changed in place, which keeps its style. Another may share its anchor."""
    split = aliases.get(alias)
    if not isinstance(split, CommentedMap):
        return isinstance(split, dict)
    is_merged = split.merge or alias not in dict(aliases.non_merged_items())
    return (
        not is_merged
        and sum(it is split for it in aliases.values()) == 1
        and not split.anchor.value
    )


def _tidy(weight: float) -> float:
    rounded = float(f"{weight:.6g}")
    return int(rounded) if rounded.is_integer() else rounded


def _as_texts(value: Any) -> Any:
    """A copy that shares nothing, or it would be written as an anchor."""
    if isinstance(value, dict):
        return {_as_texts(key): _as_texts(it) for key, it in value.items()}
    if isinstance(value, list):
        return list(map(_as_texts, value))
    return _as_text(value) if isinstance(value, str) else value


def _as_text(name: Any) -> Any:
    """Ray reads YAML 1.1, where `on` and `010` need the quotes that ruamel.yaml leaves out."""
    is_plain = yaml.safe_dump(name).startswith(str(name))
    return name if is_plain else SingleQuotedScalarString(name)
