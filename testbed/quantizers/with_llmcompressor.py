"""Usage: python with_llmcompressor.py SOURCE TARGET SCHEME...

Schemes in capitals are llmcompressor's own. The others are AutoRound's, with no calibration. Nothing here reads AWQ
back, so `awq4_nearest` leaves no tensors beside its folder.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from auto_round import AutoRound
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import save_file

_load: Any = transformers.AutoModelForCausalLM.from_pretrained


def compressed_tensors(source: str, folder: Path, scheme: str) -> Any:
    model, calibration = _load(source), {}
    if scheme == "FP8":  # its activations have fixed scales
        rows = torch.randint(3, model.config.vocab_size, (4, 32)).tolist()
        calibration = {"dataset": Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * 32] * 4})}
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe, **calibration)
    model.save_pretrained(folder, save_compressed=True)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return _load(folder, quantization_config=transformers.CompressedTensorsConfig(run_compressed=False))


def auto_round(source: str, folder: Path, container: str, **scheme: Any) -> None:
    quantizer = AutoRound(source, iters=0, disable_opt_rtn=True, device_map="cpu", **scheme)
    quantizer.quantize_and_save(f"{folder}-draft", format=container)
    shutil.move(next(Path(f"{folder}-draft").rglob("config.json")).parent, folder)


def fp8_in_blocks(source: str, folder: Path) -> Any:
    auto_round(source, folder, "fp8", scheme="FP8_BLOCK")
    return _load(folder, dtype=torch.float32, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))


if __name__ == "__main__":
    source, target, *schemes = sys.argv[1:]
    names = _load(source).state_dict().keys()
    for scheme in schemes:
        torch.manual_seed(0)
        folder = Path(target, scheme)
        if scheme == "awq4_nearest":
            auto_round(source, folder, "auto_awq", scheme="W4A16", group_size=64, sym=False)
            continue
        model = compressed_tensors(source, folder, scheme) if scheme.isupper() else fp8_in_blocks(source, folder)
        state = model.state_dict()
        save_file({name: state[name].float().contiguous().clone() for name in names}, f"{folder}.safetensors")
