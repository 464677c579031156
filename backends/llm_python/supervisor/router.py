"""Chooses a replica for each sequence: the one that has seen most of its prompt, unless that one is much busier."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence

_SPAN = 32
_SPANS_COMPARED = 256
_SPANS_REMEMBERED = 2**15
_SLACK = 4


class Router:
    """It guesses what each cache holds from what it has sent there. A wrong guess costs only time."""

    def __init__(self) -> None:
        self._seen: defaultdict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def choose(self, prompt: Sequence[int], loads: Mapping[int, int]) -> int:
        """`loads` holds the open sequences of each replica that is serving."""
        marks = [0]
        for end in range(_SPAN, min(len(prompt), _SPAN * _SPANS_COMPARED) + 1, _SPAN):
            marks.append(hash((marks[-1], *prompt[end - _SPAN : end])))
        least = min(loads.values())
        willing = [replica for replica, load in loads.items() if load <= least + max(_SLACK, least // 2)]
        held = {replica: sum(mark in self._seen[replica] for mark in marks[1:]) for replica in willing}
        # A small share of the prompt, such as a common system message, is not worth an uneven load.
        chosen = max(willing, key=lambda r: (held[r] * (4 * held[r] >= len(marks) - 1), -loads[r], -len(self._seen[r])))
        seen = self._seen[chosen]
        for mark in reversed(marks[1:]):
            seen[mark] = None
            seen.move_to_end(mark)
        while len(seen) > _SPANS_REMEMBERED:
            seen.popitem(last=False)
        return chosen

    def forget(self, replica: int) -> None:
        self._seen.pop(replica, None)
