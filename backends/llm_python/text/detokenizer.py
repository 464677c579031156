"""Turns tokens into text as they come, in constant time each, holding back characters that are not whole yet."""

from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer

CONTEXT_TOKENS = 8
_UNFINISHED = "\ufffd"
_LONGEST_WINDOW = 48


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special = frozenset(i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special)
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self.spell = lru_cache(maxsize=2**16)(self._spell)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def _spell(self, token: int) -> str:
        """How a token reads in the middle of a text, where its leading space is kept."""
        return self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded in a window that starts a little before it."""

    def __init__(self, vocabulary: Vocabulary, context: Sequence[int], skip_special: bool) -> None:
        self._decode = vocabulary.decode
        self._skipped = vocabulary.special if skip_special else frozenset()
        self._window = [token for token in context if token not in self._skipped]
        while self._decode(self._window).startswith(_UNFINISHED):
            del self._window[0]
        self._settled = len(self._window)  # tokens of the window whose text is all out
        self._released = len(self._decode(self._window).rstrip(_UNFINISHED))  # characters of the window's text

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_UNFINISHED)
        if len(whole) == len(text):
            return self._slide(text, self._settled, held=0)
        if len(self._window) > _LONGEST_WINDOW:  # a long run of invalid bytes: only the last can still become whole
            return self._slide(text, len(self._window) - 4, held=1)
        fresh, self._released = whole[self._released :], max(self._released, len(whole))
        return fresh

    def flush(self) -> str:
        """What was held back, at the end of a sequence."""
        return self._slide(self._decode(self._window), self._settled, held=0)

    def _slide(self, text: str, dropped: int, held: int) -> str:
        fresh = text[self._released : len(text) - held]
        del self._window[:dropped]
        self._settled, self._released = len(self._window), len(self._decode(self._window)) - held
        return fresh
