"""The few logits of a sequence that its options change: biases, penalties and bans. Each new token costs O(1)."""

from array import array
from collections import defaultdict
from math import inf

from llm_python.contract.jobs import Job


def has_penalties(job: Job) -> bool:
    sampling = job.sampling
    changes = (sampling.presence_penalty, sampling.frequency_penalty, sampling.logit_bias, sampling.bad_word_ids)
    return sampling.repetition_penalty != 1 or any(changes) or bool(job.min_tokens and (job.eos_ids or job.stop_ids))


class Penalties:
    """Each of `ids` has three `terms`: its logit gains the first, is penalised by the second and loses the third."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.ids, self.terms = array("q"), array("f")
        self._place: dict[int, int] = {}
        self._counts: defaultdict[int, int] = defaultdict(int)
        self._seen = len(job.prompt)
        sampling = job.sampling
        for token, bias in sampling.logit_bias.items():
            self.terms[self._terms_of(token)] = bias
        for token in set(job.prompt) if sampling.repetition_penalty != 1 else ():
            self.terms[self._terms_of(token) + 1] = sampling.repetition_penalty
        self._last_tokens: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in sampling.bad_word_ids:
            if len(word) == 1:
                self.terms[self._terms_of(word[0])] = -inf
            else:
                self._last_tokens[word[:-1]].append(word[-1])
        self._lengths = {len(start) for start in self._last_tokens}

    def catch_up(self, tokens: list[int]) -> None:
        sampling = self._job.sampling
        for token in tokens[self._seen :]:
            self._counts[token] += 1
            place = self._terms_of(token)
            self.terms[place + 1] = sampling.repetition_penalty
            self.terms[place + 2] = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
        self._seen = len(tokens)

    def banned_next(self, tokens: list[int]) -> list[int]:
        """Tokens that would complete a bad word, or end the sequence too soon."""
        job = self._job
        banned = [token for n in self._lengths for token in self._last_tokens.get(tuple(tokens[-n:]), ())]
        return [*banned, *job.eos_ids, *job.stop_ids] if len(tokens) - len(job.prompt) < job.min_tokens else banned

    def _terms_of(self, token: int) -> int:
        if token not in self._place:
            self._place[token] = len(self.terms)
            self.ids.append(token)
            self.terms.extend((0, 1, 0))
        return self._place[token]
