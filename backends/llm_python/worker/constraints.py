"""Holds sequences to their grammars. A job waits here, outside the scheduler, while a thread compiles its grammar."""

import contextlib
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from llm_python.contract.errors import InvalidRequestError
from llm_python.contract.grammar import Grammar
from llm_python.contract.jobs import Job, Update
from llm_python.engine.scheduler import Scheduler
from llm_python.engine.sequence import Sequence
from llm_python.text.grammar import GrammarCompiler, failure

_COMPILING_THREADS = 4
_IDLE_SECONDS = 0.01


@dataclass
class _Progress:
    grammar: Grammar
    matcher: LLMatcher
    position: int  # of the first token that the matcher has not seen


class Constraints:
    def __init__(self, scheduler: Scheduler, record: Path) -> None:
        self._scheduler = scheduler
        self._compiler = GrammarCompiler(record)
        self._threads = ThreadPoolExecutor(_COMPILING_THREADS)
        self.compiling: dict[int, tuple[Job, Future[_Progress]]] = {}
        self._progress: dict[int, _Progress] = {}
        self._failures: list[Update] = []
        # Indexing the vocabulary holds the interpreter's lock, so it is done before there are streams to stall.
        with contextlib.suppress(InvalidRequestError):  # then each request with a grammar is told why
            self._model_eos = self._compiler.tokenizer.eos_tokens

    def submit(self, number: int, job: Job) -> None:
        if job.grammar:
            self.compiling[number] = job, self._threads.submit(self._start, job, job.grammar)
        else:
            self._scheduler.submit(number, job)

    def close(self, number: int) -> None:
        if number in self.compiling:
            self.compiling.pop(number)[1].cancel()
        self._progress.pop(number, None)
        self._scheduler.close(number)

    def settle(self, updates: list[Update]) -> list[Update]:
        """Ends a step: schedules the jobs that are ready, and adds the grammars' failures to the step's updates."""
        if self.compiling and not self._scheduler.running and not updates:
            wait([future for _, future in self.compiling.values()], _IDLE_SECONDS, FIRST_COMPLETED)
        for number in [number for number, (_, future) in self.compiling.items() if future.done()]:
            job, future = self.compiling.pop(number)
            try:
                self._progress[number] = future.result()
                self._scheduler.submit(number, job)
            except InvalidRequestError as error:
                self._failures.append(Update(number, error=error.wire()))
        updates, self._failures = updates + self._failures, []
        for update in updates if self._progress else ():
            if update.finish or update.error:
                self._progress.pop(update.sequence, None)
        return updates

    def allowed(self, sequence: Sequence) -> NDArray[np.uint8] | None:
        """A bit for each token that may come next, lowest first; None if any may."""
        progress = self._progress.get(sequence.number)
        if progress is None or sequence.closed:
            return None
        matcher = progress.matcher
        matcher.consume_tokens(sequence.tokens[progress.position :])
        progress.position = len(sequence.tokens)
        bits = np.frombuffer(bytearray(matcher.compute_bitmask()), np.uint8)
        if matcher.is_error():  # llguidance bounds the work of one mask
            self._failures.append(Update(sequence.number, error=failure(progress.grammar, matcher.get_error()).wire()))
            self._scheduler.close(sequence.number)
            return None
        # What ends this sequence may come only where the grammar is satisfied.
        endings = sequence.job.eos_ids | sequence.job.stop_ids
        for token in (*self._model_eos, *endings):
            bits[token // 8] &= 0xFF ^ 1 << token % 8
        for token in endings if matcher.is_accepting() else ():
            bits[token // 8] |= 1 << token % 8
        return bits

    def _start(self, job: Job, grammar: Grammar) -> _Progress:
        matcher = self._compiler.matcher(grammar)
        if not matcher.consume_tokens(job.resume_ids):
            raise InvalidRequestError(f"resume_ids is not the start of a text that {grammar.kind} allows")
        return _Progress(grammar, matcher, len(job.prompt) + len(job.resume_ids))
