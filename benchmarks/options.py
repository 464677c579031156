"""What each option adds to a generated token, over gRPC. Prompts are cached and drafts off, so only decoding counts."""

import argparse
import asyncio
import random
import statistics

from benchmarks.contenders import Contender, over_grpc, rate
from bulkhead.bench.workloads import Body, passage
from testbed.server import Server

_TOKENS = 32
_OPTIONS: dict[str, Body] = {
    "temperature": {"temperature": 0.8},
    "top_k": {"temperature": 0.8, "top_k": 40},
    "top_p": {"temperature": 0.8, "top_p": 0.95},
    "min_p": {"temperature": 0.8, "min_p": 0.05},
    "typical_p": {"temperature": 0.8, "typical_p": 0.9},
    "the three penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2},
    "300 logit biases": {"logit_bias": {str(token): -1.0 for token in range(1000, 1300)}},
    "256 bad words": {"bad_words": [f"word {number}" for number in range(256)]},
    "256 stop strings": {"stop": [f"<stop {number}>" for number in range(256)]},
    "log probabilities": {"return_log_probs": True},
    "20 alternatives": {"top_logprobs": 20},
    "watermark": {"watermark": True},
}


async def _cost(run: Contender, bodies: list[Body], options: Body, runs: int) -> str:
    changed = [body | options for body in bodies]
    ratios = [await rate(run, bodies) / await rate(run, changed) for _ in range(runs)]
    return f"{statistics.median(ratios) - 1:+.0%}"


async def _compare(server: Server, streams: list[int], runs: int) -> None:
    chance = random.Random(0)
    async with over_grpc(server.url, {"ignore_eos": True}) as run:
        prompts = (passage(130, chance) for _ in range(max(streams)))
        bodies = [
            {"prompt": prompt, "truncate": 97, "max_tokens": _TOKENS} for prompt in prompts
        ]  # three blocks and one
        await rate(run, bodies)
        print("| Over greedy decoding |", *(f"{count} at once |" for count in streams))
        for name, options in _OPTIONS.items():
            print(
                f"| {name} |",
                *[f"{await _cost(run, bodies[:count], options, runs)} |" for count in streams],
                flush=True,
            )

    async with over_grpc(server.url) as run:

        async def uncached(bodies: list[Body]) -> int:
            return await run([body | {"cache_salt": str(chance.random())} for body in bodies])

        prompt = [{"prompt": passage(500, chance), "max_tokens": 1}]
        print(
            "Prompt log probabilities, over a prefill:", await _cost(uncached, prompt, {"prompt_logprobs": True}, runs)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `bulkhead serve`.")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--runs", type=int, default=5, help="pairs, without and with the option")
    arguments, flags = parser.parse_known_args()
    with Server("--speculate=0", *flags) as server:
        asyncio.run(_compare(server, arguments.streams, arguments.runs))


if __name__ == "__main__":
    main()
