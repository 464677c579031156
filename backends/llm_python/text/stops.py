"""Finds stop strings in streamed text, holding back whatever could still become one."""

from bisect import bisect_left
from collections.abc import Iterable


class StopMatcher:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops))
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, armed: bool = True) -> str:
        """The text that may go out now. After a match, that is all up to it, and `matched` is set."""
        if not self._stops:
            return piece
        text = self._held + piece
        if armed and piece:
            # The stop that is completed first wins, however the text was cut into pieces; among those, the longest.
            starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
            if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
                _, start, self.matched = min(found)
                self._held = ""
                return text[:start]
        safe = next((start for start in range(len(text)) if self._could_become_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_become_stop(self, tail: str) -> bool:
        place = bisect_left(self._stops, tail)
        return place < len(self._stops) and self._stops[place].startswith(tail)
