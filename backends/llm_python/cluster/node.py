"""The Ray actor that holds one rank's place. It prepares its machine as a local start does, then runs the worker."""

import os
import socket

import msgspec
import psutil
from msgspec.structs import replace

from llm_python.contract import lifetime
from llm_python.contract.channel import SECRET_VARIABLE
from llm_python.contract.errors import SetupError
from llm_python.contract.resolver import resolve_model
from llm_python.contract.settings import Settings
from llm_python.supervisor.local import start_worker
from llm_python.supervisor.setup import decide_setup
from llm_python.supervisor.trial import tried


def _free_url(address: str) -> str:
    with socket.create_server((address, 0)) as probe:
        return f"tcp://{address}:{probe.getsockname()[1]}"


class Node:
    def start(self, settings_json: str, threads: int, supervisor: str, secret: str) -> bytes:
        """The worker's seat and a store for its group; or the reason why this machine cannot run it."""
        import ray

        address, settings = ray.util.get_node_ip_address(), Settings.model_validate_json(settings_json)
        os.environ["NUMBA_NUM_THREADS"] = str(threads)
        try:
            setup = decide_setup(settings, resolve_model(settings))
            # Ray shows each rank only its own card, and does not say which others share this machine's memory.
            own = replace(
                setup, gpu_ids=(0,) * setup.ranks, host_memory=setup.host_memory * setup.ranks * setup.replicas
            )
            setup, _ = tried(own, settings)
        except SetupError as error:
            return msgspec.msgpack.encode(f"on {address}, {error}")
        interface = next(name for name, own in psutil.net_if_addrs().items() if any(a.address == address for a in own))
        variables = {name: os.environ.get(name, interface) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
        inbox = _free_url(address)
        self._worker = start_worker(inbox, supervisor, setup, variables | {SECRET_VARIABLE: secret})
        return msgspec.msgpack.encode(((self._worker.pid, inbox, setup), _free_url(address)))

    def wait(self) -> str:
        return lifetime.describe_exit(self._worker.wait())
