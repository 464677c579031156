"""A job in progress."""

from array import array

from llm_python.contract.jobs import FinishReason, Job, Token


class Sequence:
    def __init__(self, number: int, job: Job) -> None:
        self.number = number
        self.job = job
        self.tokens = job.prompt + job.resume_ids
        self.sampling = 0  # tokens that follow those, which the device has yet to tell
        self.draw = 0  # where the latest of them stands among its step's draws
        self.computed = 0  # positions whose keys and values are cached, or will be by a step under way
        self.blocks = array("i")
        self.digests: list[bytes] = []
        self.published = 0  # blocks that the prefix cache has been told of
        self.scored = 0  # prompt positions whose next token has been scored
        self.prompt_scores: list[Token] = []
        self.cached_tokens: int | None = None
        self.trusts_cache = True
        self.borrowed = False  # whether it has read blocks that others filled, or stood beside drafts
        self.spelling = ""  # this and the next two are the drafter's
        self.guess: list[int] = []
        self.matched = 0
        self.admitted_at = 0.0
        self.answered = False
        self.closed = False

    @property
    def known(self) -> int:
        return len(self.tokens) + self.sampling

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def unscored(self) -> range:
        """The prompt's positions that still have to be computed for their logits."""
        return range(self.scored, len(self.job.prompt) - 1 if self.job.score_prompt else 0)

    def finish_reason(self) -> FinishReason | None:
        if self.tokens[-1] in self.job.eos_ids:
            return "eos"
        if self.tokens[-1] in self.job.stop_ids:
            return "stop"
        return "length" if self.generated == self.job.max_tokens else None
