"""Usage: python with_gptqmodel.py SOURCE TARGET SCHEME..."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from gptqmodel import BACKEND, GPTQModel
from gptqmodel.nn_modules.qlinear import BaseQuantLinear
from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear, dequantize_fp8
from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear, dequantize_gemm
from gptqmodel.quantization import config
from safetensors.torch import load_file, save_file

SCHEMES: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "gptq8": (config.GPTQConfig, BACKEND.TORCH, {"bits": 8, "group_size": 64, "desc_act": False}),
    "gptq4": (config.GPTQConfig, BACKEND.TORCH, {"bits": 4, "group_size": 64, "desc_act": True, "sym": False}),
    "gptq_v2_mixed": (
        config.GPTQConfig,
        BACKEND.TORCH,
        {
            "bits": 4,
            "group_size": 32,
            "sym": False,
            "format": "gptq_v2",
            "dynamic": {r"+:.*v_proj": {"bits": 8}, r"-:.*up_proj": {}},
        },
    ),
    "awq4": (config.AWQConfig, BACKEND.TORCH_AWQ, {"bits": 4, "group_size": 64, "sym": False}),
    "fp8_rows": (config.FP8Config, BACKEND.FP8_TORCH, {}),
}


def calibration(source: str) -> list[dict[str, list[int]]]:
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(source)(text).input_ids[:2048]
    return [{"input_ids": ids[i : i + 256], "attention_mask": [1] * 256} for i in range(0, len(ids), 256)]


def weight_of(layer: Any, stored_scales: Any) -> Any:
    """[in, out], in float32. An identity matrix gives that only for GPTQ: the other layers round to 16 bits."""
    if isinstance(layer, AwqTorchLinear):
        return dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), layer.bits, layer.group_size)
    if isinstance(layer, TorchFP8Linear):
        return dequantize_fp8(layer.weight, scale_inv=stored_scales, axis=0, target_dtype=torch.float32).T
    return layer.float()(torch.eye(layer.in_features))


def read_back(model: Any, folder: str) -> dict[str, torch.Tensor]:
    tensors = {name: tensor.float() for name, tensor in model.state_dict().items() if name.endswith(".weight")}
    stored = load_file(f"{folder}/model.safetensors")  # loading rounds FP8's scales to the model's dtype
    for name, layer in model.named_modules():
        if isinstance(layer, BaseQuantLinear):
            tensors[f"{name}.weight"] = weight_of(layer, stored.get(f"{name}.weight_scale_inv")).T
    return {name: tensor.contiguous().clone() for name, tensor in tensors.items()}


if __name__ == "__main__":
    source, target, *schemes = sys.argv[1:]
    for scheme in schemes:
        kind, backend, values = SCHEMES[scheme]
        folder = f"{target}/{scheme}"
        torch.manual_seed(0)
        model = GPTQModel.load(source, kind(**values, offload_to_disk=False), device="cpu", dtype=torch.float16)
        model.quantize(calibration(source), backend=backend)
        model.save(folder)
        loaded = GPTQModel.load(folder, backend=backend, device="cpu", dtype=torch.float16)
        with torch.inference_mode():
            save_file(read_back(loaded.model, folder), f"{folder}.safetensors")
