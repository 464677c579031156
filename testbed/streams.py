"""Seeded streams that run in the background while something else happens to the server."""

import threading
import time
from concurrent.futures import Future
from typing import Any

from bulkhead import Client
from bulkhead.wire import Prompt
from testbed.server import wait_until

Answer = tuple[str, list[int], list[float]]
"""Text, token ids and log probabilities."""


def seeded(seed: int, tokens: int) -> dict[str, Any]:
    sampling = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "return_log_probs": True}
    return {"seed": seed, "max_tokens": tokens, "ignore_eos": True, **sampling}


def undisturbed(client: Client, prompt: Prompt, **options: Any) -> Answer:
    answer = client.generate(prompt, **options)
    return answer.text, answer.token_ids, answer.log_probs


class Background:
    def __init__(self, client: Client, prompt: Prompt, **options: Any) -> None:
        self.arrivals: list[float] = []
        self.tokens = 0
        self._outcome: Future[Answer] = Future()
        threading.Thread(target=self._read, args=(client, prompt, options), daemon=True).start()

    @property
    def done(self) -> bool:
        return self._outcome.done()

    def wait_for(self, tokens: int) -> None:
        """Returns once it has that many, with more to come."""
        wait_until(lambda: self.tokens >= tokens or self.done)
        if self.done:
            raise RuntimeError(f"the stream has ended already, after {self.tokens} tokens: {self._outcome.exception()}")

    def answer(self, seconds: float = 400) -> Answer:
        return self._outcome.result(seconds)

    def _read(self, client: Client, prompt: Prompt, options: dict[str, Any]) -> None:
        text, ids, log_probs = "", [], []
        try:
            for part in client.stream(prompt, **options):
                text, self.tokens = text + part.text, part.num_output_tokens
                ids += part.token_ids
                log_probs += part.log_probs
                self.arrivals.append(time.perf_counter())
            self._outcome.set_result((text, ids, log_probs))
        except Exception as error:
            self._outcome.set_exception(error)
