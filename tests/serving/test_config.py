from pathlib import Path

import pytest
import yaml

from policyserve import InputError
from policyserve.serving.launcher.config import check_config
from policyserve.serving.launcher.following import ConfigFollower
from policyserve.serving.launcher.serve_schema import KEYS

SHIPPED = Path(__file__).parents[2] / "serve_config.yaml"
TEXT = SHIPPED.read_text()
BOMB = ", ".join(f"&a{i + 1} [*a{i}, *a{i}]" for i in range(20))


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    check_config(loaded := ConfigFollower(str(tmp_path / "config.yaml")).config)
    return loaded


def scaled(lines):
    return "num_replicas: 1", lines.replace("\n", "\n        ")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("http_options", "http_option", "http_option: unknown key. Did you mean 'http_options'"),
        ("port: 8000", "prot: 8000", "http_options.prot: unknown key"),
        ("    args:", "    arg:", r"applications\[1\].arg: unknown key. Did you mean 'args'"),
        ("source: demo", "sorce: demo", r"\].args.sorce: unknown key. Did you mean 'source'"),
        ("source: demo", "metric: x", "args.source: Field required"),
        ("source: demo", "source: demo\n      device: gpu", "args.device: .*received 'gpu'"),
        ("source: demo", "source: demo\n      device: cuda", "cuda needs a share of a GPU"),
        ("source: demo", "source: demo\n      source: other", "line 25.*'source' is repeated"),
        (*scaled("replicas: 2"), "Did you mean 'num_replicas'"),
        (*scaled("num_replicas: two"), r"deployments\[0\].*two"),
        (*scaled("num_replicas: '2'"), "a number without quotes, received '2'"),
        (*scaled("num_gpus: 1"), r"deployments\[0\].num_gpus: unknown key"),
        (*scaled("ray_actor_options: {num_gpu: 1}"), "Did you mean 'num_gpus'"),
        (*scaled("ray_actor_options:"), "ray_actor_options"),
        (*scaled("autoscaling_config: {max_replica: 3}"), "Did you mean 'max_replicas'"),
        (*scaled("autoscaling_config: {min_replicas: 3, max_replicas: 2}"), "max_replicas"),
        (*scaled("num_replicas: 2\nautoscaling_config: {max_replicas: 3}"), "num_replicas"),
        (*scaled("user_config: {source: other}"), "Its settings are `args`"),
        ("name: Policy", "name: policy", "expected 'Policy', received 'policy'"),
        ("name: cartpole", "name: pole", "route_prefix: expected '/v1/policies/pole'"),
        ("name: cartpole", "name: cart pole", "expected a policy ID"),
        ("serving:policy", "serving:polcy", "import_path: expected one of"),
        ("policyserve.serving:gateway", "mine:app", "expected one with import_path"),
        ("aliases:", "alias:", "Did you mean 'aliases'"),
        ("cartpole: 100", "cartpol: 100", r"expected policy IDs from \['cartpole'\]"),
        ("cartpole: 100", "cartpole: 0", "a weight above 0"),
        ("cartpole: 100", "cartpole: 90%", "a weight of 0 or more"),
        ("production: { cartpole", "cartpole: { other", "a policy has this ID"),
        ("  port", "\tport", "line 7, is not valid YAML"),
        ("source: demo", "source: 2026-13-01", "line 24.*'2026-13-01'.*put it in quotes"),
        ("source: demo", "source: !!bool maybe", "line 24.*not a valid bool"),
        ("source: demo", "source: !!timestamp x", "line 24.*not a valid timestamp"),
        ("source: demo", "source: " + "9" * 5000, "line 24.*not a valid int"),
        ("source: demo", r'source: "\U99999999"', "not valid YAML"),
        ("source: demo", "source: " + "[" * 5000, "nested too deeply"),
        ("source: demo", "source: &a [*a]", "with its anchors written out"),
        ("source: demo", f"source: [&a0 x, {BOMB}]", "with its anchors written out"),
        ("source: demo", "source: demo " + "#" * 2**20, "over 1 MiB"),
        (TEXT, "", "not a Ray Serve config"),
        (TEXT, "applications:", "applications"),
        (TEXT, "applications: [cartpole]", r"applications\[0\]"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    assert old in TEXT
    with pytest.raises(InputError, match=message):
        read(tmp_path, TEXT.replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_files_are_read(tmp_path, encoding):
    assert read(tmp_path, TEXT.replace("\n", "\r\n"), encoding) == yaml.safe_load(TEXT)


def test_a_file_in_a_windows_code_page_says_how_to_save_it(tmp_path):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read(tmp_path, "# café\n" + TEXT, "cp1252")


def test_a_key_may_override_one_that_an_anchor_brings(tmp_path):
    shared = "env_config: {deep: {er: &a {<<: {x: 1}, x: 2}}, shallow: {<<: *a}}"
    config = read(tmp_path, TEXT.replace("source: demo", f"source: demo\n      {shared}"))
    assert config["applications"][1]["args"]["env_config"]["shallow"] == {"x": 2}


def test_the_host_is_loopback_unless_the_file_says_otherwise(tmp_path):
    config = read(tmp_path, TEXT[TEXT.index("applications:") :])
    assert config["http_options"] == yaml.safe_load(TEXT)["http_options"]


def test_the_documented_configs_are_valid():
    page = (SHIPPED.parent / "docs" / "serving.md").read_text()
    blocks = [yaml.safe_load(part.partition("```")[0]) for part in page.split("```yaml")[1:]]
    assert blocks
    for block in blocks:
        check_config(block)


def test_the_keys_that_are_checked_without_ray_are_rays():
    from ray.serve import config, schema

    models = {
        "": schema.ServeDeploySchema,
        "http_options": schema.HTTPOptionsSchema,
        "grpc_options": schema.gRPCOptionsSchema,
        "applications": schema.ServeApplicationSchema,
        "deployments": schema.DeploymentSchema,
        "ray_actor_options": schema.RayActorOptionsSchema,
        "autoscaling_config": config.AutoscalingConfig,
    }
    ours = {section: set(keys.split()) for section, keys in KEYS.items()}
    assert ours == {section: set(model.model_fields) for section, model in models.items()}


def test_any_value_in_any_place_passes_or_is_named_without_ray():
    def places(value):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in list(keys):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    config, refused = ConfigFollower(str(SHIPPED)).config, 0
    for holder, key in places(config):
        good = holder[key]
        for holder[key] in (None, 1, True, "x", [], [1], [{}], {}, {1: 2}):
            try:
                check_config(config, on_ray=False)
            except InputError:
                refused += 1
        holder[key] = good
    assert refused > 150
