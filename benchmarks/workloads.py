"""The workloads that speed is measured on. Prompts are natural text, and no two runs share a prefix."""

import random
from dataclasses import dataclass

from testbed.server import ROOT

SAMPLING = {"temperature": 0.8, "top_p": 0.95}
"""Greedy text from a small model loops, which would flatter any server that drafts."""

_WORDS = (ROOT / "LICENSE").read_text().split()
_TOKENS_PER_WORD = 1.3


@dataclass(frozen=True)
class Workload:
    streams: int
    prompt_tokens: int
    new_tokens: int
    common_tokens: int = 0

    def prompts(self, chance: random.Random) -> list[str]:
        common = passage(self.common_tokens, chance) if self.common_tokens else ""
        return [common + passage(self.prompt_tokens, chance) for _ in range(self.streams)]


def passage(tokens: int, chance: random.Random) -> str:
    """About that many tokens, after a number that no cache has seen."""
    words = int((tokens - 10) / _TOKENS_PER_WORD)
    first = chance.randrange(len(_WORDS))
    return f"{chance.randrange(10**8)}. " + " ".join(_WORDS[(first + i) % len(_WORDS)] for i in range(words))


WORKLOADS = {
    "single": Workload(1, 130, 128),
    "batch": Workload(32, 130, 128),
    "long": Workload(4, 1550, 32),
    "shared": Workload(16, 35, 64, common_tokens=1050),
}
