"""The scheduler and the block pool, driven by a model whose next token is a hash of all that its cache holds."""

from array import array
from collections import Counter, defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from llm_python.contract.jobs import Job, Token
from llm_python.engine.scheduler import Scheduler

BLOCK = 4


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def alone(job):
    tokens = list(job.prompt)
    for _ in range(job.max_tokens):
        tokens.append(next_token(tokens))
    return tokens[len(job.prompt) :]


class Machine:
    """With `late`, a step's tokens are recorded only after the next has been planned, as on a GPU."""

    def __init__(self, blocks=8, step_tokens=16, caching=True, late=False):
        self.scheduler, self.late = Scheduler(blocks, BLOCK, step_tokens, caching), late
        self.slots, self.drawn, self.unrecorded = {}, [], []
        self.outputs, self.errors, self.computed = defaultdict(list), [], 0

    def step(self):
        step, results = self.scheduler.schedule(), []
        if step:
            results = list(zip(step.sampled, self.run(step.plan), strict=True))
        for sequence, token in self.unrecorded + ([] if self.late else results):
            if update := self.scheduler.record(sequence, Token(token)):
                self.outputs[update.sequence] += [token.id for token in update.tokens]
                self.errors += [update.sequence] if update.error else []
        self.unrecorded = results if self.late else []
        self.check_pool()

    def run(self, plan):
        assert 0 < len(plan.tokens) <= self.scheduler.step_tokens
        self.computed += len(plan.tokens)
        spans = zip(plan.block_tables, plan.positions, plan.counts, strict=True)
        rows = [(array("i", table), p) for table, first, count in spans for p in range(first, first + count)]
        for (table, p), token in zip(rows, plan.tokens, strict=True):
            self.slots[table[p // BLOCK], p % BLOCK] = self.drawn[~token] if token < 0 else token
        seen = [
            [self.slots[t[p // BLOCK], p % BLOCK] for p in range(end + 1)]
            for t, end in (rows[r] for r in plan.sampled_rows)
        ]
        self.drawn = [-1 if "NaN" in tokens else next_token(tokens) for tokens in seen] or self.drawn
        return self.drawn if seen else []

    def check_pool(self):
        pool, held = self.scheduler.pool, Counter(b for s in self.scheduler.running.values() for b in s.blocks)
        assert pool.holders == [held[block] for block in range(pool.size)]
        assert pool.used == len(held)
        assert not any(sequence.blocks for sequence in self.scheduler.waiting.values())

    def finish(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting or self.unrecorded):
                assert self.scheduler.pool.used == 0
                return
            self.step()
        raise AssertionError("the queue is blocked")


jobs = st.builds(
    lambda common, own, tokens: Job([0] * common + own, tokens),
    st.integers(0, 13),
    st.lists(st.integers(0, 2), min_size=1, max_size=6),
    st.integers(1, 13),
)
events = st.lists(st.one_of(jobs, jobs, st.integers(0, 12), st.none(), st.none(), st.none()), min_size=10, max_size=60)


@settings(max_examples=400)
@given(events, st.integers(8, 14), st.integers(1, 24), st.booleans(), st.booleans())
def test_random_arrivals_cancellations_and_preemptions_change_no_answer(events, blocks, step_tokens, caching, late):
    machine, submitted, cancelled = Machine(blocks, step_tokens, caching, late), [], set()
    for event in events:
        if isinstance(event, Job):
            machine.scheduler.submit(len(submitted), event)
            submitted.append(event)
        elif event is None:
            machine.step()
        elif event < len(submitted):
            machine.scheduler.close(event)
            cancelled.add(event)
        machine.check_pool()
    machine.finish()
    for number, job in enumerate(submitted):
        output = machine.outputs[number]
        assert output == alone(job)[: len(output) if number in cancelled else None]


def test_requests_that_arrive_together_compute_their_prefix_once():
    machine = Machine(blocks=40, step_tokens=25)
    for number in range(10):
        machine.scheduler.submit(number, Job([1] * 40 + [number], 1))
    machine.finish()
    assert machine.computed == 40 + 10


def test_running_sequences_get_a_token_in_every_step_of_a_long_prefill():
    machine = Machine(blocks=100)
    machine.scheduler.submit(0, Job([1], 50))
    machine.scheduler.submit(1, Job([2] * 300, 1))
    for _ in range(10):
        machine.step()
    assert (len(machine.outputs[0]), machine.outputs[1]) == (10, [])


def test_nan_that_came_from_the_cache_does_not_fail_its_reader():
    machine, job = Machine(), Job([1] * 9, 3)
    machine.scheduler.submit(0, job)
    machine.finish()
    machine.slots = dict.fromkeys(machine.slots, "NaN")
    for number in (1, 2):
        machine.scheduler.submit(number, job)
    machine.finish()
    assert (machine.outputs[1], machine.outputs[2], machine.errors) == (alone(job), alone(job), [])
