"""Machines as network namespaces, each wired to one hub and to nothing else."""

import os
import secrets
import shutil
import subprocess

IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


def _ip(line):
    subprocess.run([IP, *line.split()], check=True, capture_output=True)


class Network:
    HUB_ADDRESS = "10.77.255.1"

    @staticmethod
    def is_allowed():
        return IP is not None and os.geteuid() == 0

    def __enter__(self):
        self._prefix, self._names = f"sweep-{secrets.token_hex(3)}", []
        self.hub = self._add()
        _ip(f"-n {self._names[0]} address add {self.HUB_ADDRESS}/32 dev lo")
        return self

    def __exit__(self, *exception):
        for name in self._names:
            _ip(f"netns delete {name}")

    def machine(self):
        """Its number, and the words that run a command on it."""
        prefix, number = self._add(), len(self._names) - 1
        hub, own = self._names[0], self._names[number]
        _ip(f"-n {hub} link add to{number} type veth peer name uplink netns {own}")
        _ip(f"-n {hub} address add 10.77.{number}.1/24 dev to{number}")
        _ip(f"-n {own} address add 10.77.{number}.2/24 dev uplink")
        _ip(f"-n {own} link set uplink up")
        self.connect(number)
        _ip(f"-n {own} route add 10.77.0.0/16 via 10.77.{number}.1")
        return number, prefix

    def island(self):
        """The words that run a command where there is only loopback."""
        return self._add()

    def connect(self, number):
        _ip(f"-n {self._names[0]} link set to{number} up")

    def cut(self, number):
        _ip(f"-n {self._names[0]} link set to{number} down")

    def _add(self):
        name = f"{self._prefix}-{len(self._names)}"
        _ip(f"netns add {name}")
        self._names.append(name)
        _ip(f"-n {name} link set lo up")
        return [IP, "netns", "exec", name]


def with_empty(folder, size="1g"):
    """Words that run a command in a folder of its own, which hides the real one from it alone."""
    script = 'mount -t tmpfs -o "size=$1" none "$2" && cd "$2" && shift 2 && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh", size, str(folder)]
