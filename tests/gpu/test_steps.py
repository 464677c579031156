"""Graphs, and a step that never waits. Without a GPU, a tape of the operations stands in for a graph."""

import contextlib

import pytest
import torch
from msgspec.structs import replace

from bulkhead_kernels.ops import BLOCK_SIZE
from llm_python.contract.jobs import Job, Sampling
from llm_python.worker import graphs
from llm_python.worker.sampler import Drawn
from testbed import dispatch
from testbed.engine import LocalEngine

EVERYTHING = Sampling(
    seed=3,
    temperature=0.8,
    top_k=40,
    top_p=0.9,
    typical_p=0.9,
    repetition_penalty=1.2,
    logit_bias={5: 1.0},
    bad_word_ids=((7, 8),),
    log_probs=True,
    top_logprobs=2,
)
JOBS = [Job([3, 4, 5], 6, EVERYTHING), Job([9] * 33, 2, Sampling(log_probs=True)), Job([6], 5, Sampling(1, 1.0))]


@pytest.fixture
def graphed(small, settings, device, monkeypatch):
    """Makes an engine whose steps of up to 8 rows are graphs, and whose tokens arrive late."""
    monkeypatch.setattr(graphs, "SIZES", (4, 8))
    monkeypatch.setattr(Drawn, "arrived", lambda self: False)
    if device == "cpu":
        monkeypatch.setattr(graphs, "recorder", lambda _: dispatch.record)
    return lambda **more: LocalEngine(small, **settings | more)


def test_padded_graph_batches_give_the_results_of_unpadded_ones(graphed, monkeypatch):
    eager, padded, replayed = graphed(deterministic=True), graphed(deterministic=True), []
    eager.runner.graphs, forward = None, graphs.Graphs.forward
    monkeypatch.setattr(graphs.Graphs, "forward", lambda g, step: replayed.append(len(step.tokens)) or forward(g, step))
    for cache in (attention.keys for engine in (eager, padded) for attention in engine.runner.cache):
        with torch.inference_mode():
            cache.zero_()
    for jobs in (JOBS, [Job([1, 2, 3, 4], 2, EVERYTHING), Job([5], 1)]):
        assert padded.run(jobs) == eager.run(jobs)
    assert {1, 2, 3, 5} <= set(replayed)
    pool = eager.runner.blocks * BLOCK_SIZE
    assert torch.equal(padded.runner.cache[0].keys[:pool], eager.runner.cache[0].keys[:pool])


@contextlib.contextmanager
def host_reads(device):
    """On a GPU, torch itself raises at any synchronisation but the wait for an event."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with dispatch.host_reads() as reads:
            yield reads
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("with_graphs", [True, False])
def test_a_step_reads_nothing_but_the_tokens_of_the_step_before_and_those_after_its_launch(
    graphed, device, monkeypatch, with_graphs
):
    engine, events = graphed(speculate=0), []
    if not with_graphs:
        engine.runner.graphs = None
    wait, run = Drawn.wait, engine.runner.run

    def wait_for_copies(drawn):
        before, tokens = len(reads), wait(drawn)
        del reads[before:]
        events.append("read")
        return tokens

    def launch(*step):
        yield from run(*step)
        events.append("launch")

    monkeypatch.setattr(Drawn, "wait", wait_for_copies)
    monkeypatch.setattr(engine.runner, "run", launch)
    with host_reads(device) as reads:
        outputs = engine.run(JOBS)
    assert list(map(len, outputs)) == [6, 2, 5]
    assert reads == []
    assert events == ["launch", *["launch", "read"] * (len(events) // 2 - 1), "read"]


def test_the_reference_ops_get_no_graphs_because_they_do_read_the_device(graphed):
    engine = graphed(kernels="bulkhead_kernels.reference")
    assert engine.runner.graphs is None
    with dispatch.host_reads() as reads:
        engine.run(JOBS)
    assert {"numpy", "__bool__"} <= set(reads)


@pytest.mark.parametrize("kernels", ["bulkhead_kernels.reference", "bulkhead_kernels.cuda"])
def test_no_admitted_load_needs_more_memory_than_the_rehearsal(small, settings, kernels):
    limits = {"max_batch_prefill_tokens": 10, "max_total_tokens": 32, "max_concurrent_requests": 5}
    engine = LocalEngine(small, **settings | limits | {"kernels": kernels})
    costly = replace(EVERYTHING, watermark=True)
    jobs = [*(Job([i], 3, costly) for i in range(3)), Job([7], 3), Job([5] * 30, 2, costly, score_prompt=True)]
    served = dispatch.peak_bytes(lambda: engine.run(jobs))
    with torch.inference_mode():
        assert 0 < served <= dispatch.peak_bytes(engine.runner.rehearse)


@pytest.mark.skipif(torch.cuda.is_available(), reason="watches the interpreter")
def test_serving_needs_no_kernel_that_the_start_has_not_compiled(graphed):
    engine = graphed(quantize="fp8")
    with dispatch.specialisations() as served:
        engine.run([*JOBS, Job([8] * 17, 1, EVERYTHING, score_prompt=True)])
    with dispatch.specialisations() as compiled, torch.inference_mode():
        engine.runner.rehearse()
    assert len(served) > 8
    assert served <= compiled
