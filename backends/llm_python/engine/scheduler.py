"""Continuous batching by one rule.

Each step spends a budget of tokens on closing the gap between each sequence's known and computed tokens, oldest
sequence first. Decoding, chunked prefill, prefix hits and resuming after preemption or a crash all follow from it.
"""

import time
from array import array
from collections import OrderedDict
from typing import NamedTuple

from llm_python.contract.errors import GenerationError
from llm_python.contract.jobs import Job, Token, Update
from llm_python.contract.messages import Load, Plan
from llm_python.engine.blocks import BlockPool, next_digest
from llm_python.engine.drafts import Drafter
from llm_python.engine.sequence import Sequence

_NO_TOKEN = GenerationError(
    "the model's logits hold NaN or infinity, or every token is banned; if it is float16 that overflows, set dtype"
)


class Step(NamedTuple):
    plan: Plan
    sampled: list[Sequence]  # those that draw a token, in the order of the plan's sampled rows
    scored: list[tuple[Sequence, int]]  # the owner of each scored row, and the prompt token that follows it
    owners: list[Sequence]  # of each of the plan's runs of rows
    drafts: dict[int, list[int]]  # by sequence number. Each adds a sampled row, after its sequence's own


class Scheduler:
    def __init__(
        self, blocks: int, block_size: int, step_tokens: int, prefix_caching: bool, drafter: Drafter | None = None
    ) -> None:
        self._drafter = drafter or Drafter(0, 0, 0)
        self.pool = BlockPool(blocks)
        self.block_size = block_size
        self.step_tokens = step_tokens
        self.prefix_caching = prefix_caching
        self.running: dict[int, Sequence] = {}
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._preemptions = self._drafted = self._accepted = 0

    def submit(self, number: int, job: Job) -> None:
        self.waiting[number] = Sequence(number, job)

    def close(self, number: int) -> None:
        """Ends a sequence wherever it stands. It may have ended already."""
        sequence = self.running.pop(number, None) or self.waiting.pop(number, None)
        if sequence:
            self.pool.release(sequence.blocks)
            sequence.closed = True

    def schedule(self) -> Step | None:
        step = Step(Plan([], [], [], [], [], []), [], [], [], self._drafts())
        preemptions = self._preemptions
        for sequence in list(self.running.values()):
            at_end = sequence.generated + sequence.sampling >= sequence.job.max_tokens
            if sequence.number in self.running and not at_end and self._grow(sequence):
                self._add(step, sequence)
        while self.waiting and len(step.plan.tokens) < self.step_tokens and preemptions == self._preemptions:
            sequence = next(iter(self.waiting.values()))
            if not self._admit(sequence):
                break
            self._add(step, sequence)
        return step if step.plan.tokens else None

    def record(self, sequence: Sequence, token: Token) -> Update | None:
        """Takes a sampled token, or -1 for none, and says what the sequence's owner should hear."""
        sequence.sampling -= 1
        if sequence.closed:
            return None
        if token.id < 0:
            return self._fail(sequence)
        sequence.tokens.append(token.id)
        self._drafter.learn(sequence, token.id)
        self._publish(sequence)
        update = Update(sequence.number, [token], sequence.finish_reason())
        if not sequence.answered:
            update.cached_tokens, update.prompt = sequence.cached_tokens, sequence.prompt_scores
            update.prefill_seconds = time.monotonic() - sequence.admitted_at
            sequence.answered, sequence.prompt_scores = True, []
        if update.finish:
            self.close(sequence.number)
        return update

    def accept(self, sequence: Sequence) -> None:
        """The token just recorded was its draft, so its row has been computed already, and the next can be drawn."""
        sequence.computed += 1
        sequence.sampling += 1
        self._accepted += 1

    def expects_drafts(self) -> bool:
        """Whether the tokens on their way are worth waiting for, since only what follows them can be drafted."""
        return not self.waiting and sum(map(len, self._drafter.propose(self.running.values()).values())) > 2

    def load(self) -> Load:
        load = Load(len(self.running), self.pool.used, self._preemptions, self._drafted, self._accepted)
        self._preemptions = self._drafted = self._accepted = 0
        return load

    def _drafts(self) -> dict[int, list[int]]:
        """Only a step of nothing but decodes has time to spare. Drafts take free blocks, and never preempt."""
        running = self.running.values()
        if self.waiting or any(s.sampling or s.known - s.computed > 1 for s in running):
            return {}
        drafts = self._drafter.propose(running)
        needed = len(running) + sum(-(-len(tokens) // self.block_size) for tokens in drafts.values())
        return drafts if needed <= self.pool.free else {}

    def _admit(self, sequence: Sequence) -> bool:
        """Gives it blocks for all its known tokens, so that a prefill never has to preempt."""
        if sequence.sampling:
            return False
        # The last token is always computed, for its logits.
        reusable = sequence.unscored.start if sequence.unscored else sequence.known - 1
        digests = self._digests(sequence, reusable // self.block_size) if sequence.trusts_cache else []
        cached = self.pool.find(digests[: reusable // self.block_size])
        blocks = self.pool.acquire(cached, self._blocks_for(sequence) - len(cached))
        if blocks is None:
            return False
        sequence.blocks, sequence.published = array("i", blocks), len(cached)
        sequence.computed, sequence.borrowed = len(cached) * self.block_size, bool(cached)
        if sequence.cached_tokens is None:
            sequence.admitted_at = time.monotonic()
            sequence.cached_tokens = min(sequence.computed, len(sequence.job.prompt))
        self.running[sequence.number] = self.waiting.pop(sequence.number)
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Finds room for its next token, at the cost of the newest sequences; False if it is the one to give way."""
        while len(sequence.blocks) < self._blocks_for(sequence):
            if fresh := self.pool.acquire((), 1):
                sequence.blocks.extend(fresh)
                continue
            _, newest = self.running.popitem()
            self.pool.release(newest.blocks)
            newest.blocks, newest.computed = array("i"), 0
            self._requeue(newest)
            self._preemptions += 1
            if newest is sequence:
                return False
        return True

    def _add(self, step: Step, sequence: Sequence) -> None:
        plan, first, row = step.plan, sequence.computed, len(step.plan.tokens)
        end = min(sequence.known, first + self.step_tokens - row)
        if end == first:
            return
        plan.tokens.extend(sequence.tokens[first:end])
        if end > len(sequence.tokens):
            plan.tokens.append(~sequence.draw)
        drafts = step.drafts.get(sequence.number, ())
        if drafts:
            plan.tokens.extend(drafts)
            missing = -(-(end + len(drafts)) // self.block_size) - len(sequence.blocks)
            sequence.blocks.extend(self.pool.acquire((), missing) or ())
            sequence.borrowed = True
            self._drafted += len(drafts)
        step.owners.append(sequence)
        plan.positions.append(first)
        plan.counts.append(len(plan.tokens) - row)
        plan.block_tables.append(sequence.blocks.tobytes())
        if sequence.job.score_prompt:
            for position in range(sequence.scored, min(end, sequence.unscored.stop)):
                plan.scored_rows.append(row + position - first)
                step.scored.append((sequence, sequence.tokens[position + 1]))
                sequence.scored += 1
        if end == sequence.known:
            sequence.sampling, sequence.draw = sequence.sampling + 1, len(step.sampled)
            plan.sampled_rows.extend(range(len(plan.tokens) - 1 - len(drafts), len(plan.tokens)))
            step.sampled.append(sequence)
        sequence.computed = end
        self._publish(sequence)

    def _publish(self, sequence: Sequence) -> None:
        """Blocks are shared as soon as they are planned, so requests that arrive together compute a prefix once."""
        full = min(sequence.computed, len(sequence.tokens)) // self.block_size
        if self.prefix_caching and full > sequence.published:
            digests = self._digests(sequence, full)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], digests[index])
            sequence.published = full

    def _digests(self, sequence: Sequence, blocks: int) -> list[bytes]:
        digests, size = sequence.digests, self.block_size
        for index in range(len(digests), blocks if self.prefix_caching else 0):
            before = digests[-1] if index else sequence.job.cache_salt
            start, end = index * size, (index + 1) * size
            images = [span.digest for span in sequence.job.image_spans if start <= span.start < end]
            digests.append(next_digest(before, sequence.tokens[start:end], images))
        return digests

    def _fail(self, sequence: Sequence) -> Update | None:
        """Nothing that it wrote or read is reused. If the NaN may be from the cache or a draft, it tries without."""
        for block in [*sequence.blocks, *self.pool.find(sequence.digests)]:
            self.pool.forget(block)
        self.close(sequence.number)
        if not sequence.borrowed:
            return Update(sequence.number, error=_NO_TOKEN.wire())
        again = Sequence(sequence.number, sequence.job)
        again.tokens, again.answered, again.trusts_cache = list(sequence.tokens), sequence.answered, False
        self._requeue(again)
        return None

    def _requeue(self, sequence: Sequence) -> None:
        self.waiting[sequence.number] = sequence
        self.waiting.move_to_end(sequence.number, last=False)

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-sequence.known // self.block_size)
