"""The keys and shape of a Ray Serve config, checked without Ray. Serve ignores unknown keys."""

from typing import Any, Literal

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, PositiveInt

from policyserve.errors import InputError
from policyserve.serving.arguments import parse, refuse_unknown_keys

KEYS = {
    "": "proxy_location http_options grpc_options controller_options logging_config "
    "tracing_config applications target_capacity config_id",
    "http_options": "host port root_path request_timeout_s keep_alive_timeout_s ssl_keyfile "
    "ssl_certfile ssl_keyfile_password ssl_ca_certs",
    "grpc_options": "port grpc_servicer_functions request_timeout_s enable_reflection",
    "applications": "name route_prefix import_path runtime_env host port deployments "
    "autoscaling_policy args logging_config external_scaler_enabled",
    "deployments": "name num_replicas max_ongoing_requests max_queued_requests "
    "backpressure_config user_config autoscaling_config graceful_shutdown_wait_loop_s "
    "graceful_shutdown_timeout_s health_check_period_s health_check_timeout_s ray_actor_options "
    "placement_group_bundles placement_group_strategy placement_group_bundle_label_selector "
    "max_replicas_per_node logging_config request_router_config gang_scheduling_config "
    "deployment_actors rolling_update_percentage max_surge_percent",
    "ray_actor_options": "runtime_env num_cpus num_gpus memory resources accelerator_type "
    "label_selector fallback_strategy",
    "autoscaling_config": "min_replicas initial_replicas max_replicas target_ongoing_requests "
    "metrics_interval_s look_back_period_s smoothing_factor upscale_smoothing_factor "
    "downscale_smoothing_factor upscaling_factor downscaling_factor downscale_delay_s "
    "downscale_to_zero_delay_s upscale_delay_s aggregation_function policy",
}
"""By section. A test holds them to those of the Ray that is installed."""


def check_keys(value: Any, section: str = "", where: str = "") -> None:
    if isinstance(value, list):
        for index, item in enumerate(value):
            check_keys(item, section, f"{where}[{index}]")
    elif isinstance(value, dict):
        refuse_unknown_keys(value, KEYS[section].split(), where)
        for key in KEYS.keys() & value.keys():
            check_keys(value[key], key, f"{where}.{key}".lstrip("."))
        if isinstance(count := value.get("num_replicas"), str) and count != "auto":
            raise InputError(
                f"{where}.num_replicas: expected auto or a number without quotes, "
                f"received {count!r}."
            )


def check_with_ray(config: dict[str, Any]) -> None:
    from ray.serve.config import AutoscalingConfig
    from ray.serve.schema import ServeDeploySchema

    parse(ServeDeploySchema, config, "")
    for i, application in enumerate(config["applications"]):
        for j, deployment in enumerate(application.get("deployments", [])):
            if scaling := deployment.get("autoscaling_config"):
                where = f"applications[{i}].deployments[{j}].autoscaling_config"
                parse(AutoscalingConfig, scaling, where)


def check_without_ray(config: dict[str, Any]) -> None:
    """Only what a server without Ray reads."""
    read = {key: it for key, it in config.items() if key in _Whole.model_fields}
    names = [application.name for application in parse(_Whole, read, "").applications]
    for name in {name for name in names if names.count(name) > 1}:
        raise InputError(f"applications: two have the name {name!r}. Rename one of them.")


class _Resources(BaseModel, strict=True):
    num_cpus: NonNegativeFloat | None = None
    num_gpus: NonNegativeFloat | None = None


class _Deployment(BaseModel, strict=True):
    name: str
    max_ongoing_requests: PositiveInt | None = None
    max_queued_requests: PositiveInt | Literal[-1] | None = None
    ray_actor_options: _Resources = _Resources()


class _Application(BaseModel):
    name: str = "default"
    import_path: str
    args: dict[str, Any] = {}
    deployments: list[_Deployment] = []


class _Http(BaseModel, strict=True):
    root_path: str = ""
    keep_alive_timeout_s: NonNegativeInt = 0
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None


class _Whole(BaseModel):
    applications: list[_Application]
    http_options: _Http = _Http()
