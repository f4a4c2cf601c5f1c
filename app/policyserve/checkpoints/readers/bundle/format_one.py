"""All that the first release can read. A bundle that holds anything else is of format 2.

These lists are frozen: they describe a reader that is already installed.
"""

from collections.abc import Iterator
from typing import Any

PARTS = {
    "add_previous": "action_space actions rewards",
    "as_float": "",
    "categorical": "",
    "centre_bytes": "columns",
    "clip": "space",
    "clip_then_unsquash": "space",
    "composite": "space parts sizes",
    "deterministic": "",
    "epsilon_greedy": "epsilon",
    "feed_previous_action": "space",
    "feed_previous_reward": "sign limit",
    "fix_input": "",
    "flatten": "space drop",
    "gaussian": "",
    "multi_categorical": "sizes",
    "normalize": "mean scale clip",
    "normalize_as_float": "mean scale clip",
    "normalize_parts": "parts",
    "per_agent": "by_agent",
    "reorder": "columns",
    "squashed_gaussian": "",
    "stack_frames": "count",
    "tanh_gaussian": "min_log_std",
    "unsquash": "space",
    "unsquash_then_clip": "space",
}
_SPACES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
_MANIFEST = "format format_version origin env multi_agent agents modules"
_MODULE = (
    "version network observation_space action_space masked input_transforms act_graph "
    "value_graph initial_state distribution cannot_explore action_transforms"
)


def fits(manifest: dict[str, Any]) -> bool:
    modules = manifest["modules"].values()
    return (
        manifest.keys() == set(_MANIFEST.split())
        and all(module.keys() == set(_MODULE.split()) for module in modules)
        and all(map(_is_known, _objects(list(modules))))
    )


def _is_known(form: dict[str, Any]) -> bool:
    if isinstance(name := form.get("name"), str):
        return name in PARTS and form.keys() == {"name", *PARTS[name].split()}
    return not isinstance(form.get("type"), str) or form["type"] in _SPACES


def _objects(form: Any) -> Iterator[dict[str, Any]]:
    if isinstance(form, dict):
        yield form
        form = [value for key, value in form.items() if key != "array"]
    if isinstance(form, list):
        for item in form:
            yield from _objects(item)
