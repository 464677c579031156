"""Rank 0's step loop: schedule, run, record, sample.

The device is never left waiting for the host. A step is planned and launched while the one before is still running,
with its unknown tokens filled in on the device; only then are that one's tokens read. Sampling comes after that, so
penalties and bans always see every earlier token. On a CPU each step is over when it has been launched.

A step with drafts is the exception: it waits. Its rows are sampled each as in a step of its own, and count for as long
as the drafts prove right. Under a penalty or a grammar they are sampled one after another, so nothing is rolled back.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bulkhead_kernels.ops import BLOCK_SIZE
from llm_python.contract.jobs import Job, Update
from llm_python.contract.messages import Plan
from llm_python.engine.drafts import Drafter
from llm_python.engine.scheduler import Scheduler, Step
from llm_python.models.architecture import read_architecture
from llm_python.worker.constraints import Constraints
from llm_python.worker.gallery import Gallery
from llm_python.worker.runner import Runner
from llm_python.worker.sampler import Drawn, Sampler, looks_back
from llm_python.worker.steering import Steering

_CHEAP_ROWS = {"cpu": 6, "cuda": 16}


class _InFlight(NamedTuple):
    step: Step
    scores: list[Drawn]
    drawn: Drawn | None


class StepLoop:
    def __init__(self, runner: Runner, tell_ranks: Callable[[Plan], None]) -> None:
        setup = runner.setup
        drafter = Drafter(setup.speculate, _CHEAP_ROWS[setup.device], min(setup.step_tokens, setup.sequences))
        self.scheduler = Scheduler(runner.blocks, BLOCK_SIZE, setup.step_tokens, setup.prefix_caching, drafter)
        self._runner, self._tell_ranks = runner, tell_ranks
        self.constraints = Constraints(self.scheduler, Path(setup.record))
        self.gallery = Gallery(runner.vision, self.scheduler, self.constraints.submit) if runner.vision else None
        rows = read_architecture(setup.record).embedding_rows
        steering = Steering(setup.vocabulary, rows, runner.device, self.constraints.allowed)
        self._sampler = Sampler(runner.ops, setup.vocabulary, steering)
        self._in_flight: _InFlight | None = None

    @property
    def busy(self) -> bool:
        held_back = self.constraints.compiling or (self.gallery and self.gallery.queued)
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight or held_back)

    def submit(self, number: int, job: Job) -> None:
        """A job has its images decoded, then its grammar compiled, and then goes to the scheduler."""
        if self.gallery and job.images:
            self.gallery.queued[number] = job
        else:
            self.constraints.submit(number, job)

    def close(self, number: int) -> None:
        if self.gallery:
            self.gallery.close(number)
        self.constraints.close(number)

    def step(self) -> list[Update]:
        updates = self.constraints.settle(self._advance())
        return self.gallery.settle(updates) if self.gallery else updates

    def _advance(self) -> list[Update]:
        if self._in_flight and self.scheduler.expects_drafts():
            return self._record()
        step = self.scheduler.schedule()
        if step is None:
            return self._record()
        features = self.gallery.features(step) if self.gallery else None  # while the other ranks are still at rest
        self._tell_ranks(step.plan)
        scores: list[Drawn] = []
        sampled_logits, scored = None, 0
        for logits in self._runner.run(step.plan, features):
            if scored < len(step.scored):
                scores.append(self._sampler.score(logits, step.scored[scored : scored + len(logits)]))
                scored += len(logits)
            else:
                sampled_logits = logits

        updates = self._record()
        drawn = None
        if sampled_logits is not None:
            if step.drafts:
                return updates + self._verify(step, sampled_logits)
            drawn = self._sampler.sample(sampled_logits, step.sampled)
            self._runner.drawn[: len(drawn.ids)] = drawn.ids
        self._in_flight = _InFlight(step, scores, drawn)
        return updates + self._record() if drawn and drawn.arrived() else updates

    def _verify(self, step: Step, logits: Tensor) -> list[Update]:
        updates, turns, row = [], [], 0
        for sequence in step.sampled:
            drafts = step.drafts.get(sequence.number, [])
            turns.append((sequence, row, drafts))
            row += 1 + len(drafts)
        while turns:
            counts = [1 if looks_back(sequence.job) else 1 + len(drafts) for sequence, _, drafts in turns]
            asked = [
                (sequence, row + i, i) for (sequence, row, _), n in zip(turns, counts, strict=True) for i in range(n)
            ]
            sequences, rows, ahead = map(list, zip(*asked, strict=True))
            chosen = logits if len(rows) == len(logits) else torch.stack([logits[row] for row in rows])
            tokens, following = iter(self._sampler.sample(chosen, sequences, ahead).wait()), []
            for (sequence, row, drafts), count in zip(turns, counts, strict=True):
                for number, token in enumerate(list(itertools.islice(tokens, count))):
                    updates.append(self.scheduler.record(sequence, token))
                    if drafts[number : number + 1] != [token.id] or sequence.closed:
                        break
                    self.scheduler.accept(sequence)
                else:
                    following.append((sequence, row + count, drafts[count:]))
            turns = following
        return list(filter(None, updates))

    def _record(self) -> list[Update]:
        if self._in_flight is None:
            return []
        (step, scores, drawn), self._in_flight = self._in_flight, None
        for (sequence, _), token in zip(step.scored, (t for part in scores for t in part.wait()), strict=True):
            sequence.prompt_scores.append(token)
        pairs = zip(step.sampled, drawn.wait() if drawn else (), strict=True)
        return [update for sequence, token in pairs if (update := self.scheduler.record(sequence, token))]
