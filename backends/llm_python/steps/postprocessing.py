"""The last step: chunks of tokens in, text out. It is also the only step that can see a client leave."""

import time
from collections import OrderedDict
from collections.abc import Mapping

import msgspec

from llm_python.contract.channel import ReturnPaths
from llm_python.contract.resolver import resolve_model
from llm_python.steps import fastertransformer
from llm_python.steps.answer import Answer
from llm_python.steps.envelopes import SIDE_SOCKET, Chunk, Receipt, strings
from llm_python.steps.triton import Request, Responder, inputs_of, starting
from llm_python.text.detokenizer import Vocabulary
from llm_python.text.record import read_tokenizer

_FORGET_SECONDS = 600
"""A live stream has heartbeats, so one this quiet has lost its LLM."""


class Postprocessing:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        with starting(arguments) as settings:
            self._vocabulary = Vocabulary(read_tokenizer(resolve_model(settings)))
        self._answers: OrderedDict[int, tuple[Answer, float]] = OrderedDict()  # the quietest first
        self._side = ReturnPaths(SIDE_SOCKET)
        self._decoder = msgspec.msgpack.Decoder(Chunk)

    def execute(self, requests: list[Request]) -> None:
        for request in requests:
            responder = Responder(request)
            with responder.guard():
                chunk = self._decoder.decode(inputs_of(request)["chunk"].tobytes())
                if chunk.reply:
                    responder.finish([{"text_output": strings([""]), "details": strings([chunk.reply])}])
                    continue
                receipt = Receipt(chunk.key, abandoned=True)
                try:
                    receipt = self._answer(chunk, request, responder) or receipt
                finally:
                    self._side.send(chunk.side_url, receipt)
        while self._answers and next(iter(self._answers.values()))[1] < time.monotonic() - _FORGET_SECONDS:
            self._answers.popitem(last=False)

    def _answer(self, chunk: Chunk, request: Request, responder: Responder) -> Receipt | None:
        """None if the stream is over."""
        answer, _ = self._answers.pop(chunk.key, (None, 0))
        if chunk.rows:
            cumulative = fastertransformer.is_used_by(request.requested_output_names())
            answer = (fastertransformer.CumulativeAnswer if cumulative else Answer)(chunk.rows, self._vocabulary)
        if answer is None or responder.is_cancelled():
            responder.finish()
            return None
        responses, stopped = answer.add(chunk.updates)
        responder.finish(responses, answer.error)
        if answer.done:
            return None
        self._answers[chunk.key] = answer, time.monotonic()
        return Receipt(chunk.key, stopped)
