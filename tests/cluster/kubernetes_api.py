"""The few routes of the Kubernetes API that Ray's own autoscaler calls."""

import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from cluster.network import GATEWAY

_VERSION = {"resourceVersion": "1"}


class KubernetesApi:
    def __init__(self, folder):
        self.clusters = {}
        account, key = folder / "serviceaccount", folder / "api.key"
        account.mkdir()
        (account / "token").write_text("unchecked")
        make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
        make += ["-addext", f"subjectAltName=IP:{GATEWAY}"]
        make += ["-keyout", key, "-out", account / "ca.crt"]
        subprocess.run(make, check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(account / "ca.crt", key)
        server = ThreadingHTTPServer((GATEWAY, 443), _Handler)
        server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        server.clusters = self.clusters
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.env = {"KUBERNETES_SERVICE_HOST": GATEWAY, "KUBERNETES_SERVICE_PORT_HTTPS": "443"}
        self.mounts = {"/run/secrets/kubernetes.io/serviceaccount": (account, True)}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        *_, kind, name = url.path.split("/")
        if kind == "rayclusters":
            self._answer(self.server.clusters[name].resource)
        elif kind == "pods":
            self._answer({"metadata": _VERSION})
        else:
            [selector] = parse_qs(url.query)["labelSelector"]
            pods = self.server.clusters[selector.removeprefix("ray.io/cluster=")].living()
            self._answer({"metadata": _VERSION, "items": [_describe(pod) for pod in pods]})

    def do_PATCH(self):
        cluster = self.server.clusters[self.path.rpartition("/")[2]]
        with cluster.lock:
            for change in json.loads(self.rfile.read(int(self.headers["Content-Length"]))):
                index, key = change["path"].removeprefix("/spec/workerGroupSpecs/").split("/")
                cluster.resource["spec"]["workerGroupSpecs"][int(index)][key] = change["value"]
        self._answer(cluster.resource)

    def _answer(self, document):
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _describe(pod):
    metadata = pod.metadata | ({"deletionTimestamp": "now"} if pod.deleted else {})
    state = {"running" if pod.containers else "waiting": {}}
    return {"metadata": metadata, "status": {"containerStatuses": [{"state": state}]}}
