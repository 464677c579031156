"""Finds a sequence that kills workers, so that it can fail alone.

A sequence that has seen two deaths without making progress is a suspect. Only half of the suspects run at a time, and
each further death halves those again. A lone suspect runs with nothing beside it; its second such kill is guilt.
"""

from collections import Counter
from collections.abc import Collection

from llm_python.contract.messages import PROGRESS_TOKENS


class Quarantine:
    def __init__(self) -> None:
        self._deaths: Counter[int] = Counter()
        self._lone_kills: Counter[int] = Counter()
        self._tokens: Counter[int] = Counter()
        self._on_trial: set[int] = set()
        self._alone = False

    @property
    def active(self) -> bool:
        return bool(self._on_trial)

    def allows(self, sequence: int) -> bool:
        return sequence in self._on_trial or not (self._alone or self._deaths[sequence] >= 2)

    def on_death(self, running: Collection[int]) -> int | None:
        """The guilty sequence, if this death shows one."""
        self._tokens.clear()
        self._deaths.update(running)
        if len(running) == 1:
            self._lone_kills.update(running)
        self._try_half_of(running)
        return next((sequence for sequence in running if self._lone_kills[sequence] >= 2), None)

    def on_token(self, sequence: int) -> None:
        if sequence in self._deaths:
            self._tokens[sequence] += 1
            if self._tokens[sequence] == PROGRESS_TOKENS:
                self.clear(sequence)

    def clear(self, sequence: int) -> None:
        """It has made progress, or is gone."""
        for tally in (self._deaths, self._lone_kills, self._tokens):
            tally.pop(sequence, None)
        if sequence in self._on_trial:
            self._on_trial.remove(sequence)
            if not self._on_trial:
                self._try_half_of(())

    def _try_half_of(self, sequences: Collection[int]) -> None:
        suspects = self._suspects(sequences) or self._suspects(self._deaths)
        self._on_trial = set(suspects[: (len(suspects) + 1) // 2])
        self._alone = len(self._on_trial) == 1

    def _suspects(self, sequences: Collection[int]) -> list[int]:
        """Only those that saw the most deaths: bystanders accused anew would keep the halves from shrinking."""
        most = max([2, *(self._deaths[sequence] for sequence in sequences)])
        return sorted(sequence for sequence in sequences if self._deaths[sequence] == most)
