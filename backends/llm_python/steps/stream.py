"""One open request of the LLM: gathers its tokens, and sends them on in chunks."""

import secrets
import time

from llm_python.contract.errors import BulkheadError
from llm_python.contract.jobs import Job, Update
from llm_python.steps.answer import Answer
from llm_python.steps.envelopes import Chunk, Row, Ticket
from llm_python.steps.timeline import Timeline
from llm_python.steps.triton import Responder

_LOST_RECEIPT_SECONDS = 5
_FULL_CHUNK = 8  # tokens


class Stream:
    """Only one chunk at a time is on its way through postprocessing, so under load tokens merge rather than queue."""

    def __init__(
        self,
        responder: Responder,
        rows: list[Row],
        jobs: list[Job],
        ticket: Ticket | None,
        refusal: BulkheadError | None = None,
    ) -> None:
        self.key = secrets.randbits(63)
        self.responder, self.jobs, self.ticket, self.refusal = responder, jobs, ticket, refusal
        self.open: dict[int, int] = {}  # the supervisor's number of each unfinished sequence, by its index here
        self.opened_at = self._sent_at = time.monotonic()
        self.awaits_receipt = False
        self._rows = rows
        self._traceparent = rows[0].traceparent if rows else None
        self._hurried = any(row.hurried for row in rows)
        self._direct = None if ticket else Answer(rows, None)
        self._unsent: dict[int, Update] = {}
        self._urgent = False

    def timeline(self, index: int) -> Timeline:
        return Timeline(self.opened_at, len(self.jobs[index].prompt), self._traceparent)

    def add(self, index: int, update: Update) -> None:
        merged = self._unsent.setdefault(index, Update(index))
        merged.tokens += update.tokens
        merged.finish, merged.error = update.finish, update.error
        if update.cached_tokens is not None:
            merged.cached_tokens, merged.prompt = update.cached_tokens, update.prompt
            self._urgent = self._hurried

    def is_due(self, now: float, interval: float, interval_when_full: float, heartbeat: float) -> bool:
        """A first token and the end go at once."""
        waited = now - self._sent_at
        if not self.open:
            return True
        if self.awaits_receipt:
            return waited > _LOST_RECEIPT_SECONDS
        if waited >= interval_when_full and any(len(update.tokens) >= _FULL_CHUNK for update in self._unsent.values()):
            interval = interval_when_full
        return self._urgent or waited >= (interval if self._unsent and self._hurried else heartbeat)

    def send(self, now: float, side_url: str) -> None:
        updates, self._unsent = list(self._unsent.values()), {}
        self._sent_at, self._urgent = now, False
        if self._direct is None:
            # An error travels as data: an error response would overtake the chunks before it.
            responses = [Chunk(self.key, side_url, self._rows, updates).to_tensor()]
            self._rows, self.awaits_receipt = [], True
        elif self.responder.is_cancelled():
            self.responder.finish()
            return
        else:
            responses, _ = self._direct.add(updates)
        if not self.open:
            self.responder.finish(responses, self._direct.error if self._direct else None)
            return
        for response in responses:
            self.responder.send(response)
