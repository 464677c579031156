"""The pool of KV blocks, and the prefix cache: a full block is known by a digest of all tokens up to its end."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def next_digest(previous: bytes, tokens: Sequence[int], images: Iterable[bytes] = ()) -> bytes:
    """A cryptographic hash, so that no prompt can be made to pass for another. `images` start among the tokens."""
    digest = hashlib.sha256(previous + array("i", tokens).tobytes()).digest()
    for image in images:
        digest = hashlib.sha256(b"image" + digest + image).digest()
    return digest


class BlockPool:
    """Each block is held by sequences, idle with contents that may be wanted again, or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so that memory already touched is used first
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def used(self) -> int:
        return self.size - self.free

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            blocks.append(self._by_digest[digest])
        return blocks

    def acquire(self, cached: Sequence[int], fresh: int) -> list[int] | None:
        """Holds the cached blocks and as many fresh ones; or nothing, if there is no room for all."""
        if fresh + sum(block in self._idle for block in cached) > self.free:
            return None
        for block in cached:
            self._idle.pop(block, None)
        blocks = [*cached, *(self._take() for _ in range(fresh))]
        for block in blocks:
            self.holders[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix outlives what follows it
            self.holders[block] -= 1
            if self.holders[block]:
                continue
            if block in self._digest_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        if self._by_digest.setdefault(digest, block) == block:
            self._digest_of[block] = digest

    def forget(self, block: int) -> None:
        """Takes a block out of the cache."""
        if block in self._digest_of:
            del self._by_digest[self._digest_of.pop(block)]
        if block in self._idle:
            del self._idle[block]
            self._blank.append(block)

    def _take(self) -> int:
        if not self._blank:
            self.forget(next(iter(self._idle)))
        return self._blank.pop()
