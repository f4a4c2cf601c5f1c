"""deploy/ as a user would edit it: two overlays, two logged policies, and an env for jobs."""

import copy
import shutil

import yaml

from deploy.manifests import DEPLOY, of_kind, render
from s3_server import BUCKET

STATELESS, RECURRENT = "cartpole", "recurrent"
LOG, JOBS, CHECKPOINT = (f"s3://{BUCKET}/{name}" for name in ("log", "jobs", "checkpoint"))


def render_for_test(folder):
    """The RayService, and the StatefulSet of Redis."""
    overlay = shutil.copytree(DEPLOY, folder / "deploy") / "overlays/head-fault-tolerance"
    kustomization = yaml.safe_load((overlay / "kustomization.yaml").read_text())
    kustomization["resources"][0] = "../decision-log"
    (overlay / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    objects = render(overlay)
    [service], [redis] = of_kind(objects, "RayService"), of_kind(objects, "StatefulSet")
    config = yaml.safe_load(service["spec"]["serveConfigV2"])
    _edit_applications(config["applications"])
    service["spec"]["serveConfigV2"] = yaml.safe_dump(config)
    service["spec"]["rayClusterConfig"]["autoscalerOptions"]["idleTimeoutSeconds"] = 20
    return service, redis


def _edit_applications(applications):
    _, stateless, jobs = applications
    stateless["args"]["log"] = LOG
    recurrent = copy.deepcopy(stateless)
    recurrent |= {"name": RECURRENT, "route_prefix": f"/v1/policies/{RECURRENT}"}
    recurrent["args"] |= {"source": CHECKPOINT, "assume_default_connectors": True}
    applications.append(recurrent)
    jobs["args"] |= {"storage": JOBS, "envs": {"paced": "paced_env:PacedCartPole"}}
    jobs["args"]["max_workers"] = 1
