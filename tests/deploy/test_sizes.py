"""What each overlay asks of Kubernetes, once Ray has placed every replica on a pod."""

import re
from collections import Counter
from fractions import Fraction

import pytest
import yaml

from deploy.manifests import OVERLAYS, container_of, groups_of, pods_of, ray_object, render
from documents import DOCS

SERVICES = [overlay for overlay in OVERLAYS if overlay != "overlays/batch-evaluation"]
GPU = "nvidia.com/gpu"
UNITS = {"": 1, "m": Fraction(1, 1000), "Mi": Fraction(1, 1024), "Gi": 1}


def amount(quantity):
    """In CPUs, GPUs or GiB."""
    number, unit = re.fullmatch(r"([\d.]+)(\D*)", str(quantity)).groups()
    return Fraction(number) * UNITS[unit]


def replicas(overlay, *, updating=False, job_workers=0):
    """Each replica's pool and logical resources. In an update, every deployment is there twice."""
    for app in yaml.safe_load(ray_object(overlay)["spec"]["serveConfigV2"])["applications"]:
        for deployment in app["deployments"]:
            scaling = deployment.get("autoscaling_config", {})
            count = scaling.get("max_replicas" if updating else "initial_replicas")
            count = (count or deployment.get("num_replicas", 1)) * (2 if updating else 1)
            if deployment["name"] == "RolloutWorker":  # these have no surge
                count = min(job_workers, app["args"]["max_workers"])
            options = deployment["ray_actor_options"]
            asked = {key: amount(options.get(key, 0)) for key in ("num_cpus", "num_gpus")}
            # Serve's own way to limit replicas on a node, which old and new ones share.
            asked[app["name"], deployment["name"]] = Fraction(
                1, deployment.get("max_replicas_per_node", 100)
            )
            yield from [(options["label_selector"]["pool"], asked)] * count


def pod_counts(overlay, **when):
    groups = groups_of(ray_object(overlay))
    counts = {"headgroup": 1}
    for name in groups.keys() - counts.keys():
        group, pods = groups[name], []
        offered = {
            "num_cpus": amount(group["rayStartParams"]["num-cpus"]),
            "num_gpus": amount(container_of(group)["resources"]["limits"].get(GPU, 0)),
        }

        def fits(pod, asked, offered=offered):
            return all(pod[key] + it <= offered.get(key, 1) for key, it in asked.items())

        for pool, asked in replicas(overlay, **when):
            if pool == group["labels"]["pool"]:
                assert fits(Counter(), asked), f"no {name} pod can hold {asked}"
                if not any(fits(pod, asked) for pod in pods):
                    pods.append(Counter())
                next(pod for pod in pods if fits(pod, asked)).update(asked)
        counts[name] = max(len(pods), group["minReplicas"])
    return counts


def total(overlay, counts, kind="requests"):
    """Init containers ask for less than their pod's others, so they add nothing."""
    sums = Counter()
    for pod in pods_of(render(overlay)):
        for container in pod["spec"]["containers"] * counts.get(pod["metadata"]["name"], 1):
            resources = container["resources"]["limits"] | container["resources"][kind]
            sums.update({key: amount(it) for key, it in resources.items()})
    return sums


@pytest.mark.parametrize("overlay", SERVICES)
def test_every_application_can_be_updated_at_once_at_full_size(overlay):
    groups = groups_of(ray_object(overlay))
    assert {pool for pool, _ in replicas(overlay, job_workers=1)} <= groups.keys()
    for name, count in pod_counts(overlay, updating=True, job_workers=1000).items():
        assert count <= groups[name].get("maxReplicas", 1)


def test_the_base_serves_on_4_cpus_and_8_gib_with_room_for_an_update_or_a_job():
    at_start = pod_counts("base")
    assert total("base", at_start, "limits")["memory"] <= 8
    # With one spare pod, Serve replaces the replicas one at a time.
    for counts in (at_start | {"serving": 3}, pod_counts("base", job_workers=1)):
        asked = total("base", counts)
        # The rest is for Kubernetes' own pods and the operator.
        assert asked["cpu"] <= 2.75
        assert asked["memory"] <= 6.5


def test_the_gpu_overlay_starts_and_updates_on_one_gpu():
    assert total("overlays/gpu", pod_counts("overlays/gpu", updating=True))[GPU] == 1


@pytest.mark.parametrize("overlay", SERVICES)
def test_the_manual_gives_what_each_overlay_asks_for_at_its_start(overlay):
    asked = total(overlay, pod_counts(overlay))
    row = f"| `{overlay}` | {float(asked['cpu']):g} | {float(asked['memory']):g} |"
    assert row in (DOCS / "operations.md").read_text()
