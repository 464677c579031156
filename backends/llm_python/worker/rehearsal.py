"""The largest step that can be admitted. A GPU runs it before the KV pool exists, to see what it leaves free."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bulkhead_kernels.ops import BLOCK_SIZE, Draw, Ops
from llm_python.contract.messages import Plan, Setup

_FEWER_ROWS = (1, 17, 65)  # the head has other kernels for these, and none may be left to compile while serving
_COPIES = 4  # of the logits, which the sampler may hold beside them: rows picked out, masks, the watermark


def _largest_plan(setup: Setup, at_the_end: bool) -> Plan:
    """A whole budget of tokens, all in block 0, with as many sampled rows as there may be sequences.

    With `at_the_end` they close the context, for an attention whose memory grows with that.
    """
    whole, rest = divmod(setup.step_tokens, setup.context)
    counts = [setup.context] * whole + [rest] * (rest > 0)
    positions = [setup.context - count if at_the_end else 0 for count in counts]
    table = bytes(4 * -(-setup.context // BLOCK_SIZE))
    rows = list(range(min(setup.step_tokens, setup.sequences)))
    return Plan([0] * setup.step_tokens, positions, counts, [table] * len(counts), rows, rows[:64])


def rehearse(setup: Setup, ops: Ops, run: Callable[[Plan], Iterator[Tensor]], at_the_end: bool) -> None:
    plan = _largest_plan(setup, at_the_end)
    for logits in run(plan):
        _sample(ops, logits, setup.vocabulary)
    for rows in _FEWER_ROWS:
        list(run(Plan([0], [0], [1], plan.block_tables[:1], [0] * rows, [])))


def _sample(ops: Ops, logits: Tensor, vocabulary: int) -> None:
    copies = logits.new_zeros((_COPIES, *logits.shape))
    half, two = logits.new_full((len(logits),), 0.5), logits.new_full((len(logits),), 2, dtype=torch.int64)
    tokens = ops.sample(logits, vocabulary, Draw(half, two, half, half, half, two))
    ops.log_probs(copies[0], vocabulary, tokens.clamp(min=0), 2)
