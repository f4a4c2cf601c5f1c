"""Keep the passwords and tokens of an env's config out of whatever is shown or stored."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

from policyserve.errors import CheckpointError, PolicyServeError

HIDDEN = "[secret]"

_PASSWORD = re.compile(r"pass(word|wd|phrase|code)|(^|_)(pwd|pw|pass|pin_?code)$")
_SECRET = re.compile(
    r"(secret|token|credential|cookie)(_|$)|(^|_)(secrets|credentials|creds|cookies)(_|$)"
    r"|(^|_)(auth|oauth|authorization|bearer|jwt|webhook(_url)?)$|(api|access|auth)_?tokens"
    r"|(api|access|account|app|auth|client|encryption|hmac|licen[cs]e|master|private|secret|service"
    r"|session|signing|ssh|subscription|openai|anthropic|wandb|comet)_?keys?(_|$)"
)
_ABOUT_A_SECRET = re.compile(
    r"_(file|filename|path|dir|env|var|name|type|kind|mode|length|len|size|count|reward|url|uri)$"
    r"|(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop)_token$"
)
_ONLY_IN_A_QUERY = ("key", "sig", "signature", "x_amz_signature", "x_goog_signature", "code")
_IN_TEXT = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"://[^\s/:]*:(?!\d+(?:[/?#\s]|$))(?P<secret>[^\s\"]{1,512})@",
        r"\b(?:https?|wss?|redis|nats)://(?P<secret>[^\s/:@]{8,512})@",
        r"\b(?:Bearer|Basic) (?![A-Za-z][a-z]*(?:\s|$))(?P<secret>[\w.~+/=-]{8,})",
        r"(?P<secret>-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*)",
        r"(?<![\w-])(?P<secret>(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-)[\w-]{20,})",
    )
]
_NAME_IN_TEXT = re.compile(
    r"(?<![\w.-])(?:(?P<flag>--[\w-]+) +|(?P<name>[\w.-]+)(?:=|[\"']?: +|[\"']:))"
)
_VALUE_IN_TEXT = re.compile(r"\"([^\"]+)\"|'([^']+)'|([^\s&;\"'{\[][^\s&;\"']*)")
_SHORTEST_QUOTED = 4
"""A shorter secret is not looked for in a message, where any word could hold it."""
_DEEPEST = 50


def redacted(value: Any) -> Any:
    """With `HIDDEN` for each secret. A value that holds none is given back as it is."""
    return _redacted(value, [], "", 0)


def secrets_in(value: Any) -> list[str]:
    found: list[str] = []
    _redacted(value, found, "", 0)
    return found


def hidden_keys(value: Any, path: str = "") -> list[str]:
    """Where a redacted value lacks a secret, as in `db.password`."""
    if isinstance(value, str):
        return [path] * (HIDDEN in value)
    if not isinstance(value, Mapping | list | tuple) or path.count(".") > _DEEPEST:
        return []
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return [it for key, item in items for it in hidden_keys(item, f"{path}.{key}".lstrip("."))]


def without_secrets(text: str, config: Mapping[str, Any]) -> str:
    """An env's error may quote its config, and a job stores that error."""
    secrets = [it for it in secrets_in(config) if len(it) >= _SHORTEST_QUOTED]
    for form in sorted({form for it in secrets for form in _spellings(it)}, key=len, reverse=True):
        text = text.replace(form, HIDDEN)
    return _in_text(text, []) if secrets else text


@contextmanager
def hiding(config: Mapping[str, Any]) -> Iterator[None]:
    """Takes the config's secrets out of any error of ours."""
    try:
        yield
    except PolicyServeError as error:
        error.args = (without_secrets(str(error), config),)
        if isinstance(error, CheckpointError):  # it is shown by its reason
            error.reason = without_secrets(error.reason, config)
        raise


def _spellings(secret: str) -> set[str]:
    escaped = repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe="")
    return {secret, " ".join(secret.split()) or secret, unquote(secret), *escaped}


def _redacted(value: Any, found: list[str], under: str, depth: int) -> Any:
    """`under` is the key above this value that names a secret, if there is one."""
    count = len(found)
    if isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode(errors="replace")
        if under and text and text != HIDDEN:
            found += [text, *secrets_in(text)]
            return HIDDEN
        text = _in_text(text, found)
        return text if len(found) > count else value
    if type(value) is int and under and _PASSWORD.search(_words(under)):
        found.append(str(value))
        return HIDDEN
    if not isinstance(value, Mapping | list | tuple) or depth > _DEEPEST:
        # An object, such as a dataclass, goes whole if one of its own texts is a secret.
        fields = {} if callable(value) else getattr(value, "__dict__", {})
        if texts := {key: it for key, it in fields.items() if isinstance(it, str)}:
            _redacted(texts, found, under, 0)
        return HIDDEN if len(found) > count else value
    items = [
        _redacted(item, found, name if _names_a_secret(name) else under, depth + 1)
        for name, item in _named_items(value)
    ]
    if len(found) == count:
        return value
    if isinstance(value, Mapping):
        return dict(zip(value, items, strict=True))
    return items if isinstance(value, list) else tuple(items)


def _named_items(value: Any) -> Iterator[tuple[str, Any]]:
    """Also knows `{"name": N, "value": V}`, a header's pair, and a flag before its value."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            name = value.get("name", key) if key == "value" else key
            yield name if isinstance(name, str) else "", item
        return
    for before, item in zip(["", *value], value, strict=False):
        names_it = isinstance(before, str) and (len(value) == 2 or before.startswith("--"))
        yield before if names_it and re.fullmatch(r"[\w-]+", before) else "", item


def _names_a_secret(name: str) -> bool:
    if not name:
        return False
    words = _words(name)
    if "webhook_url" not in words and _ABOUT_A_SECRET.search(words):
        return False
    return bool(_PASSWORD.search(words) or _SECRET.search(words))


def _words(name: str) -> str:
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[^a-z]+", "_", parted.lower()).strip("_")


def _in_text(text: str, found: list[str]) -> str:
    """Secrets inside a URL, a connection string, a command line or JSON."""
    spans = [match.span("secret") for pattern in _IN_TEXT for match in pattern.finditer(text)]
    for match in _NAME_IN_TEXT.finditer(text):
        name, start = match["flag"] or match["name"], match.start()
        in_query = text[start - 1 : start] in ("?", "&") and _words(name) in _ONLY_IN_A_QUERY
        if (in_query or _names_a_secret(name)) and (it := _VALUE_IN_TEXT.match(text, match.end())):
            spans.append(it.span(it.lastindex or 0))
    pieces, done = [], 0
    for start, end in sorted(spans):
        if end > done and text[start:end] != HIDDEN:
            found.append(text[start:end])
            pieces += [text[done:start], HIDDEN] if start >= done else []
            done = end
    return "".join([*pieces, text[done:]])
