"""What it costs the host to plan a step of 256 decodes: to schedule it, and to lay it out for the device.

Usage: python -m benchmarks.planning
"""

import statistics
import time

from bulkhead_kernels.ops import BLOCK_SIZE
from llm_python.contract.jobs import Job, Token
from llm_python.engine.scheduler import Scheduler
from llm_python.engine.sequence import Sequence
from llm_python.worker.batch import lay_out

_SEQUENCES, _BLOCKS, _BUDGET, _STEPS = 256, 2**15, 8192, 1000


def measure() -> list[float]:
    """Seconds for each step, in contexts that grow from about 1,000 tokens. Tokens arrive a step late, as on a GPU."""
    scheduler = Scheduler(_BLOCKS, BLOCK_SIZE, _BUDGET, True)
    for number in range(_SEQUENCES):
        scheduler.submit(number, Job([number] * (900 + number), 2 * _STEPS))
    seconds: list[float] = []
    in_flight: list[Sequence] = []
    while len(seconds) < _STEPS:
        start = time.perf_counter()
        step = scheduler.schedule()
        assert step
        lay_out(step.plan, _SEQUENCES, 4096, _BLOCKS, _BUDGET)
        if step.plan.counts == [1] * _SEQUENCES:
            seconds.append(time.perf_counter() - start)
        for sequence in in_flight:
            scheduler.record(sequence, Token(0))
        in_flight = step.sampled
    return seconds


if __name__ == "__main__":
    centiles = statistics.quantiles(measure(), n=100)
    print(f"median: {1000 * centiles[49]:.2f} ms\n99th percentile: {1000 * centiles[98]:.2f} ms")
