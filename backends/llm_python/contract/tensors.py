"""The inputs and outputs of the three steps, as name: (datatype, dimensions after the batch axis)."""

from llm_python.contract.options import tensor_inputs

Tensors = dict[str, tuple[str, list[int]]]

ENSEMBLE_INPUTS: Tensors = {
    "text_input": ("STRING", [1]),
    "sampling_parameters": ("STRING", [1]),
    **{name: (tensor.datatype, [-1 if tensor.is_list else 1]) for name, tensor in tensor_inputs().items()},
}

LLM_INPUTS: Tensors = {
    "input_ids": ("INT32", [-1]),
    "input_lengths": ("INT32", [1]),
    "sampling_parameters": ("STRING", [1]),
    "ticket": ("STRING", [1]),
}

TOKEN_OUTPUTS: Tensors = {
    "finish_reason": ("STRING", [-1]),
    "output_ids": ("INT32", [-1]),
    "output_log_probs": ("FP32", [-1]),
    "cum_log_probs": ("FP32", [1]),
    "batch_index": ("INT32", [1]),
    "sequence_index": ("INT32", [1]),
    "num_input_tokens": ("INT32", [1]),
    "num_output_tokens": ("INT32", [1]),
    "details": ("STRING", [-1]),
}

CHUNK: Tensors = {"chunk": ("UINT8", [-1])}
LLM_OUTPUTS: Tensors = TOKEN_OUTPUTS | CHUNK
ENSEMBLE_OUTPUTS: Tensors = {"text_output": ("STRING", [-1]), **TOKEN_OUTPUTS}
REQUIRED = ("text_input", "input_ids", "chunk")
