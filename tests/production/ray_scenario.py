"""Runs inside the first of three test hosts. Usage: python ray_scenario.py NETWORK MODEL"""

import contextlib
import os
import sys
import tempfile

import psutil
import zmq

from testbed.namespaces import Host
from testbed.server import Server, is_running, wait_until
from testbed.streams import Background, seeded, undisturbed

HOSTS = [Host(sys.argv[1], number) for number in range(3)]
FLAGS = ["--model-id", sys.argv[2], "--device=cpu", "--num-shard=2", "--kernels=testbed.faulty_kernels"]
ADDRESS = f"{HOSTS[0].address}:6379"
OPTIONS = seeded(1, 400)


@contextlib.contextmanager
def node(host, folder):
    head = ["--head", "--include-dashboard=false", f"--temp-dir={folder}"]
    flags = ["--block", "--disable-usage-stats", "--num-cpus=1", "--object-store-memory=80000000"]
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={host.address}", *flags]
    with tempfile.NamedTemporaryFile("r") as log:
        command = [*host.shell, *ray, *([f"--address={ADDRESS}"] if host.number else head)]
        process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | {"PYTHONUNBUFFERED": "1"})
        try:
            wait_until(lambda: "Ray runtime started" in open(log.name).read() or process.poll() is not None, 300)  # noqa: SIM115
            assert process.poll() is None, open(log.name).read()  # noqa: SIM115
            yield process
        finally:
            kill(process)


def kill(root):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def seats(server):
    """Each rank's worker, by its host."""
    by_namespace = {os.stat(f"/run/netns/{host.name}").st_ino: host for host in HOSTS}
    return {by_namespace[os.stat(f"/proc/{w.pid}/ns/net").st_ino]: w for w in map(server.worker, (0, 1))}


def disturb(server, expected, harm):
    """Harms a host that has a rank, other than the server's own, in mid-stream."""
    before = seats(server)
    assert len(before) == 2
    victim = max(before, key=lambda host: host.number)
    stream = Background(server.client, "Ray", **OPTIONS)
    stream.wait_for(10)
    harm(victim, before[victim])
    assert stream.answer() == expected
    server.wait_idle()
    assert not any(map(is_running, before.values()))
    return victim


def cut_off(victim, worker):
    victim.plug(False)
    wait_until(lambda: not is_running(worker))  # by its lease, since nothing can reach it
    victim.plug(True)


def knock_without_the_secret(worker):
    """A plain socket, and one with another key, never get as far as being able to send."""
    inbox = next(word for word in worker.cmdline() if word.startswith("tcp://"))
    for keyed in (False, True):
        with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
            stranger.immediate, stranger.linger = 1, 0
            if keyed:
                stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
                stranger.curve_serverkey = zmq.curve_keypair()[0]
            stranger.connect(inbox)
            assert not stranger.poll(1000, zmq.POLLOUT)


def main():
    with Server(*FLAGS) as local:
        expected = undisturbed(local.client, "Ray", **OPTIONS)
    with contextlib.ExitStack() as running:
        folder = running.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        nodes = {host: running.enter_context(node(host, folder)) for host in HOSTS}
        with Server(*FLAGS, f"--ray-address={ADDRESS}") as server:
            try:
                assert undisturbed(server.client, "Ray", **OPTIONS) == expected
                knock_without_the_secret(server.worker(0))
                returned = disturb(server, expected, cut_off)
                if returned not in seats(server):  # Ray may have given it up, and then an operator starts it again
                    kill(nodes[returned])
                    nodes[returned] = running.enter_context(node(returned, folder))
                disturb(server, expected, lambda victim, _: kill(nodes[victim]))
                workers = seats(server).values()
            finally:
                print(server.log)
        wait_until(lambda: not any(map(is_running, workers)))


if __name__ == "__main__":
    main()
