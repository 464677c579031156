"""Asks Ray for each group's places, and tells the supervisor what becomes of them. Settings come on standard input.

Usage: python -m llm_python.cluster.driver WISHES NEWS
"""

import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

import msgspec

from llm_python.cluster.node import Node
from llm_python.contract.channel import Inbox, Outbox
from llm_python.contract.cluster import Connected, Ended, News, Place, Placed, Unplaced, Wish
from llm_python.contract.messages import Setup
from llm_python.contract.settings import Settings

_PLACING_SECONDS = 60
_Started = tuple[tuple[int, str, Setup], str] | str
Tell = Callable[[Connected | Placed | Unplaced | Ended], None]


class Cluster:
    def __init__(self, settings: Settings, tell: Tell) -> None:
        import ray

        self._ray: Any = ray
        self._tell = tell
        ray.init(settings.ray_address, log_to_driver=False, logging_level="error")
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        on_gpus = settings.device == "cuda" or (settings.device == "auto" and any(n.get("GPU") for n in nodes))
        self._settings = settings.model_copy(update={"device": "cuda" if on_gpus else "cpu"})
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        fitting = (n for n in range(min(cores, default=1), 0, -1) if sum(c // n for c in cores) >= settings.workers)
        threads = int(os.environ.get("NUMBA_NUM_THREADS") or next(fitting, 1))
        self._bundle = {"CPU": 1, "GPU": 1} if on_gpus else {"CPU": threads}
        tell(Connected(ray.util.get_node_ip_address()))

    def keep(self, place: Place, removed: threading.Event) -> None:
        """One group, from its placement until it is removed."""
        group = self._ray.util.placement_group([self._bundle] * self._settings.ranks, "PACK")
        try:
            if nodes := self._start(group, place):
                waits = {node.wait.remote(): rank for rank, node in enumerate(nodes)}
                while waits and not removed.is_set():
                    for done in self._ray.wait(list(waits), timeout=0.25)[0]:
                        self._tell(Ended(place.ticket, waits.pop(done), self._ending(done)))
        except Exception as error:
            self._tell(Unplaced(place.ticket, f"Ray could not start the workers: {error}"))
        finally:
            self._ray.util.remove_placement_group(group)  # which ends its actors, and with them the workers

    def _start(self, group: Any, place: Place) -> list[Any]:
        ray, ranks = self._ray, self._settings.ranks
        if not group.wait(_PLACING_SECONDS):
            self._tell(
                Unplaced(place.ticket, f"Ray found no room for {ranks} x {self._bundle} in {_PLACING_SECONDS} s")
            )
            return []
        actor = ray.remote(num_cpus=self._bundle["CPU"], num_gpus=self._bundle.get("GPU", 0))(Node)
        seat = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        nodes = [actor.options(scheduling_strategy=seat(group, rank)).remote() for rank in range(ranks)]
        arguments = (self._settings.model_dump_json(), self._bundle["CPU"], place.supervisor, place.secret)
        seats, stores = [], []
        for answer in ray.get([node.start.remote(*arguments) for node in nodes]):
            started: Any = msgspec.msgpack.decode(answer, type=_Started)
            if isinstance(started, str):
                self._tell(Unplaced(place.ticket, started, refused=True))
                return []
            seats.append(started[0])
            stores.append(started[1])
        self._tell(Placed(place.ticket, seats, stores[0]))
        return nodes

    def _ending(self, done: Any) -> str:
        try:
            return str(self._ray.get(done))
        except self._ray.exceptions.RayError:
            return "was lost with its actor or its node"


def _relay(news: "queue.SimpleQueue[Any]", url: str) -> None:
    outbox = Outbox(url)
    while True:
        outbox.send(News(news.get()))


def main(wishes_url: str, news_url: str) -> None:
    settings = Settings.model_validate_json(sys.stdin.buffer.read())
    news: queue.SimpleQueue[Any] = queue.SimpleQueue()
    relay = threading.Thread(target=_relay, args=(news, news_url), daemon=True)
    relay.start()
    try:
        cluster = Cluster(settings, news.put)
    except Exception as error:
        cure = "it needs bulkhead[ray], a Ray node on this machine, and the cluster's RAY_AUTH_TOKEN if it has one"
        news.put(Unplaced(-1, f"cannot join Ray at {settings.ray_address} ({error}); {cure}"))
        relay.join(5)
        sys.exit(1)
    wishes, removals = Inbox(wishes_url, Wish), dict[int, threading.Event]()
    while True:
        wish = wishes.take().body
        if isinstance(wish, Place):
            removals[wish.ticket] = threading.Event()
            threading.Thread(target=cluster.keep, args=(wish, removals[wish.ticket]), daemon=True).start()
        elif wish.ticket in removals:
            removals.pop(wish.ticket).set()


if __name__ == "__main__":
    main(*sys.argv[1:])
