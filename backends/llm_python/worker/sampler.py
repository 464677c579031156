"""Draws the next token of every sequence in a step, each by its own options, without waiting for the device."""

import hashlib
import struct
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from bulkhead_kernels.ops import Draw, Ops
from llm_python.contract.jobs import Job, Token
from llm_python.engine.sequence import Sequence
from llm_python.worker.batch import upload
from llm_python.worker.penalties import Penalties, has_penalties
from llm_python.worker.steering import Steering

_LOWEST = float(np.finfo(np.float32).min)


def noise_key(seed: int, index: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<QQQ", seed, index, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def looks_back(job: Job) -> bool:
    """Whether the choice of a token depends on those before it, other than through the logits."""
    return has_penalties(job) or job.sampling.watermark or job.grammar is not None


class Drawn:
    """Tokens on their way to the host, with log probabilities for the rows that want them."""

    def __init__(self, ids: Tensor, scores: tuple[Tensor, ...], alternatives: dict[int, int]) -> None:
        self.ids = ids
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in (ids, *scores)]
        self._alternatives = alternatives
        self._copied = torch.cuda.current_stream().record_event() if ids.is_cuda else None

    def arrived(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def wait(self) -> list[Token]:
        if self._copied:
            self._copied.synchronize()
        ids, *scores = (copy.tolist() for copy in self._copies)
        tokens = [Token(token) for token in ids]
        for place, (row, count) in enumerate(self._alternatives.items()):
            log_prob, top_ids, top_values = (score[place] for score in scores)
            tokens[row] = Token(ids[row], log_prob, tuple(zip(top_ids[:count], top_values, strict=False)))
        return tokens


class Sampler:
    def __init__(self, ops: Ops, vocabulary: int, steering: Steering) -> None:
        self._ops, self._vocabulary, self._steering = ops, vocabulary, steering
        self._penalties: WeakKeyDictionary[Sequence, Penalties] = WeakKeyDictionary()

    def sample(self, logits: Tensor, sequences: list[Sequence], ahead: list[int] | None = None) -> Drawn:
        """A row draws its sequence's next token; or, unless its job `looks_back`, the one so many `ahead` of that."""
        options = [sequence.job.sampling for sequence in sequences]
        filters = [(o.temperature, o.top_p, o.min_p, o.typical_p) for o in options]
        keys = [
            (o.top_k, noise_key(o.seed, s.job.index, len(s.tokens) + skipped))
            for o, s, skipped in zip(options, sequences, ahead or [0] * len(options), strict=True)
        ]
        temperature, top_p, min_p, typical_p = upload(list(zip(*filters, strict=True)), np.float32, logits.device)
        top_k, key = upload(list(zip(*keys, strict=True)), np.int64, logits.device)

        alternatives = {row: option.top_logprobs for row, option in enumerate(options) if option.log_probs}
        steered = self._steering.apply(logits, sequences)
        changed = self._penalise(steered, sequences)
        ids = self._ops.sample(steered, self._vocabulary, Draw(temperature, top_k, top_p, min_p, typical_p, key))
        if alternatives and changed:
            steered.view(-1)[changed[0]] = changed[1]  # log probabilities are the model's own
        return self._with_scores(logits, ids, alternatives)

    def score(self, logits: Tensor, rows: list[tuple[Sequence, int]]) -> Drawn:
        """The log probabilities of prompt tokens."""
        ids = upload([token for _, token in rows], np.int64, logits.device)
        return self._with_scores(logits, ids, {i: row[0].job.sampling.top_logprobs for i, row in enumerate(rows)})

    def _with_scores(self, logits: Tensor, ids: Tensor, alternatives: dict[int, int]) -> Drawn:
        if not alternatives:
            return Drawn(ids, (), {})
        chosen = ids.clamp(min=0)
        if len(alternatives) < len(ids):
            rows = upload(list(alternatives), np.int64, logits.device)
            logits, chosen = logits[rows], chosen[rows]
        log_probs, top_ids, top_values = self._ops.log_probs(
            logits, self._vocabulary, chosen, max(alternatives.values())
        )
        finite = [values.nan_to_num(_LOWEST, neginf=_LOWEST) for values in (log_probs, top_values)]  # as JSON needs
        return Drawn(ids, (finite[0], top_ids, finite[1]), alternatives)

    def _penalise(self, logits: Tensor, sequences: list[Sequence]) -> tuple[Tensor, Tensor] | None:
        """Changes the logits in place; returns where, and what stood there."""
        places, terms, bans = [], [], []
        for row, sequence in enumerate(sequences):
            if not has_penalties(sequence.job):
                continue
            if sequence not in self._penalties:
                self._penalties[sequence] = Penalties(sequence.job)
            penalties, origin = self._penalties[sequence], row * logits.shape[1]
            penalties.catch_up(sequence.tokens)
            places.append(np.array(penalties.ids, np.int64) + origin)
            terms.append(np.array(penalties.terms, np.float32))
            bans += [origin + token for token in penalties.banned_next(sequence.tokens)]
        if not places:
            return None
        flat = logits.view(-1)
        changed = upload(np.concatenate([*places, np.array(bans, np.int64)]), np.int64, logits.device)
        bias, penalty, loss = upload(np.concatenate(terms), np.float32, logits.device).view(-1, 3).T
        originals = flat[changed]
        biased = originals[: len(bias)] + bias
        flat[changed[: len(bias)]] = torch.where(biased > 0, biased / penalty, biased * penalty) - loss
        flat.index_fill_(0, changed[len(bias) :], -torch.inf)
        return changed, originals
