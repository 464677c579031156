"""Guesses a sequence's next tokens from where its last few stood before, in the prompt or the output.

A draft is only ever checked against what is sampled, so it changes no answer. It is worth a row of the step when that
raises the tokens expected for the step's time. The chances are learnt from every guess, drafted or not.
"""

from collections.abc import Collection

from llm_python.engine.sequence import Sequence

_MATCH_LENGTHS = (48, 24, 12, 6, 3, 2, 1)
_LONGEST_MATCH = _MATCH_LENGTHS[0]
_TRUST, _MEMORY = 10, 500
"""The first estimate of a chance counts as this many guesses, and a later one as no more than that."""
_CHEAP_COST, _FULL_COST = 0.4, 0.75
"""The time of `cheap_rows` more rows, in plain steps: below that many rows, and above."""


class _Chance:
    """That the next token is guessed right, after a match of some length."""

    def __init__(self, length: int, greedy: bool) -> None:
        self.value, self._guesses = length / (length + (1 if greedy else 4)), _TRUST

    def learn(self, right: bool) -> None:
        self._guesses = min(self._guesses + 1, _MEMORY)
        self.value += (right - self.value) / self._guesses


def _chances_by_length(greedy: bool) -> dict[int, _Chance]:
    """The lengths from one of _MATCH_LENGTHS to the next share a chance, so that it is learnt sooner."""
    shared = [(length, _Chance(length, greedy)) for length in _MATCH_LENGTHS]
    return {n: next(chance for length, chance in shared if length <= n) for n in range(1, _LONGEST_MATCH + 1)}


class Drafter:
    def __init__(self, longest: int, cheap_rows: int, most_rows: int) -> None:
        """Up to `cheap_rows`, a step waits for its weights, and one more row costs little."""
        self._longest, self._cheap_rows, self._most_rows = longest, cheap_rows, most_rows
        self._chances = {greedy: _chances_by_length(greedy) for greedy in (False, True)}

    def propose(self, sequences: Collection[Sequence]) -> dict[int, list[int]]:
        """Drafts by sequence number, for a step in which all of these decode."""
        if not self._longest or len(sequences) >= self._cheap_rows:
            return {}
        bids = sorted((bid for sequence in sequences for bid in self._bids(sequence)), key=lambda bid: -bid[0])
        drafts: dict[int, list[int]] = {}
        tokens, time = float(len(sequences)), 1.0  # that the step is expected to give, and to take
        for rows, (chance, number, token) in enumerate(bids, len(sequences)):
            cost = (_CHEAP_COST if rows < self._cheap_rows else _FULL_COST) / self._cheap_rows
            if chance / cost < tokens / time or rows >= self._most_rows:
                break
            tokens, time = tokens + chance, time + cost
            drafts.setdefault(number, []).append(token)
        return drafts

    def learn(self, sequence: Sequence, token: int) -> None:
        if sequence.guess:
            right = sequence.guess[0] == token
            self._chances[not sequence.job.sampling.temperature][sequence.matched].learn(right)
            sequence.guess, sequence.matched = sequence.guess[1:] * right, min(sequence.matched + 1, _LONGEST_MATCH)

    def _bids(self, sequence: Sequence) -> list[tuple[float, int, int]]:
        """Each guessed token, after the chance that it and all before it are right."""
        if not sequence.trusts_cache:
            return []
        # With a character for each token, the string search does the work.
        text = sequence.spelling = sequence.spelling + "".join(map(chr, sequence.tokens[len(sequence.spelling) :]))
        found = ((text.rfind(text[-n:], 0, -1), n) for n in _MATCH_LENGTHS if n < len(text))
        start, length = next(((start, n) for start, n in found if start >= 0), (-1, 0))
        room = min(self._longest, sequence.job.max_tokens - sequence.generated - 1)
        following = sequence.tokens[start + length : start + length + room] if length else []
        sequence.guess, sequence.matched = (following * room)[:room], length  # a match that is near repeats
        bids, chance, chances = [], 1.0, self._chances[not sequence.job.sampling.temperature]
        for offset, token in enumerate(sequence.guess):
            chance *= chances[min(length + offset, _LONGEST_MATCH)].value
            if chance < _CHEAP_COST / self._cheap_rows:  # no row costs so little
                break
            bids.append((chance, sequence.number, token))
        return bids
