"""A Kubernetes Service, for this process's clients: each new connection goes to a ready pod."""

import random
import socket

NAME = "policyserve-serve-svc"
URL = f"http://{NAME}:8000"


class Service:
    """Like kube-proxy, it leaves open connections where they are."""

    def __init__(self, monkeypatch):
        self.cluster = None
        resolve = socket.getaddrinfo

        def choose(host, port, *arguments, **options):
            if host == NAME:
                if not (endpoints := self.cluster.endpoints()):
                    raise ConnectionRefusedError("the Service has no ready pod")
                host, port = random.choice(endpoints)
            return resolve(host, port, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", choose)
