"""When things happened to one sequence, for metrics and traces. Moments are those of the monotonic clock."""

from dataclasses import dataclass

from llm_python.contract.jobs import Update


@dataclass
class Timeline:
    opened_at: float
    prompt_tokens: int
    traceparent: str | None
    admitted_at: float = 0
    first_token_at: float = 0
    tokens: int = 0
    cached_tokens: int = 0

    def note(self, update: Update, now: float) -> None:
        if update.tokens and not self.tokens:
            self.admitted_at, self.first_token_at = max(now - update.prefill_seconds, self.opened_at), now
            self.cached_tokens = update.cached_tokens or 0
        self.tokens += len(update.tokens)

    def phases(self, ended_at: float) -> dict[str, tuple[float, float]]:
        """The start and end of each. Until its first token, a sequence is taken to be queued."""
        if not self.tokens:
            return {"queue": (self.opened_at, ended_at)}
        return {
            "queue": (self.opened_at, self.admitted_at),
            "prefill": (self.admitted_at, self.first_token_at),
            "decode": (self.first_token_at, ended_at),
        }
