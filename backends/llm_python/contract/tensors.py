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
    "image": ("STRING", [-1]),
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

# The second ensemble runs the same three steps. They know its tensors by a prefix, but INPUT_0 is their text_input.
FASTERTRANSFORMER_PREFIX = "fastertransformer_"
FASTERTRANSFORMER_INPUTS: Tensors = {
    name: (datatype, [1])
    for datatype, names in {
        "STRING": ("INPUT_0", "INPUT_2", "INPUT_3"),
        "UINT32": ("INPUT_1", "runtime_top_k", "beam_width", "start_id", "end_id"),
        "FP32": ("runtime_top_p", "temperature", "len_penalty", "repetition_penalty", "beam_search_diversity_rate"),
        "UINT64": ("random_seed",),
        "BOOL": ("is_return_log_probs",),
    }.items()
    for name in names
}
FASTERTRANSFORMER_OUTPUTS: Tensors = {
    "OUTPUT_0": ("STRING", [-1]),
    "sequence_length": ("UINT32", [-1]),
    "cum_log_probs": ("FP32", [-1]),
    "output_log_probs": ("FP32", [-1, -1]),
}

REQUIRED = ("text_input", "input_ids", "chunk", "INPUT_0", "INPUT_1", "INPUT_2", "INPUT_3")
