"""One policy's or alias's OpenAPI document: the general schemas, narrowed by its description."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from pydantic.json_schema import models_json_schema

from policyserve import spaces
from policyserve.api.descriptions import Description, acts_alone
from policyserve.api.problems import PROBLEM_JSON
from policyserve.api.v1 import schemas
from policyserve.api.v1.space_schemas import REF, Components, Schema, list_of, one_among, ref
from policyserve.wire.fields import PLURALS
from policyserve.wire.steps import INCLUDES

_NUMBER: Schema = {"type": "number", "format": "double"}
_NUMBER_OR_NULL = one_among([_NUMBER, {"type": "null"}])  # JSON has no infinity or NaN


def policy_document(
    name: str, policies: Sequence[Description], root_path: str, *, is_alias: bool = False
) -> dict[str, Any]:
    """A request that fits it suits all of `policies`. The first gives the spaces."""
    policy = _in_common(policies)
    operations = [schemas.DESCRIBE, *(it for it in schemas.POSTS if it.name in policy["routes"])]
    general = _general_schemas()
    components = Components(reserved=general)
    parts = _parts(policy, components)
    models = [model for it in operations for model in (*it.takes, it.gives)]
    models += [schemas.Problem, schemas.AliasTable] if is_alias else [schemas.Problem]
    for model in models:
        schema = _filled(general[model.__name__], parts)
        components.schemas[model.__name__] = _narrowed(model, schema, policy)
    scheme = schemas.BEARER.model.model_dump(mode="json", by_alias=True, exclude_none=True)
    return {
        "openapi": "3.1.0",
        "info": {"title": name, "version": "+".join(dict.fromkeys(policy["versions"]))},
        "servers": [{"url": root_path or "/"}],
        "security": [{schemas.BEARER.scheme_name: []}],
        "paths": {f"/v1/policies/{name}{it.path}": _path(it, is_alias) for it in operations},
        "components": {
            "schemas": dict(sorted(components.schemas.items())),
            "securitySchemes": {schemas.BEARER.scheme_name: scheme},
        },
    }


@cache
def _general_schemas() -> dict[str, Schema]:
    models = [model for it in (schemas.DESCRIBE, *schemas.POSTS) for model in (*it.takes, it.gives)]
    models += [schemas.Problem, schemas.AliasTable]
    _, made = models_json_schema([(model, "validation") for model in models], ref_template=REF)
    return dict(made["$defs"])


def _in_common(policies: Sequence[Description]) -> Description:
    def shared(lists: list[list[str]]) -> list[str]:
        return [item for first in lists[:1] for item in first if all(item in it for it in lists)]

    return policies[0] | {
        "versions": [it["version"] for it in policies],
        "routes": shared([_routes(it) for it in policies]),
        "include": shared([it["include"] for it in policies]),
        "agent_ids": shared([it["agent_ids"] for it in policies if it["agent_ids"]]),
        "stateful": any(it["stateful"] for it in policies),
        "needs_prev_reward": any(it["needs_prev_reward"] for it in policies),
    }


def _routes(policy: Description) -> list[str]:
    """`rewards` is there without a log too, so that a client need not change when one is added."""
    if not acts_alone(policy):
        return ["act_agents", "rewards"]
    return ["act", "act_batch", "rewards", *["act_agents"] * ("modules" in policy)]


def _parts(policy: Description, components: Components) -> dict[str, Schema]:
    """What stands for each `schemas.Part`."""
    parts, alone = {}, "act" in policy["routes"]
    for kind in ("observation", "action"):
        key = f"{kind}_space"
        if alone:
            parts[kind] = components.add_space(kind, spaces.from_json(policy[key]))
        if "act_agents" in policy["routes"]:
            by_module = {
                name: parts.get(kind)
                or components.add_space(f"{name} {kind}", spaces.from_json(module[key]))
                for name, module in policy["modules"].items()
            }
            parts[f"{kind}s_by_agent"] = components.add(
                f"agent {kind}s", _agents(policy, by_module)
            )
            parts.setdefault(kind, one_among(by_module.values()))  # for a reward
    if alone:
        most = policy["limits"]["max_observations"]
        parts["observations"] = list_of(parts["observation"], minItems=1, maxItems=most)
        parts |= dict.fromkeys(("log_prob", "value"), _NUMBER_OR_NULL)
        if "q_values" in policy["include"]:
            parts["q_values"] = components.add("q values", list_of(_NUMBER_OR_NULL))
        if "probabilities" in policy["include"]:
            parts["probabilities"] = components.add("probabilities", _probabilities(policy))
    return parts


def _probabilities(policy: Description) -> Schema:
    one, several = list_of(_NUMBER), list_of(list_of(_NUMBER))
    by_space = {"Discrete": one, "MultiDiscrete": several}
    return by_space.get(policy["action_space"]["type"], one_among([one, several]))


def _agents(policy: Description, by_module: Mapping[str, Schema]) -> Schema:
    """No agent is required, since agents may take turns."""
    fixed, listed = policy["agents"], policy["agent_ids"]
    any_module = one_among(by_module.values())
    known = {it: by_module.get(fixed.get(it), any_module) for it in listed or fixed}
    # A mapping that is asked about other agents keeps its answers in the state.
    takes_others = not listed and (len(by_module) == 1 or policy["stateful"])
    others = any_module if takes_others else False
    return {"type": "object", "properties": known, "additionalProperties": others}


def _filled(schema: Any, parts: Mapping[str, Schema]) -> Any:
    """A copy with the policy's parts. Generators would make a type of each title, and require each
    field that has a default.
    """
    if isinstance(schema, list):
        return [_filled(item, parts) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if (part := schema.get(schemas.Part.KEYWORD, "")) in parts:
        return parts[part] | {key: schema[key] for key in schema.keys() & {"description"}}
    filled = {k: _filled(v, parts) for k, v in schema.items() if k not in ("title", "default")}
    if "properties" in schema:  # their names are not keywords
        filled["properties"] = {k: _filled(v, parts) for k, v in schema["properties"].items()}
    return filled


def _narrowed(model: type, schema: Schema, policy: Description) -> Schema:
    """Require what the policy needs, and leave out what it does not offer."""
    fields, agent = schema["properties"], {"type": "string", "enum": policy["agent_ids"]}
    if model in (schemas.ActAnswer, schemas.ActBatchAnswer):
        for name in set(INCLUDES).difference(policy["include"]):
            del fields[name]
    if model not in (taken for it in schemas.POSTS for taken in it.takes):
        return schema

    def replace(name: str, narrower: Schema) -> None:
        if name in fields:
            fields[name] = narrower | {k: v for k, v in fields[name].items() if k == "description"}

    if policy["include"]:
        replace("include", list_of({"type": "string", "enum": policy["include"]}))
    else:
        fields.pop("include", None)
    if policy["agent_ids"]:
        replace("agent_id", agent)
        replace(PLURALS["agent_id"], list_of(agent))
    needs = {"state": "stateful", "prev_reward": "needs_prev_reward", "agent_id": "agent_ids"}
    needed = [it for name, need in needs.items() if policy[need] for it in (name, PLURALS[name])]
    if "act" not in policy["routes"]:
        needed.append("agent_id")
    return schema | {"required": [*schema["required"], *(it for it in fields if it in needed)]}


def _path(operation: schemas.Operation, is_alias: bool) -> dict[str, Any]:
    def content(*models: type, kind: str = "application/json") -> dict[str, Any]:
        return {"content": {kind: {"schema": one_among(ref(it.__name__) for it in models)}}}

    responses = {str(operation.status): {"description": "Done.", **content(operation.gives)}}
    if is_alias:
        responses["307"] = {"description": schemas.REDIRECT, **content(schemas.AliasTable)}
    for status, refusal in schemas.refusals().items():
        responses[str(status)] = refusal | content(schemas.Problem, kind=PROBLEM_JSON)
    described: dict[str, Any] = {
        "operationId": operation.name,
        "description": operation.description,
        "responses": responses,
    }
    if not operation.takes:
        return {"get": described}
    return {"post": described | {"requestBody": {"required": True, **content(*operation.takes)}}}
