"""Each Numba kernel against its torch twin, and against itself in other batches."""

import dataclasses
import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from bulkhead_kernels import cpu, reference
from bulkhead_kernels.cpu import cores
from bulkhead_kernels.cpu.tasks import list_tasks
from bulkhead_kernels.ops import BLOCK_SIZE, AttentionLayer, Batch
from bulkhead_kernels.quantized import Coarse, random_quantized
from llm_python.models.balance import balanced


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (77, 33), (256, 1100)])
def test_linear_matches_its_twin_and_a_row_does_not_depend_on_the_batch(dtype, outputs, inputs):
    weight, bias, x = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs).to(dtype), torch.randn(131, inputs)
    linear = cpu.Linear(weight, bias)
    whole = linear(x)
    assert_close(whole, reference.Linear(weight, bias)(x), atol=5e-4, rtol=1e-5)
    for rows in range(1, 27):
        assert torch.equal(linear(x[-rows:]), whole[-rows:])
    ids = torch.tensor([outputs - 1, 0, outputs // 2])
    assert torch.equal(linear.rows(ids), weight[ids].float())


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("int8", torch.bfloat16), ("int4", torch.float16), ("int4", torch.float32), ("fp8", torch.float32)],
    ids=str,
)
@pytest.mark.parametrize(
    ("shape", "group_size", "zeros", "ordered"),
    [((1, 16), 16, True, False), ((77, 96), 32, True, True), ((200, 1152), 576, False, False)],
)
def test_a_quantized_product_matches_its_twin_in_any_batch(kind, dtype, shape, group_size, zeros, ordered):
    weight = random_quantized(kind, shape, group_size, zeros and kind != "fp8", ordered, dtype, "cpu")
    bias, x = torch.randn(shape[0]), torch.randn(131, shape[1])
    x[0], x[1], x[2, 3] = 0, 1, torch.nan  # a row of equal values gives the largest integer sums
    linear = cpu.Linear(weight, bias)
    whole = linear(x)
    assert_close(whole, reference.Linear(weight, bias)(x), atol=3e-4, rtol=1e-5, equal_nan=True)
    for rows in range(1, 19):
        assert torch.equal(linear(x[-rows:]), whole[-rows:])


def relative_error(ours, exact):
    """Of each row."""
    return (ours - exact).norm(dim=1) / exact.norm(dim=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(77, 33), (256, 1100), (130, 4096)])
def test_a_projection_errs_less_than_float16_activations_would_in_any_batch(dtype, outputs, inputs):
    weight, bias, x = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs), torch.randn(131, inputs)
    x[:40, 5] *= 300
    x[40] = weight[0]  # this gives the largest integer sums
    projection, exact = cpu.EXTRAS.projection(weight, bias), reference.Linear(weight, bias)
    whole = projection(x)
    errors = relative_error(whole, exact(x))
    assert errors[40:].mean() < relative_error(exact(x.half().float()), exact(x))[40:].mean()
    assert errors.max() < 2**-11
    for rows in range(1, 27):
        assert torch.equal(projection(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("shape", [(33, 16), (77, 592), (200, 14336)])
def test_a_coarse_product_is_within_a_hundredth_whatever_its_signs_and_in_any_batch(shape):
    weight = random_quantized("int8", shape, shape[1], False, False, torch.bfloat16, "cpu")
    weight.codes[0], weight.codes[1], x = 255, 0, torch.randn(131, shape[1])
    x[:40, 5] *= 300
    x[0], x[1], x[2] = x[50].abs(), -x[51].abs(), 1  # these give the largest integer sums
    coarse = dataclasses.replace(weight, coarse=Coarse(torch.ones(shape[1])))
    linear = cpu.Linear(coarse, None)
    whole = linear(x)
    errors = relative_error(whole, reference.Linear(weight, None)(x))
    assert errors.mean() < 0.01 and errors.max() < 0.02
    assert relative_error(whole, reference.Linear(coarse, None)(x)).median() < 1e-4
    for rows in range(1, 19):
        assert torch.equal(linear(x[-rows:]), whole[-rows:])


def test_no_sum_of_a_coarse_product_overflows_with_the_largest_weights():
    weight = random_quantized("int8", (16, 640), 640, False, False, torch.bfloat16, "cpu")
    coarse = dataclasses.replace(weight, coarse=Coarse(torch.ones(640)))
    x = 1 + torch.rand(4000, 640) / 10
    x[1000:3000].view(-1, 10, 8, 8)[:, :, 0] *= -0.01  # seven of one sign may all be rounded up
    x[3000:, 0] = torch.logspace(0, 8, 1000)  # the largest steps
    x[::2] *= -1
    for code in (0, 255):
        weight.codes[:] = code
        assert relative_error(cpu.Linear(coarse, None)(x), reference.Linear(weight, None)(x)).max() < 0.035


@pytest.mark.parametrize("shape", [(1, 16), (77, 100), (2100, 576)])
def test_a_balanced_coarse_product_is_not_blurred_by_large_columns_large_inputs_or_a_common_part(shape):
    weight, sizes, bias = torch.randn(shape), torch.ones(shape[1]), torch.randn(shape[0])
    weight[:, 3::40] *= 30
    weight[:, 4::40] /= 30
    weight[:, 7], sizes[4::40], sizes[9] = 0, 30, 0
    varying, x = weight.clone(), torch.randn(37, shape[1]) * sizes
    x[:, 3::40] /= 30
    weight += 5 * torch.randn(shape[1])
    rounded, exact = balanced(weight, sizes, torch.bfloat16, is_head=True), reference.Linear(weight, bias)(x)
    whole = cpu.Linear(rounded, bias)(x)
    assert (whole - exact).norm() < 0.04 * (x @ varying.T).norm()
    assert relative_error(whole, reference.Linear(rounded, bias)(x)).median() < 1e-4
    assert torch.equal(cpu.Linear(rounded, bias)(x[-4:]), whole[-4:])


def test_a_head_is_not_blurred_by_an_input_that_lies_along_its_mean_row():
    weight, varying = torch.randn(1000, 256), torch.randn(9, 256)
    weight += 3 * torch.randn(256)
    x, head = varying + 10 * weight.mean(0), cpu.Linear(balanced(weight, torch.ones(256), torch.float16, True), None)
    assert (head(x) - x @ weight.T).std() < 0.02 * (varying @ (weight - weight.mean(0)).T).std()
    assert torch.equal(cpu.record(lambda: head(x))(), head(x))


def test_small_rows_of_a_balanced_layer_are_as_exact_as_its_large_ones():
    weight, x = torch.randn(200, 256), torch.randn(100, 256)
    weight[100:] /= 1000
    ours = cpu.Linear(balanced(weight, torch.ones(256), torch.bfloat16), None)(x)
    assert relative_error(ours.T, weight @ x.T).max() < 0.02


@pytest.mark.parametrize("coarse", [False, True])
def test_an_integer_product_keeps_zeros_and_does_not_hide_nan_or_infinity(coarse):
    weight = random_quantized("int8", (20, 96), 96, False, False, torch.bfloat16, "cpu")
    weight = weight.dequantized().bfloat16()
    weight = balanced(weight, torch.ones(96), torch.bfloat16) if coarse else weight
    x = torch.zeros(3, 96)
    x[1, 70], x[2, 3] = torch.nan, torch.inf
    result = cpu.EXTRAS.projection(weight, None)(x)
    assert not result[0].any() and not result[1:].isfinite().any()


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("shape", [(1, 7), (3, 64), (300, 100)])
def test_norm_matches_its_twin(centered, shape):
    arguments = (torch.randn(shape[1]), torch.randn(shape[1]) if centered else None, 1e-5, centered)
    for delta in (None, torch.randn(shape)):
        ours = torch.randn(shape) + 3
        theirs = ours.clone()
        assert_close(cpu.Norm(*arguments)(delta, ours), reference.Norm(*arguments)(delta, theirs))
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu", "tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation_matches_its_twin_far_from_zero_too(kind, gated):
    x = torch.randn(200, 86) * 4
    x[0, :5] = torch.tensor([1e4, -1e4, 100, -100, torch.nan])
    assert_close(cpu.activate(x, kind, gated), reference.activate(x, kind, gated), equal_nan=True, atol=1e-5, rtol=1e-5)


def attend(ops, layer, qkv, chunks):
    """Runs two sequences in the given chunks, through scattered blocks of a cache that starts full of NaN."""
    attention, tables = ops.Attention(layer), torch.tensor([[7, 2, 5, 0], [1, 6, 3, 4]])

    def step(x, start):
        count = x.shape[1]
        positions = torch.arange(start, start + count)
        slots = tables[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        batch = Batch(slots.flatten(), positions.repeat(2), slots.flatten(), torch.arange(3) * count, tables)
        return attention(x.flatten(0, 1).clone(), batch).unflatten(0, (2, count))

    step(torch.full((2, 4 * BLOCK_SIZE, qkv.shape[2]), torch.nan), 0)
    return torch.cat([step(x, sum(chunks[:i])) for i, x in enumerate(qkv.split(chunks, dim=1))], dim=1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 3e-3)], ids=str)
@pytest.mark.parametrize(
    ("head_starts", "size", "rotated", "window", "extra"),
    [
        ((0, 3, 6), 64, 64, 128, None),
        ((0, 1, 4), 24, 6, 37, "head_norms"),
        ((0, 1), 80, 0, 1, None),
        ((0, 40), 8, 8, 64, None),
        ((0, 2, 3), 32, 32, 50, "soft_cap"),
        ((0, 2, 3), 32, 0, 128, "alibi"),
    ],
)
def test_attention_matches_its_twin_however_it_is_chunked(dtype, tolerance, head_starts, size, rotated, window, extra):
    angles = torch.randn(128, rotated // 2)
    layer = AttentionLayer(
        head_starts=head_starts,
        head_size=size,
        scale=size**-0.5,
        window=window,
        rope=torch.cat([angles.cos(), angles.sin()], dim=1),
        head_norms=torch.randn(2, size) if extra == "head_norms" else None,
        soft_cap=1.5 if extra == "soft_cap" else 0.0,
        alibi=torch.tensor([0.5, 0.1, 0.01]) if extra == "alibi" else None,
        eps=1e-6,
        blocks=8,
        dtype=dtype,
    )
    qkv = torch.randn(2, 101, (layer.heads + 2 * layer.kv_heads) * size)
    whole = attend(cpu, layer, qkv, [101])
    assert_close(whole, attend(reference, layer, qkv, [60, 1, 40]), atol=tolerance, rtol=0)
    for chunks in ([1] * 101, [31, 1, 1, 35, 33]):
        assert torch.equal(attend(cpu, layer, qkv, chunks), whole)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 3e-3)], ids=str)
@pytest.mark.parametrize("window", [1024, 200])
def test_attention_over_many_chunks_matches_its_twin_however_it_is_cut(dtype, tolerance, window):
    layer = AttentionLayer((0, 3, 5), 48, 0.14, window, torch.empty(1024, 0), None, 1e-6, 22, dtype)
    qkv, table = torch.randn(700, 432), torch.randperm(22)[None]
    qkv[:, 240:336] *= torch.linspace(0.2, 2, 700)[:, None]  # so that peaks keep rising

    def attend(ops, cuts):
        attention, results = ops.Attention(layer), []
        for positions in torch.arange(700).split(cuts):
            slots = table[0, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
            batch = Batch(positions, positions, slots, torch.tensor([0, len(positions)]), table)
            results.append(attention(qkv[positions], batch))
        return torch.cat(results)

    whole = attend(cpu, 700)
    assert_close(whole, attend(reference, 700), atol=tolerance, rtol=0)
    for cuts in (1, 5, 127):
        assert torch.equal(attend(cpu, cuts), whole)


@pytest.mark.parametrize("window", [512, 170, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sequences_that_share_blocks_get_what_each_gets_alone(dtype, window):
    layer = AttentionLayer((0, 3, 5), 24, 0.2, window, torch.empty(512, 0), None, 1e-6, 100, dtype)
    attention, fresh = cpu.Attention(layer), iter(range(5, 100))
    # Blocks in common, tokens before this step, and tokens in it.
    shapes = [(5, 165, 1), (5, 160, 1), (4, 200, 2), (5, 191, 3), (1, 40, 1), (0, 9, 1), (5, 180, 14), (5, 161, 1)] * 2
    tables = torch.tensor([[b if b < common else next(fresh) for b in range(7)] for common, _, _ in shapes])

    def step(qkv, sequences, spans):
        slots = [
            tables[s, p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for s, p in zip(sequences, spans, strict=True)
        ]
        starts, positions = torch.tensor([0, *map(len, spans)]).cumsum(0), torch.cat(spans)
        return attention(qkv.clone(), Batch(positions, positions, torch.cat(slots), starts, tables[sequences]))

    for number, (_, before, _) in enumerate(shapes):
        step(torch.randn(before, 216), [number], [torch.arange(before)])
    spans = [torch.arange(before, before + count) for _, before, count in shapes]
    inputs = [torch.randn(len(span), 216) for span in spans]
    alone = [step(qkv, [number], [spans[number]]) for number, qkv in enumerate(inputs)]
    assert torch.equal(step(torch.cat(inputs), list(range(len(shapes))), spans), torch.cat(alone))


def test_neighbours_with_a_common_prefix_share_a_task():
    tables = np.array([[0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 5, 6], [7, 8, 9, 10], [7, 11, 12, 13]])
    _, tasks = list_tasks.py_func(np.arange(6), np.full(5, 100), tables, 128, 12)
    assert tasks.tolist() == [[0, 3, 2], [3, 4, 0], [4, 5, 0]]


def test_a_tape_replays_kernels_and_torch_on_new_inputs():
    first = cpu.Linear(torch.randn(77, 96), None)
    second = cpu.Linear(random_quantized("int4", (96, 96), 32, True, True, torch.float16, "cpu"), None)
    x = torch.zeros(3, 96)

    def work():
        kept = hidden = second(x)
        for _ in range(3):
            hidden = cpu.activate(second(hidden), "tanh", False)
        hidden *= 3
        return first(hidden + kept)

    replay = cpu.record(work)
    for _ in range(2):
        x.normal_()
        assert torch.equal(replay(), work())


def test_threads_give_way_to_busy_neighbours_and_come_back_with_the_same_results(monkeypatch):
    most, projection, x = (
        numba.config.NUMBA_NUM_THREADS,
        cpu.EXTRAS.projection(torch.randn(99, 70).half(), None),
        torch.randn(9, 70),
    )
    # Seconds so far: on the clock, of idle cores, and of waiting for one.
    readings = iter(
        [(-9, 0, {"1": 0}), (-8, 0, {"1": 0.2}), (-7, 0, {"1": most + 0.2}), (-6, 0.3, {}), (-5, most + 0.3, {})]
    )
    assert cores._read().queued
    numba.set_num_threads(most)  # an earlier engine in this process may have given some up
    monkeypatch.setattr(cores, "_read", lambda: cores._Reading(*next(readings)))
    govern, expected = cores.Governor(), projection(x)
    for threads in (most, 1, 1, most):
        govern()
        assert numba.get_num_threads() == threads
        assert torch.equal(projection(x), expected)


@pytest.mark.parametrize("top", [0, 1, 20])
def test_log_probs_match_their_twin_and_never_list_padding(top):
    logits, tokens = torch.randn(5, 1003) * 5, torch.tensor([0, 999, 5, 6, 7])
    logits[:, 1001] = 30
    assert_close(cpu.log_probs(logits, 1000, tokens, top), reference.log_probs(logits, 1000, tokens, top))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma,+f16c", ""], ids=["avx2", "sse2"])
def test_narrower_processors_pass_too(features):
    if features and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this is no wider a processor")
    chosen = "(linear and float16 and not bfloat16) or (attention and bfloat16) or (quantized and 32-True)"
    chosen += " or coarse or (projection and 1100)"
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
