"""Faults, one after another, in one deployment of the full image. `-k` picks some of them."""

import time

import pytest

from cluster.deployment import RECURRENT
from cluster.kuberay import HEAD
from cluster.rig import Rig, wait

pytestmark = pytest.mark.timeout(1800)
OUTAGE_S = 60
DELETION_DELAY_S = 60
"""KubeRay's default for how long the old cluster outlives an upgrade."""


@pytest.fixture(scope="module")
def rig(folder, network, s3, report):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield Rig(folder, network, s3, monkeypatch, report)


def test_a_rollout_pod_joins_for_a_backlog_and_leaves(rig, report):
    with rig.under_load("a rollout pod joins and leaves"):
        wait(lambda: not rig.cluster.living("rollouts"), "an idle cluster")
        with rig.running_a_job():
            assert rig.pod_running("RolloutWorker").group == "rollouts"
            memory = {
                f"{pod.name} {container}": figures
                for pod in rig.cluster.living()
                for container, figures in pod.memory().items()
            }
        wait(lambda: not rig.cluster.living("rollouts"), "the rollout pod to leave")
    shown = (f"{name} {held >> 20} of {most >> 20}" for name, (held, most) in memory.items())
    report(f"MiB held: {', '.join(shown)}")
    assert [name for name, (held, most) in memory.items() if held > most] == []


def test_the_head_is_lost_and_replaced(rig):
    with rig.under_load("the head is killed"), rig.running_a_job():
        [head], before = rig.cluster.living(HEAD), rig.cluster.replicas(RECURRENT, "Policy")
        head.kill()
        wait(lambda: not rig.cluster.applications, "Serve to fall silent")
        wait(lambda: rig.cluster.applications, "the new head")
    assert rig.cluster.replicas(RECURRENT, "Policy") == before


def test_workers_get_sigterm(rig):
    with rig.under_load("SIGTERM to a serving pod and a rollout pod"), rig.running_a_job():
        pods = [rig.pod_running("RolloutDriver"), rig.pod_running("RolloutWorker")]
        for pod in pods:
            pod.delete()
        wait(lambda: all(pod.ended for pod in pods), "the pods to stop")
    assert [pod.name for pod in pods if pod.outlived_its_grace] == []


def test_workers_are_killed(rig):
    name = "SIGKILL to a rollout pod, then a serving pod"
    with rig.under_load(name, clean=False), rig.running_a_job():
        for deployment in ("RolloutWorker", "RolloutDriver"):
            pod = rig.pod_running(deployment)
            pod.kill()
            wait(lambda pod=pod: pod.ended, "the pod to end")
            rig.wait_for_a_shard()


def test_a_worker_is_cut_off_and_comes_back(rig):
    with rig.under_load("a serving pod is cut off", clean=False), rig.running_a_job():
        pod = rig.pod_running("RolloutDriver")
        pod.cut_off()
        time.sleep(OUTAGE_S)
        pod.reconnect()


def test_storage_is_away_for_a_minute(rig):
    with rig.under_load("storage is away"), rig.running_a_job():
        rig.network.cut_off_storage()
        time.sleep(OUTAGE_S)
        rig.network.connect_storage()


def test_a_second_cluster_takes_over(rig):
    with rig.under_load("a second cluster takes over"), rig.running_a_job():
        old, new = rig.cluster, rig.start_cluster()
        wait(lambda: new.is_running() and new.endpoints(), "the second cluster")
        rig.service.cluster = new
        time.sleep(DELETION_DELAY_S)
        old.delete()
        wait(lambda: not old.living(), "the first cluster to stop")
