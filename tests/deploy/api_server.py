"""A real kube-apiserver and etcd on loopback. No controller runs, so nothing is ever started."""

import secrets
import subprocess
from contextlib import contextmanager

import yaml

from deploy.daemons import daemon
from deploy.manifests import require
from policyserve.serving.launcher.modes import free_port


class Kubectl:
    """With a kubeconfig of its own, so that it cannot reach the user's cluster."""

    def __init__(self, folder, port, token):
        cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))
        self._command = ["kubectl", f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}"]

    def __call__(self, *arguments, stdin=None, check=True):
        done = subprocess.run(
            [*self._command, *arguments], input=stdin, capture_output=True, text=True, timeout=180
        )
        assert not (check and done.returncode), done.stderr
        return done

    def complaints(self, objects):
        """What the server objects to or warns of. Empty if it would take them all."""
        arguments = ["apply", "--dry-run=server", "--validate=strict", "--filename=-"]
        done = self(*arguments, stdin=yaml.safe_dump_all(objects), check=False)
        assert done.stderr or len(done.stdout.splitlines()) == len(objects)
        return done.stderr


@contextmanager
def api_server(folder):
    require("etcd", "kube-apiserver", "kubectl", "openssl")
    key, tokens, token = folder / "key.pem", folder / "tokens.csv", secrets.token_hex()
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    tokens.write_text(f"{token},test,test,system:masters\n")
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
    ]
    server = [
        "kube-apiserver",
        f"--etcd-servers={store}",
        f"--cert-dir={folder}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # it refuses a loopback address
        f"--secure-port={(port := free_port())}",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--token-auth-file={tokens}",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--disable-admission-plugins=ServiceAccount",  # no controller makes the default one
    ]
    kubectl = Kubectl(folder, port, token)

    def is_ready():
        return kubectl("get", "--raw=/readyz", check=False).returncode == 0

    with (
        daemon(etcd, folder / "etcd.log", ready=lambda: True),
        daemon(server, folder / "apiserver.log", is_ready),
    ):
        yield kubectl
