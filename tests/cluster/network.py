"""Hosts on one bridge, inside the network namespace that run.sh made."""

import itertools
import socket
import subprocess

GATEWAY = "10.77.0.1"
"""The test's own address, and that of its stand-in for the Kubernetes API."""
STORAGE = "10.77.0.2"


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


class Network:
    def __init__(self, folder):
        interfaces = [name for _, name in socket.if_nameindex()]
        routes = subprocess.check_output(["ip", "route"], text=True)
        assert "pods" not in interfaces and not routes, "Start these tests by `make test-cluster`."
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
        ip("link set lo up")
        # A bridge with no address of its own would change it as hosts come and go.
        ip("link add pods address 02:00:00:00:00:01 type bridge")
        ip(f"address add {GATEWAY}/24 dev pods")
        ip("link set pods up")
        self.connect_storage()
        self.hosts_file = folder / "hosts"
        self._names, self._numbers = {}, itertools.count(10)
        self.name("localhost", "127.0.0.1")

    def name(self, name, address):
        """In place, so that running hosts see it as they would a change in DNS."""
        self._names[name] = address
        self.hosts_file.touch()
        with self.hosts_file.open("r+") as file:
            file.writelines(f"{at:15} {name}\n" for name, at in self._names.items())

    def add_host(self, name):
        host = Host(name, next(self._numbers))
        self.name(name, host.address)
        return host

    def connect_storage(self):
        ip(f"address replace {STORAGE}/32 dev pods")

    def cut_off_storage(self):
        ip(f"address delete {STORAGE}/32 dev pods")


class Host:
    def __init__(self, name, number):
        self.name, self.address, self._link = name, f"10.77.0.{number}", f"host{number}"
        self.enter = ["ip", "netns", "exec", name]
        ip(f"netns add {name}")
        ip(f"link add {self._link} up master pods type veth peer name eth0 netns {name}")
        ip(f"-netns {name} address add {self.address}/24 dev eth0")
        ip(f"-netns {name} link set eth0 up")
        ip(f"-netns {name} link set lo up")

    def cut_off(self):
        """Packets vanish, and neither side is told."""
        ip(f"link set {self._link} nomaster")

    def reconnect(self):
        ip(f"link set {self._link} master pods")

    def remove(self):
        ip(f"link delete {self._link}")
        ip(f"netns delete {self.name}")
