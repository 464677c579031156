"""The LLM's one busy thread: connects open streams to the supervisor, and to the other steps' side channels."""

import os
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

import msgspec
import zmq

from llm_python.contract.admission import check_room, check_room_for_images
from llm_python.contract.channel import Inbox, ReturnPaths, endpoint
from llm_python.contract.drain import DrainLock
from llm_python.contract.errors import BulkheadError, UnavailableError
from llm_python.contract.jobs import Update
from llm_python.contract.results import Info
from llm_python.steps.envelopes import OCCUPANCY_SOCKET, SIDE_SOCKET, Chunk, Occupancy, Receipt, Ticket
from llm_python.steps.metrics import Metrics, Outcome
from llm_python.steps.stream import Stream
from llm_python.steps.timeline import Timeline
from llm_python.supervisor.supervisor import Supervisor

# A chunk costs about a millisecond of processor time between here and the client, and kernels that share those cores
# stand still meanwhile. So each stream's chunks are spaced by this much for every sequence that runs, within bounds.
_SECONDS_PER_CHUNK = {"cpu": 0.01, "cuda": 0.0006}
_SHORTEST_INTERVAL = {"cpu": 0.04, "cuda": 0.01}
_LONGEST_INTERVAL = {"cpu": 0.35, "cuda": 0.2}
_HEARTBEAT_SECONDS = 0.4
_CHORE_SECONDS = 0.2


class _Line(NamedTuple):
    """Where a sequence's tokens go."""

    stream: Stream
    number: int  # within the stream
    timeline: Timeline


class Switchboard:
    def __init__(self, supervisor: Supervisor, folder: Path, metrics: Metrics, info: Info) -> None:
        self.supervisor, self._metrics, self._info = supervisor, metrics, info
        self._drain = DrainLock()
        self._receipts = Inbox(endpoint(folder, SIDE_SOCKET), Receipt)
        self._preprocessing = ReturnPaths(OCCUPANCY_SOCKET)
        self._arrivals: deque[Stream | None] = deque()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._streams: dict[int, Stream] = {}
        self._lines: dict[int, _Line] = {}
        self._ticket: Ticket | None = None  # the latest
        self._told: Occupancy | None = None
        self._stopping = False
        metrics.publish(supervisor)

    def hand_over(self, stream: Stream | None) -> None:
        """The only call for other threads. None ends `run`."""
        self._arrivals.append(stream)
        os.eventfd_write(self._bell, 1)

    def run(self) -> None:
        poller = zmq.Poller()
        for source in (self._bell, self._receipts.socket, self.supervisor.fleet.inbox.socket):
            poller.register(source, zmq.POLLIN)
        chores_at = 0.0
        while not self._stopping:
            busy = self._streams or any(r.group and not r.serving for r in self.supervisor.fleet.replicas)
            if self._bell in dict(poller.poll(25 if busy else 1000 * _CHORE_SECONDS)):  # type: ignore[arg-type]
                os.eventfd_read(self._bell)
            for receipt in self._receipts.drain():
                self._take_receipt(receipt)
            while self._arrivals:
                self._open(self._arrivals.popleft())
            updates = self.supervisor.poll()
            now = time.monotonic()
            for update in updates:
                self._route(update, now)
            self._report_occupancy()  # before a client hears of an end, and sends its next request
            self._send_due(now)
            if not self._streams:
                self._drain.release()
            if now >= chores_at:
                chores_at = now + _CHORE_SECONDS
                self._metrics.publish(self.supervisor)
                self._told = None if self._lines else self._told
        for stream in list(self._streams.values()):
            self._fail(stream, UnavailableError("the model is being unloaded"))
        self._send_due(time.monotonic())

    def _open(self, stream: Stream | None) -> None:
        if stream is None:
            self._stopping = True
            return
        with stream.responder.guard():
            if stream.ticket and stream.ticket.probe:
                ours = self._info if stream.ticket.probe == "info" else self.supervisor.health
                stream.responder.finish([Chunk(reply=stream.ticket.reply or msgspec.json.encode(ours)).to_tensor()])
                return
            self._ticket = stream.ticket or self._ticket
            if stream.refusal:
                raise stream.refusal
            self._drain.enter()
            check_room(len(self._lines), len(stream.jobs), self.supervisor.limits)
            check_room_for_images((line.stream.jobs[line.number] for line in self._lines.values()), stream.jobs)
            stream.open = dict(enumerate(self.supervisor.open(stream.jobs)))
            self._lines |= {
                sequence: _Line(stream, index, stream.timeline(index)) for index, sequence in stream.open.items()
            }
            self._streams[stream.key] = stream

    def _take_receipt(self, receipt: Receipt) -> None:
        if stream := self._streams.get(receipt.key):
            stream.awaits_receipt = False
            for index in list(stream.open) if receipt.abandoned else receipt.stopped:
                self._close(stream, index, "cancelled" if receipt.abandoned else "stop")

    def _route(self, update: Update, now: float) -> None:
        if (line := self._lines.get(update.sequence)) is None:
            return
        line.stream.add(line.number, update)
        line.timeline.note(update, now)
        if update.cached_tokens is not None:
            self._metrics.started(line.timeline)
        for index in list(line.stream.open) if update.error else [line.number] if update.finish else ():
            self._close(line.stream, index, update.finish or "error")

    def _fail(self, stream: Stream, error: BulkheadError) -> None:
        for sequence in list(stream.open.values()):
            self._route(Update(sequence, error=error.wire()), 0)

    def _close(self, stream: Stream, index: int, outcome: Outcome) -> None:
        if (sequence := stream.open.pop(index, None)) is not None:
            self.supervisor.close(sequence)
            self._metrics.ended(self._lines.pop(sequence).timeline, outcome)

    def _send_due(self, now: float) -> None:
        device = self.supervisor.fleet.setup.device
        # A full chunk repays its cost on any device.
        usual, when_full = (max(self._spacing(kind), _SHORTEST_INTERVAL[device]) for kind in (device, "cuda"))
        heartbeat = max(_HEARTBEAT_SECONDS, len(self._streams) * _SECONDS_PER_CHUNK[device] / 2)
        for stream in [stream for stream in self._streams.values() if stream.is_due(now, usual, when_full, heartbeat)]:
            with stream.responder.guard():
                stream.send(now, self._receipts.url)
            if stream.responder.done:
                for index in list(stream.open):
                    self._close(stream, index, "cancelled")
                del self._streams[stream.key]

    def _spacing(self, device: str) -> float:
        return min(self.supervisor.fleet.running * _SECONDS_PER_CHUNK[device], _LONGEST_INTERVAL[device])

    def _report_occupancy(self) -> None:
        if self._ticket and (occupancy := Occupancy(len(self._lines), self._ticket.serial)) != self._told:
            self._preprocessing.send(self._ticket.occupancy_url, occupancy)
            self._told = occupancy
