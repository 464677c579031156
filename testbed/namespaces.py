"""Test hosts in network namespaces of our own, on one bridge and with no route out. Needs root and iproute2."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@dataclass(frozen=True)
class Host:
    network: str
    number: int

    @property
    def name(self) -> str:
        return f"{self.network}-{self.number}"

    @property
    def address(self) -> str:
        return f"10.77.0.{self.number + 1}"

    @property
    def shell(self) -> list[str]:
        """What to put before a command to run it there."""
        return ["ip", "netns", "exec", self.name]

    def plug(self, connected: bool) -> None:
        """Unplugged, its packets vanish, and neither end is told."""
        _ip(
            "-n",
            self.network,
            "link",
            "set",
            f"port{self.number}",
            *(["master", "bridge0"] if connected else ["nomaster"]),
        )


@contextlib.contextmanager
def hosts(count: int) -> Iterator[list[Host]]:
    network = f"bulkhead{os.getpid()}"
    made = [Host(network, number) for number in range(count)]
    with contextlib.ExitStack() as cleanup:
        for name in (network, *(host.name for host in made)):
            _ip("netns", "add", name)
            cleanup.callback(_ip, "netns", "delete", name)
        _ip("-n", network, "link", "add", "name", "bridge0", "up", "type", "bridge")
        for host in made:
            port = f"port{host.number}"
            _ip("-n", network, "link", "add", "name", port, "up", "type", "veth", "peer", "eth0", "netns", host.name)
            _ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                _ip("-n", host.name, "link", "set", link, "up")
            host.plug(True)
        yield made
