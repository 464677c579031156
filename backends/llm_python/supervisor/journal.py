"""Every open sequence, with all that is needed to go on with it in another group."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from llm_python.contract.jobs import Job, Update
from llm_python.contract.messages import Cancel, Submit


@dataclass
class _Entry:
    job: Job
    tokens: list[int] = field(default_factory=list)
    run: int | None = None


class Journal:
    """Workers know a sequence by the number of its current run, so that nothing from an abandoned run can reach it."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._runs: dict[int, int] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def sequences(self) -> list[int]:
        return list(self._entries)

    @property
    def running(self) -> list[int]:
        return list(self._runs.values())

    def open(self, job: Job) -> int:
        sequence = next(self._numbers)
        self._entries[sequence] = _Entry(job)
        return sequence

    def close(self, sequence: int) -> Cancel | None:
        cancel = self._pause(self._entries[sequence]) if sequence in self._entries else None
        self._entries.pop(sequence, None)
        return cancel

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

    def forget_runs(self) -> None:
        for entry in self._entries.values():
            self._pause(entry)

    def reconcile(self, allowed: Callable[[int], bool]) -> list[Submit | Cancel]:
        """The orders after which exactly the allowed sequences are running. Cancellations come first."""
        entries = self._entries.items()
        cancels = [cancel for sequence, entry in entries if not allowed(sequence) and (cancel := self._pause(entry))]
        return [*cancels, *(self._resume(s, entry) for s, entry in entries if entry.run is None and allowed(s))]

    def _pause(self, entry: _Entry) -> Cancel | None:
        run, entry.run = entry.run, None
        if run is None:
            return None
        del self._runs[run]
        return Cancel(run)

    def _resume(self, sequence: int, entry: _Entry) -> Submit:
        entry.run = next(self._numbers)
        self._runs[entry.run] = sequence
        job = entry.job
        if entry.tokens:
            job = replace(job, resume_ids=job.resume_ids + entry.tokens, score_prompt=False)
        return Submit(entry.run, job)
