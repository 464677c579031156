"""perf_analyzer against a server with its prefix cache off, at a fixed output length, so that nothing flatters it."""

import argparse
import random

from bulkhead.bench.workloads import passage
from testbed.perf_analyzer import run_perf_analyzer
from testbed.server import Server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `bulkhead serve`.")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=130)
    parser.add_argument("--new-tokens", type=int, default=128)
    arguments, flags = parser.parse_known_args()
    prompts = [passage(arguments.prompt_tokens, random.Random(seed)) for seed in range(arguments.requests)]
    load = [f"--concurrency-range={arguments.concurrency}", f"--request-count={arguments.requests}"]
    with Server("--no-prefix-caching", *flags) as server:
        run_perf_analyzer(server.url, prompts, arguments.new_tokens, load)
        server.wait_idle()
        generated, cached = server.metric("generated_tokens_total"), server.metric("prefix_cache_hit_tokens_total")
    print(f"Each inference is {arguments.new_tokens} tokens. Generated: {generated:.0f}. Cached: {cached:.0f}.")


if __name__ == "__main__":
    main()
