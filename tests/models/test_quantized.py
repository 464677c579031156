"""Quantised checkpoints from their own tools, against those tools' own dequantisation."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from llm_python.contract.errors import SetupError
from llm_python.contract.jobs import Job, Sampling
from llm_python.models.architecture import read_architecture
from llm_python.models.checkpoint import Checkpoint
from llm_python.models.coded import Coded
from llm_python.models.formats import read_coded
from llm_python.models.resolve import resolve
from testbed.agreement import PROMPTS, worst
from testbed.engine import LocalEngine, engine
from testbed.quantizers import SCHEMES, dequantized

pytestmark = pytest.mark.timeout(1800)  # the first test of each tool installs it

EVERY_SCHEME = pytest.mark.parametrize("scheme", [scheme for schemes in SCHEMES.values() for scheme in schemes])
JOBS = [Job(prompt, 8, Sampling(log_probs=True)) for prompt in PROMPTS]


@EVERY_SCHEME
def test_every_weight_is_what_the_tool_reads(quantized, scheme):
    model = read_architecture(str(resolve(str(quantized(scheme)), None, False)))
    read = functools.partial(read_coded, Checkpoint(model), model.quantization, device=torch.device("cpu"))
    compared = 0
    for name, theirs in load_file(quantized(scheme).with_suffix(".safetensors")).items():
        if name.endswith("proj.weight") and (ours := read(name[len("model.") : -len(".weight")], theirs.shape)):
            torch.testing.assert_close(ours.dense(), theirs, atol=0, rtol=3e-7)
            compared += 1
    assert compared == (12 if scheme == "gptq_v2_mixed" else 14)


@pytest.mark.parametrize("ranks", [1, 2])
@EVERY_SCHEME
def test_the_model_agrees_with_the_tools_dequantisation(quantized, scheme, ranks):
    with engine(quantized(scheme), ranks, dtype="float32", max_batch_prefill_tokens=50) as runner:
        assert worst(runner, dequantized(quantized(scheme))) < 1e-3


@EVERY_SCHEME
def test_it_stays_as_small_as_on_disk_and_is_told_from_the_unquantised_model(quantized, scheme):
    runner = LocalEngine(quantized(scheme))
    assert runner.runner.decoder.weight_bytes < 1.15 * (quantized(scheme) / "model.safetensors").stat().st_size
    assert worst(runner, quantized(scheme).with_name("source")) > 0.01


@pytest.mark.parametrize("scheme", ["gptq8", "gptq4"])
def test_in_sixteen_bits_it_is_about_as_close_as_an_unquantised_model(quantized, scheme):
    dense = dequantized(quantized(scheme))
    ours, unquantised = (worst(LocalEngine(folder, dtype="float16"), dense) for folder in (quantized(scheme), dense))
    assert ours < 2 * unquantised < 0.02


def test_ranks_that_cut_through_act_orders_groups_agree(quantized):
    with engine(quantized("gptq4"), 3, dtype="float32") as runner:
        assert worst(runner, dequantized(quantized("gptq4"))) < 1e-3


@pytest.mark.parametrize("scheme", ["gptq4", "W8A8", "fp8_blocks"])
def test_the_reference_ops_agree_and_the_kernels_give_the_same_answer_in_any_batch(quantized, scheme):
    folder = quantized(scheme)
    assert worst(LocalEngine(folder, dtype="float32", disable_custom_kernels=True), dequantized(folder)) < 1e-4
    alone = LocalEngine(folder, dtype="float16", no_prefix_caching=True)
    assert LocalEngine(folder, dtype="float16", max_batch_prefill_tokens=7).run(JOBS) == [
        alone.run([job])[0] for job in JOBS
    ]


def test_an_early_gptq_checkpoint_with_zero_biases_and_its_config_apart_loads(quantized, tmp_path):
    folder = shutil.copytree(quantized("gptq8"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    apart = {"bits": 8, "group_size": 64, "desc_act": False, "model_file_base_name": "gptq_model-8bit-64g"}
    (folder / "quantize_config.json").write_text(json.dumps(apart))
    tensors = load_file(quantized("gptq8") / "model.safetensors")
    tensors |= {
        name.replace("scales", "bias"): torch.zeros_like(t[0]) for name, t in tensors.items() if "scales" in name
    }
    save_file(tensors, folder / "gptq_model-8bit-64g.safetensors")
    (folder / "model.safetensors").unlink()
    assert LocalEngine(folder).run(JOBS) == LocalEngine(quantized("gptq8")).run(JOBS)


@pytest.mark.parametrize(
    ("part", "damage", "cause"),
    [
        ("g_idx", lambda tensor: tensor + 1, "g_idx names groups outside 0 to 3"),
        ("qweight", lambda tensor: tensor[1:], r"qweight is int32 \[31, 256\], but should be int32 \[32, 256\]"),
    ],
)
def test_a_damaged_layer_is_named(quantized, tmp_path, part, damage, cause):
    folder = shutil.copytree(quantized("gptq4"), tmp_path / "model")
    tensors, name = load_file(quantized("gptq4") / "model.safetensors"), f"model.layers.1.self_attn.o_proj.{part}"
    save_file(tensors | {name: damage(tensors[name])}, folder / "model.safetensors")
    with pytest.raises(SetupError, match=cause):
        LocalEngine(folder)


def test_a_quantised_checkpoint_is_not_quantised_again(quantized):
    with pytest.raises(SetupError, match=r"quantize is int8, but the checkpoint is quantised already \(gptq\)"):
        LocalEngine(quantized("gptq8"), quantize="int8")


@pytest.mark.parametrize(("family", "ranks"), [("llama", 2), ("gpt2", 1), ("gptj", 1)])
@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_quantize_equals_a_model_whose_weights_torch_rounded(tiny, tmp_path, kind, family, ranks):
    def rounded(weight):
        scales = weight.abs().amax(1, keepdim=True) / (127 if kind == "int8" else 448)
        return (
            (weight / scales).round() if kind == "int8" else (weight / scales).to(torch.float8_e4m3fn)
        ).float() * scales

    folder = shutil.copytree(tiny(family), tmp_path / "rounded")
    tensors = load_file(tiny(family) / "model.safetensors")
    if family == "gpt2":  # its head is rounded, and its embedding is not
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    for name, weight in tensors.items():
        if weight.dim() == 2 and ("attn" in name or "mlp" in name or (kind == "int8" and "lm_head" in name)):
            tensors[name] = rounded(weight.T).T.contiguous() if ".c_" in name else rounded(weight)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with engine(tiny(family), ranks, quantize=kind) as runner:
        assert worst(runner, folder) < 1e-3


@pytest.mark.parametrize(("family", "ranks"), [("llama", 2), ("gpt2", 1), ("gptj", 1), ("gemma2", 1)])
def test_int8_with_activations_in_bytes_errs_about_as_much_as_its_weights_alone(tiny, family, ranks):
    with engine(tiny(family), ranks, quantize="int8", dtype="float16") as runner:
        in_bytes = worst(runner, tiny(family))
    assert in_bytes < 2.5 * worst(LocalEngine(tiny(family), quantize="int8"), tiny(family))


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize("counts", [[128, 128, 64], [5], [60, 71, 0, 1], [48, 48]], ids=str)
def test_any_groups_are_packed_without_changing_the_matrix(kind, counts):
    torch.manual_seed(0)
    groups = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))]
    codes, zeros = (torch.randint(16, (9, n), dtype=torch.uint8) for n in (len(groups), len(counts)))
    coded = Coded(kind, codes, torch.rand(9, len(counts)), zeros, groups)
    packed = coded.packed(torch.float32)
    assert packed.group_size % 16 == 0
    assert torch.equal(torch.zeros(codes.shape).index_add(1, packed.order, packed.dequantized()), coded.dense())
