"""Runs in OpenVINO GenAI's own environment: reads lists of requests as JSON lines, and prints the tokens generated.

Usage: python openvino_pipeline.py MODEL [lookup]
"""

import importlib
import json
import sys
from typing import Any


def main(model: str, lookup: str = "") -> None:
    genai: Any = importlib.import_module("openvino_genai")
    scheduling = genai.SchedulerConfig()
    scheduling.cache_size, scheduling.enable_prefix_caching, scheduling.max_num_batched_tokens = 1, True, 512
    pipeline = genai.ContinuousBatchingPipeline(model, scheduling, "CPU", {"prompt_lookup": True} if lookup else {})
    tokenizer = pipeline.get_tokenizer()
    for bodies in map(json.loads, sys.stdin):
        configs = []
        for body in bodies:
            options = {"max_new_tokens": body["max_tokens"], "ignore_eos": True}
            if body["temperature"]:
                options |= {"do_sample": True, **{name: body[name] for name in ("temperature", "top_p", "top_k")}}
            if lookup:
                options |= {"num_assistant_tokens": 8, "max_ngram_size": 3}
            configs.append(genai.GenerationConfig(**options))
        results = pipeline.generate([tokenizer.encode(body["prompt"]).input_ids for body in bodies], configs)
        print(sum(len(result.m_generation_ids[0]) for result in results), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
