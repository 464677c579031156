"""Splits a turn's text into thinking, content and tool calls as it comes. How it is cut into pieces does not matter."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from bulkhead.gateway.openai.turn import END_THINK, THINK, Turn


@dataclass
class CallDelta:
    index: int
    name: str | None  # in a call's first delta
    arguments: str = ""


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class TurnParser:
    """Each state takes what it can of the held text, and says whether it has handed over to another."""

    def __init__(self, turn: Turn) -> None:
        self.calls = 0
        self._held, self._final, self._delta = "", False, Delta()
        states: dict[str, Callable[[], bool]] = {"maybe": self._opening, "begun": self._thought}
        self._state = states.get(turn.thinking, self._content)
        self._trimming = turn.thinking == "begun"  # of the newlines that follow a thinking tag
        self._heads = turn.calling.heads() if turn.calling else {}
        self._first_heads: dict[str, str] = {}
        self._only_at_start = bool(turn.calling and turn.calling.format.bare)
        if turn.calling:
            form = turn.calling.format
            openings = [form.marker + lead for lead in form.leads] + [""] * form.bare
            self._first_heads = {opening + head: name for opening in openings for head, name in self._heads.items()}
        self._depth, self._in_string, self._escaped = 0, False, False

    def push(self, text: str, final: bool) -> Delta:
        self._held, self._final, self._delta = self._held + text, final, Delta()
        while self._state():
            pass
        return self._delta

    def _opening(self) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._trimming = start[len(THINK) :], True
            return self._enter(self._thought)
        return (self._final or not THINK.startswith(start)) and self._enter(self._content)

    def _thought(self) -> bool:
        text, end = self._until([END_THINK])
        self._delta.reasoning += text
        self._trimming |= bool(end)
        return bool(end) and self._enter(self._content)

    def _content(self) -> bool:
        self._trim()
        if self._only_at_start and not any(
            self._held.startswith(head[: len(self._held)]) for head in self._first_heads
        ):
            self._first_heads = {}
        text, head = self._until(self._first_heads)
        self._delta.content += text
        return head is not None and self._begin_call(self._first_heads[head])

    def _between_calls(self) -> bool:
        _, head = self._until(self._heads)  # the grammar allows only the format's own punctuation here
        return head is not None and self._begin_call(self._heads[head])

    def _begin_call(self, name: str) -> bool:
        self._delta.calls.append(CallDelta(self.calls, name))
        self.calls += 1
        return self._enter(self._arguments)

    def _arguments(self) -> bool:
        end = next((place for place, character in enumerate(self._held, 1) if self._closes(character)), None)
        text, self._held = self._held[:end], self._held[end:] if end else ""
        if text and not self._delta.calls:
            self._delta.calls.append(CallDelta(self.calls - 1, None))
        if text:
            self._delta.calls[-1].arguments += text
        return end is not None and self._enter(self._between_calls)

    def _closes(self, character: str) -> bool:
        if self._escaped or (self._in_string and character == "\\"):
            self._escaped = not self._escaped
        elif character == '"':
            self._in_string = not self._in_string
        elif not self._in_string and character in "{}":
            self._depth += 1 if character == "{" else -1
            return self._depth == 0
        return False

    def _until(self, ends: Collection[str]) -> tuple[str, str | None]:
        """The text before the first of the ends, and that end. Without one, what may yet become one stays held."""
        self._trim()
        held = self._held
        if found := [(place, end) for end in ends if (place := held.find(end)) >= 0]:
            place, end = min(found)
            self._held = held[place + len(end) :]
            return held[:place], end
        starts = range(max(0, len(held) - max(map(len, ends), default=0)), 0 if self._final else len(held))
        safe = next((start for start in starts if any(end.startswith(held[start:]) for end in ends)), len(held))
        self._held = held[safe:]
        return held[:safe], None

    def _trim(self) -> None:
        if self._trimming:
            self._held = self._held.lstrip("\n")
            self._trimming = not self._held

    def _enter(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True
