"""Every open sequence, with all that is needed to go on with it in another group."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from llm_python.contract.jobs import Job, Update
from llm_python.contract.messages import Cancel, Submit
from llm_python.supervisor.router import Router

Addressed = tuple[int, Submit | Cancel]
"""An order, after the replica that it is for."""


@dataclass
class _Entry:
    job: Job
    tokens: list[int] = field(default_factory=list)
    run: int | None = None
    replica: int = 0


class Journal:
    """Workers know a sequence by the number of its current run, so that nothing from an abandoned run can reach it."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._runs: dict[int, int] = {}
        self._numbers = itertools.count()
        self._loads: Counter[int] = Counter()
        self._router = Router()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def sequences(self) -> list[int]:
        return list(self._entries)

    def open(self, job: Job) -> int:
        sequence = next(self._numbers)
        self._entries[sequence] = _Entry(job)
        return sequence

    def close(self, sequence: int) -> list[Addressed]:
        return self._pause(self._entries.pop(sequence)) if sequence in self._entries else []

    def record(self, update: Update) -> Update | None:
        """Notes a worker's update, and returns it under the sequence's own number; None if its run is over."""
        sequence = self._runs.get(update.sequence)
        if sequence is None:
            return None
        entry = self._entries[sequence]
        if entry.tokens:
            update.cached_tokens = None
        entry.tokens += [token.id for token in update.tokens]
        update.sequence = sequence
        return update

    def forget_runs(self, replica: int) -> list[int]:
        """Returns the sequences that were running there."""
        lost = [sequence for sequence in self._runs.values() if self._entries[sequence].replica == replica]
        for sequence in lost:
            self._pause(self._entries[sequence])
        self._router.forget(replica)
        return lost

    def reconcile(self, allowed: Callable[[int], bool], replicas: Collection[int]) -> list[Addressed]:
        """The orders after which exactly the allowed sequences are running. Cancellations come first."""
        entries = self._entries.items()
        orders = [order for sequence, entry in entries if not allowed(sequence) for order in self._pause(entry)]
        return orders + [self._resume(s, entry, replicas) for s, entry in entries if entry.run is None and allowed(s)]

    def _pause(self, entry: _Entry) -> list[Addressed]:
        run, entry.run = entry.run, None
        if run is None:
            return []
        del self._runs[run]
        self._loads[entry.replica] -= 1
        return [(entry.replica, Cancel(run))]

    def _resume(self, sequence: int, entry: _Entry, replicas: Collection[int]) -> Addressed:
        job, loads = entry.job, {replica: self._loads[replica] for replica in replicas}
        entry.replica = self._router.choose(job.prompt, loads) if len(loads) > 1 else min(loads)
        entry.run = next(self._numbers)
        self._runs[entry.run] = sequence
        self._loads[entry.replica] += 1
        if entry.tokens:
            job = replace(job, resume_ids=job.resume_ids + entry.tokens, score_prompt=False)
        return entry.replica, Submit(entry.run, job)
