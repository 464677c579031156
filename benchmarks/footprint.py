"""A second start's time, the memory of all processes with the KV pool full, and the processor time used when idle."""

import random
import re
import time
from pathlib import Path

from bulkhead.bench.workloads import passage
from llm_python.contract.resolver import resolve_model
from llm_python.contract.settings import Settings
from llm_python.models.architecture import read_architecture
from testbed.server import Server

_IDLE_SECONDS = 20


def main() -> None:
    with Server():
        pass
    began = time.perf_counter()
    with Server() as server:
        server.client.generate("Hello", max_tokens=1)
        print(f"second start, to the first token: {time.perf_counter() - began:.1f} s")

        pool = re.search(r"(\d+) tokens, ([\d.]+) GB", server.log)
        assert pool
        chance = random.Random(0)
        prompts = [passage(250, chance) for _ in range(int(pool[1]) // 200)]
        server.client.generate_batch(prompts, max_tokens=4)
        server.client.chat([{"role": "user", "content": "Hello"}], max_tokens=4)
        used = server.memory() / 1e9
        files = read_architecture(str(resolve_model(Settings()))).files
        checkpoint, kv = sum(Path(file).stat().st_size for file in files) / 1e9, float(pool[2])
        print(f"PSS of {len(server.processes())} processes: {used:.2f} GB")
        print(
            f"beyond the checkpoint's {checkpoint:.2f} GB and the pool's {kv:.2f} GB: {used - checkpoint - kv:.2f} GB"
        )

        time.sleep(2)
        before = server.busy_seconds()
        time.sleep(_IDLE_SECONDS)
        print(f"idle: {(server.busy_seconds() - before) / _IDLE_SECONDS:.2%} of a core")


if __name__ == "__main__":
    main()
