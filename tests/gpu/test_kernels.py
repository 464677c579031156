"""Each kernel against its twin, which runs on the CPU in float32."""

import dataclasses
from itertools import accumulate, product

import pytest
import torch
from torch.testing import assert_close

from bulkhead_kernels import cuda, reference
from bulkhead_kernels.cuda import exact, fp8
from bulkhead_kernels.cuda.card import current_card
from bulkhead_kernels.ops import BLOCK_SIZE, AttentionLayer, Batch, Draw
from bulkhead_kernels.quantized import random_quantized

ON_GPU = torch.cuda.is_available()
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
HALVES = [torch.float16, torch.bfloat16][: 1 + ON_GPU]  # the interpreter cannot compute in bfloat16
dtypes = pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
halves = pytest.mark.parametrize("dtype", HALVES, ids=str)


def to(device, value):
    if dataclasses.is_dataclass(value):
        return type(value)(*(to(device, getattr(value, field.name)) for field in dataclasses.fields(value)))
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value


def assert_near(ours, twin, tolerance=None):
    assert_close(ours.float().cpu(), twin, rtol=0, atol=(tolerance or TOLERANCES[ours.dtype]) * float(twin.abs().max()))


@dtypes
@pytest.mark.parametrize(("rows", "width", "centered"), [(1, 7, True), (3, 64, False), (5, 1100, True), (2, 99, False)])
def test_norm(device, dtype, rows, width, centered):
    weight, bias = torch.randn(width), torch.randn(width) if centered else None
    norm = cuda.Norm(to(device, weight), to(device, bias), 1e-5, centered)
    for delta in (None, torch.randn(rows, width).to(dtype)):
        theirs = (torch.randn(rows, width) + 3).to(dtype)
        ours = to(device, theirs)
        assert_near(norm(to(device, delta), ours), reference.Norm(weight, bias, 1e-5, centered)(delta, theirs).float())
        assert torch.equal(ours.cpu(), theirs)


@dtypes
@pytest.mark.parametrize(
    ("kind", "gated"), [("silu", True), ("gelu", False), ("gelu_tanh", True), ("relu", False), ("tanh", False)]
)
def test_activation_near_and_far_from_zero(device, dtype, kind, gated):
    x = (torch.randn(3, 2 * 1031) * 4).to(dtype)
    x[0, :7] = torch.tensor([1e3, -1e3, 100, -100, 1e-3, -0.09, torch.nan])
    ours, twin = cuda.activate(to(device, x), kind, gated), reference.activate(x.float(), kind, gated)
    assert_close(ours.float().cpu(), twin, equal_nan=True, atol=2e-5, rtol=TOLERANCES[dtype])


def attention_layer(head_starts, size, rotated, window, dtype, normed=False, soft_cap=0.0, alibi=False):
    angles = torch.randn(1024, rotated // 2)
    rope, norms = torch.cat([angles.cos(), angles.sin()], dim=1), torch.randn(2, size) if normed else None
    slopes = torch.rand(head_starts[-1]) / 8 if alibi else None
    return AttentionLayer(head_starts, size, size**-0.5, window, rope, norms, 1e-6, 40, dtype, soft_cap, slopes)


def attend(ops, device, layer, inputs, steps):
    """Each step takes so many rows of each input. The blocks are scattered, in a cache that starts full of NaN."""
    attention = ops.Attention(to(device, layer))
    attention.keys.fill_(torch.nan)
    attention.values.fill_(torch.nan)
    needed = [-(-len(x) // BLOCK_SIZE) for x in inputs]
    blocks = torch.arange(sum(needed)) * 7 % layer.blocks
    tables = torch.nn.utils.rnn.pad_sequence(blocks.split(needed), batch_first=True)
    outputs, done = [[] for _ in inputs], [0] * len(inputs)
    for counts in steps:
        present = [s for s, count in enumerate(counts) if count or ops is not reference]
        spans = [torch.arange(done[s], done[s] + counts[s]) for s in present]
        slots = [tables[s, p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for s, p in zip(present, spans, strict=True)]
        starts = torch.tensor([0, *accumulate(map(len, spans))])
        batch = Batch(torch.cat(spans), torch.cat(spans), torch.cat(slots), starts, tables[present])
        qkv = torch.cat([inputs[s][span] for s, span in zip(present, spans, strict=True)])
        out = attention(to(device, qkv.float() if ops is reference else qkv), to(device, batch))
        for s, part in zip(present, out.split(list(map(len, spans))), strict=True):
            outputs[s].append(part)
            done[s] += len(part)
    return torch.cat([part for parts in outputs for part in parts])


def attention_inputs(layer, lengths):
    return [torch.randn(n, (layer.heads + 2 * layer.kv_heads) * layer.head_size).to(layer.dtype) for n in lengths]


@pytest.mark.parametrize("ops", [cuda, exact], ids=["fast", "exact"])
@pytest.mark.parametrize(
    "layer",
    [
        ((0, 3, 6), 64, 64, 1024, HALVES[-1]),
        ((0, 1, 4), 24, 6, 37, torch.float32, True),
        ((0, 1), 80, 0, 1, torch.float16),
        ((0, 2), 256, 256, 70, HALVES[-1], True, 1.5),
        ((0, 18), 8, 0, 1024, torch.float32, False, 0.0, True),
    ],
    ids=["grouped", "uneven groups, a window and norms", "no RoPE", "soft cap", "ALiBi on one KV head"],
)
def test_attention_with_prefills_decodes_and_empty_sequences_in_one_step(device, ops, layer):
    layer = attention_layer(*layer)
    inputs = attention_inputs(layer, [70, 4, 35])
    steps = [(66, 0, 31), (1, 1, 1), (0, 2, 1), (2, 1, 0), (1, 0, 2)]
    assert_near(attend(ops, device, layer, inputs, steps), attend(reference, "cpu", layer, inputs, steps))


@pytest.mark.parametrize(("window", "lanes"), [(1024, 2), (300, 8)])
def test_a_long_context_is_split_and_the_exact_result_does_not_depend_on_the_steps(device, monkeypatch, window, lanes):
    monkeypatch.setattr("bulkhead_kernels.cuda.attention._EXACT_LANES", lanes)
    layer = attention_layer((0, 1), 16, 16, window, HALVES[-1])
    inputs = attention_inputs(layer, [563, 9])
    whole, pieces = [(563, 9)], [(255, 1), (1, 7), (1, 0), (303, 0), (1, 0), (2, 1)]
    twin, at_once = attend(reference, "cpu", layer, inputs, whole), attend(exact, device, layer, inputs, whole)
    assert_near(attend(cuda, device, layer, inputs, pieces), twin)
    assert_near(at_once, twin)
    assert torch.equal(attend(exact, device, layer, inputs, pieces), at_once)


def test_attention_finds_its_sequence_among_hundreds(device):
    layer = attention_layer((0, 2), 16, 16, 1024, torch.float16)
    counts = [3 * (s in (0, 255, 256, 299)) for s in range(300)]
    inputs = attention_inputs(layer, counts)
    assert_near(attend(cuda, device, layer, inputs, [counts]), attend(reference, "cpu", layer, inputs, [counts]))


def test_attention_reaches_past_two_billion_elements_of_cache(device):
    """The caches are only reserved: on a CPU, pages that are never touched take no memory."""
    small = attention_layer((0, 2), 128, 128, 1024, torch.float16)
    large = dataclasses.replace(small, blocks=2**31 // (BLOCK_SIZE * 128) + 2)
    (qkv,), positions, outputs = attention_inputs(small, [5]), torch.arange(5), []
    for layer in (small, large):
        last = torch.tensor([[layer.blocks - 1]])
        batch = Batch(positions, positions, last[0] * BLOCK_SIZE + positions, torch.tensor([0, 5]), last)
        outputs.append(cuda.Attention(to(device, layer))(to(device, qkv), to(device, batch)))
    assert torch.equal(*outputs)


@dtypes
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (77, 33), (130, 300)])
def test_plain_products(device, dtype, outputs, inputs):
    weight, bias, x = (torch.randn(shape).to(dtype) for shape in ((outputs, inputs), (outputs,), (131, inputs)))
    for ops, rows in product((cuda, exact), (1, 17, 131)):
        linear = ops.Linear(to(device, weight), to(device, bias))
        assert_near(linear(to(device, x[:rows])), reference.Linear(weight, bias)(x[:rows].float()))
    ids = torch.tensor([outputs - 1, 0])
    assert torch.equal(linear.rows(to(device, ids)).cpu(), weight[ids])


LAYOUTS = {
    "int8": ("int8", 1040, 1040, False, False),
    "int8 with one zero point a row": ("int8", 48, 48, True, False),
    "int8 in groups": ("int8", 192, 96, True, False),
    "int4": ("int4", 80, 80, False, False),
    "int4 in groups, in act-order": ("int4", 1024, 128, True, True),
    "int4 in the smallest groups": ("int4", 144, 48, False, False),
    "fp8": ("fp8", 1040, 1040, False, False),
    "fp8 in groups": ("fp8", 256, 128, False, False),
}


@halves
@pytest.mark.parametrize(
    ("layout", "fp8_arithmetic"), [*((layout, False) for layout in LAYOUTS), ("fp8", True), ("fp8 in groups", True)]
)
def test_quantised_products(device, monkeypatch, dtype, layout, fp8_arithmetic):
    if fp8_arithmetic and ON_GPU and not current_card().has_fp8:
        pytest.skip("this card has no FP8 arithmetic")
    monkeypatch.setattr(type(current_card()), "has_fp8", fp8_arithmetic)
    kind, columns, *rest = LAYOUTS[layout]
    weight, bias = random_quantized(kind, (71, columns), *rest, dtype, "cpu"), torch.randn(71).to(dtype)
    linear, twin = cuda.Linear(to(device, weight), to(device, bias)), reference.Linear(weight, bias)
    for rows in (1, 17, 131):
        x = torch.randn(rows, columns).to(dtype)
        given = x.float()
        if linear.rounds_activations(rows):
            scales = given.abs().amax(1, keepdim=True) / 448
            given = (given / scales).to(torch.float8_e4m3fn).float() * scales
        # A card's division is not exact, so there a tie may round to the other FP8 value.
        assert_near(linear(to(device, x)), twin(given), 2e-2 if ON_GPU and linear.rounds_activations(rows) else None)
    assert linear.rounds_activations(131) == (layout == "fp8" and fp8_arithmetic)


@pytest.mark.parametrize("layout", ["plain", "int8", "int4 in groups, in act-order", "fp8"])
def test_an_exact_product_does_not_depend_on_the_batch(device, layout):
    kind, columns, *rest = LAYOUTS.get(layout, ("plain", 1040))
    dtype = HALVES[-1]
    weight = random_quantized(kind, (71, columns), *rest, dtype, device) if rest else torch.randn(71, columns).to(dtype)
    linear, x = exact.Linear(to(device, weight), None), torch.randn(131, columns).to(device, dtype)
    whole = linear(x)
    for rows in (1, 16, 17, 65):
        assert torch.equal(linear(x[-rows:]), whole[-rows:])


def test_a_product_covers_more_rows_than_one_band_of_tiles(device):
    weight, x = torch.randn(5, 16).half(), torch.randn(1100, 16).half()
    assert_near(exact.Linear(to(device, weight), None)(to(device, x)), x.float() @ weight.float().T)


def test_rounding_to_fp8_keeps_zeros_and_does_not_hide_nan(device):
    if ON_GPU and not current_card().has_fp8:
        pytest.skip("this card has no FP8 arithmetic")
    x = torch.randn(3, 4100).half()
    x[1], x[2, 4099] = 0, torch.nan
    codes, scales = fp8.round_rows(to(device, x))
    restored = (codes.float() * scales[:, None]).cpu()
    assert_close(restored[:2], x[:2].float(), rtol=2**-4, atol=1e-4)
    assert not restored[2].isfinite().any()


def draws(filters):
    columns = [torch.tensor(column) for column in zip(*filters, strict=True)]
    return Draw(*columns, torch.randint(-(2**63), 2**63 - 1, (len(filters),)))


@pytest.mark.parametrize(("vocabulary", "repeats"), [(3, 1), (301, 2), (4500, 1), *[(128256, 4)] * ON_GPU])
def test_every_mix_of_filters_draws_the_token_of_the_twin(device, vocabulary, repeats):
    filters = list(product((0.6, 1.7), (0, 2, 40), (1.0, 0.3), (0.0, 0.1), (1.0, 0.4))) * repeats
    filters += [(0.0, 5, 0.5, 0.0, 0.5), (0.7, 100, 0.95, 0.0, 0.999), (1.0, 2**31 - 1, 1.0, 1.0, 1.0)]
    logits, draw = torch.randn(len(filters), vocabulary + 3) * 3, draws(filters)
    logits[:, vocabulary:], logits[::5, 1] = 50, -torch.inf
    ours = cuda.sample(to(device, logits), vocabulary, to(device, draw))
    assert ours.tolist() == reference.sample(logits, vocabulary, draw).tolist()


def test_ties_tiny_values_and_rows_with_no_valid_token(device):
    tied = [(1.0, 1, 1.0, 0.0, 1.0), (1.0, 0, 0.1, 0.0, 1.0), (1.0, 0, 1.0, 0.0, 0.1), (1.0, 0, 1.0, 1.0, 1.0)]
    tiny = [(1e-8, 0, 1.0, 0.0, 1.0), (1e-40, 0, 1.0, 0.0, 1.0), (1.0, 0, 1e-50, 0.0, 1.0), (1.0, 30, 0.9, 0.0, 1e-50)]
    logits = torch.cat([torch.tensor([[5.0, 0, 5, -1, 5]]).repeat(24, 1), torch.randn(8, 5) * 30])
    logits[28, 4], logits[29, 0], logits[30], logits[31, :4] = torch.nan, torch.inf, -torch.inf, -torch.inf
    draw = draws(tied * 6 + tiny * 2)
    ours = cuda.sample(to(device, logits), 5, to(device, draw)).tolist()
    assert ours == reference.sample(logits, 5, draw).tolist()
    assert set(ours[:24]) == {0, 2, 4}
    assert ours[28:] == [-1, -1, -1, 4]


@pytest.mark.parametrize(("width", "top"), [(1003, 0), (1003, 20), (4500, 1)])
def test_log_probs_never_list_padding(device, width, top):
    logits, tokens = torch.randn(3, width) * 5, torch.tensor([0, width - 4, 5])
    logits[:, -2] = 30
    ours = cuda.log_probs(to(device, logits), width - 3, to(device, tokens), top)
    assert_close([part.cpu() for part in ours], list(reference.log_probs(logits, width - 3, tokens, top)))


def test_log_probs_list_ties_by_id_and_only_real_ids_for_nan(device):
    logits = torch.tensor([[1.0, 2, -torch.inf, 2, -torch.inf], [torch.nan] * 5], device=device)
    _, ids, _ = cuda.log_probs(logits, 5, torch.tensor([0, 0], device=device), 5)
    assert ids.tolist() == [[1, 3, 0, 2, 4], [0, 1, 2, 3, 4]]


def test_every_op_takes_a_batch_of_no_rows(device):
    x, none = torch.empty(0, 48, device=device), torch.empty(0, dtype=torch.int64, device=device)
    ones = torch.ones(48, 48, device=device)
    attention = cuda.Attention(to(device, attention_layer((0, 1), 16, 16, 9, torch.float32)))
    assert attention(x, Batch(none, none, none, none.new_zeros(1), none.view(0, 1))).shape == (0, 16)
    assert exact.Linear(ones, None)(cuda.Norm(ones[0], None, 1e-5, False)(x, x)).shape == (0, 48)
    assert cuda.activate(x, "silu", True).shape == (0, 24)
    tokens = cuda.sample(x, 48, Draw(x[:, 0], none, x[:, 0], x[:, 0], x[:, 0], none))
    assert cuda.log_probs(x, 48, tokens, 2)[1].shape == (0, 2)


@pytest.mark.skipif(ON_GPU, reason="checks the interpreter's guard")
def test_the_guard_notices_a_block_outside_the_cache():
    layer = attention_layer((0, 1), 16, 16, 9, torch.float32)
    zero, far = torch.tensor([0]), torch.tensor([[2**30]])
    with pytest.raises(Exception, match="outside its tensors"):
        cuda.Attention(layer)(torch.randn(1, 48), Batch(zero, zero, zero, torch.tensor([0, 1]), far))
