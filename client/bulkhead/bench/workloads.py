"""What a load test sends. Prompts are text and code from Python's own library, and no two runs share a prefix."""

import functools
import importlib
import inspect
import itertools
import random
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from bulkhead.batch_file import read_rows
from llm_python.contract.errors import InvalidRequestError

Body = dict[str, Any]
"""A request to /completions or, if it has messages, to /chat/completions."""

SAMPLING = {"temperature": 0.8, "top_p": 0.95}
"""Greedy text from a small model loops, which would flatter any server that drafts."""

_TOKENS_PER_WORD = 1.3


@functools.cache
def _words() -> list[str]:
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = (text for text in paragraphs if len(text) > 200 and text[0].isalpha() and text.count('"') < 4)
    return " ".join(dict.fromkeys(prose)).split()


@functools.cache
def _functions() -> list[str]:
    """Those of about 180 tokens."""
    names = ("shutil", "statistics", "base64", "difflib", "heapq", "calendar", "ipaddress", "urllib.parse")
    modules = {name: vars(importlib.import_module(name)).values() for name in names}
    own = (
        item
        for name, items in modules.items()
        for item in items
        if inspect.isfunction(item) and item.__module__ == name
    )
    sources = dict.fromkeys(map(inspect.getsource, own))
    return [source for source in sources if 600 < len(source) < 800]


def passage(tokens: int, chance: random.Random) -> str:
    """About that many tokens, after a number that no cache has seen."""
    words = _words()
    first, count = chance.randrange(len(words)), int((tokens - 10) / _TOKENS_PER_WORD)
    return f"{chance.randrange(10**8)}. " + " ".join(words[(first + i) % len(words)] for i in range(count))


@dataclass(frozen=True)
class Prose:
    streams: int
    prompt_tokens: int
    new_tokens: int
    common_tokens: int = 0
    chats = False

    def bodies(self, count: int, chance: random.Random) -> list[Body]:
        common = passage(self.common_tokens, chance) if self.common_tokens else ""
        options = {"max_tokens": self.new_tokens, "ignore_eos": True, **SAMPLING}
        return [{"prompt": common + passage(self.prompt_tokens, chance), **options} for _ in range(count)]


@dataclass(frozen=True)
class Edit:
    """A function that is to be written again."""

    streams: int = 1
    chats = False

    def bodies(self, count: int, chance: random.Random) -> list[Body]:
        prompts = (
            f"# Version {chance.randrange(10**8)}\n{source}\n# The same function again:\n{source.partition('(')[0]}("
            for source in chance.choices(_functions(), k=count)
        )
        return [{"prompt": prompt, "max_tokens": 128, "ignore_eos": True, "temperature": 0} for prompt in prompts]


class UsersFile:
    """The rows of a JSON Lines file, as `bulkhead generate` reads them, in turn."""

    streams = 1

    def __init__(self, path: Path) -> None:
        bodies = []
        for row in read_rows(path, {}):
            if isinstance(row.request, InvalidRequestError):
                raise InvalidRequestError(f"row {row.number} of {path}: {row.request}")
            prompt, options = row.request
            is_chat = isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt)
            named = {"stop" if name == "stop_words" else name: value for name, value in options.items()}
            bodies.append({"messages" if is_chat else "prompt": prompt, **named})
        self.chats = "messages" in bodies[0]
        self._bodies = itertools.cycle(bodies)

    def bodies(self, count: int, chance: random.Random) -> list[Body]:
        return list(itertools.islice(self._bodies, count))


Workload = Prose | Edit | UsersFile

WORKLOADS: dict[str, Prose | Edit] = {
    "single": Prose(1, 130, 128),
    "batch": Prose(32, 130, 128),
    "long": Prose(4, 1550, 32),
    "shared": Prose(16, 35, 64, common_tokens=1050),
    "edit": Edit(),
}
