"""How far log probabilities are from those of transformers in float32: ours, and transformers' own at 16 bits."""

import argparse

import torch
import transformers
from torch import Tensor

from benchmarks.quantization import MODEL, PASSAGE_TOKENS, TEXT
from llm_python.contract.jobs import Job
from testbed.engine import LocalEngine

_PASSAGES = 4
_NATIVE_TOKENS = 128  # torch is slow at 16 bits


def _ours(model_id: str, passages: Tensor, quantize: str | None) -> Tensor:
    scored = LocalEngine(model_id, quantize=quantize).run([Job(ids, 1, score_prompt=True) for ids in passages.tolist()])
    return torch.tensor([[t.log_prob for t in tokens[:-1] if t.log_prob is not None] for tokens in scored])


@torch.inference_mode()
def _theirs(model_id: str, passages: Tensor, dtype: str) -> Tensor:
    logits: Tensor = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=dtype)(passages).logits
    return logits[:, :-1].float().log_softmax(-1).gather(2, passages[:, 1:, None])[..., 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[MODEL, "EleutherAI/pythia-160m"])
    print(f"| | 16 bits | `--quantize int8` | transformers at 16 bits, on the first {_NATIVE_TOKENS} |")
    print("| --- | --- | --- | --- |")
    for model_id in parser.parse_args().models:
        ids = transformers.AutoTokenizer.from_pretrained(model_id)(TEXT).input_ids
        passages = torch.tensor(ids[: _PASSAGES * PASSAGE_TOKENS]).view(_PASSAGES, -1)
        exact = _theirs(model_id, passages, "float32")
        losses = [exact - _ours(model_id, passages, quantize) for quantize in (None, "int8")]
        cells = [f"{loss.abs().mean():.4f}, {loss.mean().expm1():+.2%}" for loss in losses]
        native = exact[:1, : _NATIVE_TOKENS - 1] - _theirs(model_id, passages[:1, :_NATIVE_TOKENS], "auto")
        print(f"| {model_id.partition('/')[2]} | {' | '.join(cells)} | {native.abs().mean():.4f} |", flush=True)


if __name__ == "__main__":
    main()
