"""Workers on a Ray cluster. Ray only starts and ends them, through a child that is its driver; steps go directly."""

import itertools
import os
import subprocess
from pathlib import Path

from llm_python.contract import lifetime
from llm_python.contract.channel import Inbox, Outbox, endpoint, new_secret
from llm_python.contract.cluster import Connected, Ended, News, Place, Placed, Remove, Unplaced, Wish
from llm_python.contract.errors import SetupError
from llm_python.contract.messages import Report, Setup
from llm_python.contract.settings import Settings
from llm_python.supervisor.group import Fault, Placement, Worker


class RemoteWorker(Worker):
    def __init__(self, hosts: "RayHosts", ticket: int, rank: int, pid: int, inbox: str, setup: Setup) -> None:
        super().__init__(pid, inbox, setup, hosts.secret)
        self._hosts, self._ticket, self._rank = hosts, ticket, rank

    @property
    def ending(self) -> str | None:
        return self._hosts.ending(self._ticket, self._rank)

    def kill(self) -> None:
        super().kill()
        self._hosts.remove(self._ticket)


class RayHosts:
    """For one thread, with which the driver dies; and with the driver, Ray ends all that it has started."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        if (model := Path(settings.model_id)).is_dir():  # nodes have working folders of their own
            settings = settings.model_copy(update={"model_id": str(model.absolute()), "revision": None})
        self.secret = new_secret()
        self._settings, self._folder = settings, folder
        self._news = Inbox(endpoint(folder, "news"), News)
        self._tickets = itertools.count()
        self._wanted: dict[int, int] = {}  # each replica's ticket that has not been answered
        self._outcomes: dict[int, Placed | Unplaced | None] = {}  # of the tickets that are still in use
        self._endings: dict[int, dict[int, str]] = {}
        self._start_driver()
        while not self._news.socket.poll(100):
            if (code := self._driver.poll()) is not None:
                raise SetupError(f"the process that connects to Ray {lifetime.describe_exit(code)}; see the log")
        hello = self._news.take().body
        if not isinstance(hello, Connected):
            self._driver.kill()
            raise SetupError(hello.cause if isinstance(hello, Unplaced) else "Ray did not answer")
        self.inbox = Inbox(f"tcp://{hello.address}:*", Report, self.secret)

    def place(self, replica: int) -> Placement | Fault | None:
        self._listen()
        if replica not in self._wanted:
            if self._driver.returncode is not None:  # only once `_listen` has failed the tickets that it held
                self._wishes.close()
                self._start_driver()
            ticket = self._wanted[replica] = next(self._tickets)
            self._outcomes[ticket], self._endings[ticket] = None, {}
            self._wishes.send(Wish(Place(ticket, self.inbox.url, self.secret)))
        ticket = self._wanted[replica]
        outcome = self._outcomes[ticket]
        if outcome is None:
            return None
        del self._wanted[replica]
        if isinstance(outcome, Unplaced):
            self.remove(ticket)
            return Fault("refused" if outcome.refused else "unplaced", outcome.cause)
        return Placement([RemoteWorker(self, ticket, r, *seat) for r, seat in enumerate(outcome.seats)], outcome.store)

    def tend(self, replica: int, served_seconds: float) -> None:
        self._listen()

    def ending(self, ticket: int, rank: int) -> str | None:
        return self._endings[ticket].get(rank)

    def remove(self, ticket: int) -> None:
        if self._endings.pop(ticket, None) is not None:
            del self._outcomes[ticket]
            self._wishes.send(Wish(Remove(ticket)))

    def close(self) -> None:
        self._driver.kill()
        self._driver.wait()
        for channel in (self._wishes, self._news, self.inbox):
            channel.close()

    def _start_driver(self) -> None:
        wishes = endpoint(self._folder, "wishes")
        self._wishes = Outbox(wishes)
        self._driver = subprocess.Popen(
            lifetime.python("llm_python.cluster.driver", wishes, self._news.url),
            stdin=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if name != "TMPDIR"},  # Ray's sockets are in its own
            start_new_session=True,
        )
        assert self._driver.stdin
        with self._driver.stdin as pipe:
            pipe.write(self._settings.model_copy(update={"api_key": None}).model_dump_json().encode())

    def _listen(self) -> None:
        for body in (news.body for news in self._news.drain()):
            if isinstance(body, Ended) and body.ticket in self._endings:
                self._endings[body.ticket][body.rank] = body.cause
            elif isinstance(body, Placed | Unplaced) and body.ticket in self._outcomes:
                self._outcomes[body.ticket] = body
        if self._driver.poll() is not None:
            for ticket, outcome in self._outcomes.items():
                self._outcomes[ticket] = outcome or Unplaced(ticket, "the connection to Ray was lost")
                self._endings[ticket][0] = "was lost with the connection to Ray"
