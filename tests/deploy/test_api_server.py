"""The manifests, before a real Kubernetes API server that holds KubeRay's CRDs."""

import os

import pytest

from deploy.api_server import api_server
from deploy.manifests import OVERLAYS, container_of, groups_of, pods_of, ray_object, render

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if not (crds := os.environ.get("KUBERAY_CRDS")):
        pytest.skip("needs KUBERAY_CRDS, a copy of KubeRay's ray-operator/config/crd/bases")
    with api_server(tmp_path_factory.mktemp("kubernetes")) as kubectl:
        kubectl("create", f"--filename={crds}")
        kubectl("wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")
        kubectl("create", "namespace", "policyserve")
        kubectl("label", "namespace/policyserve", "pod-security.kubernetes.io/enforce=restricted")
        yield kubectl


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_it_passes_strict_validation(kubectl, overlay):
    assert kubectl.complaints(render(overlay)) == ""


@pytest.mark.parametrize("overlay", ["base", "overlays/batch-evaluation"])
def test_a_misspelt_field_fails(kubectl, overlay):
    misspelt = ray_object(overlay)
    group = groups_of(misspelt)["rollouts"]
    group["maxReplica"] = group.pop("maxReplicas")
    container_of(group)["securityContext"]["readOnlyRootFileSystem"] = True
    complaints = kubectl.complaints([misspelt])
    assert "unknown field" in complaints
    assert '.maxReplica"' in complaints
    assert '.readOnlyRootFileSystem"' in complaints


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_its_pods_meet_the_restricted_level(kubectl, overlay):
    assert kubectl.complaints(pods_of(render(overlay))) == ""


def test_a_pod_that_keeps_its_capabilities_does_not(kubectl):
    pod = pods_of(render("base"))[0]
    del pod["spec"]["containers"][0]["securityContext"]["capabilities"]
    assert 'violates PodSecurity "restricted' in kubectl.complaints([pod])
