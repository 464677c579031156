"""The middle step: token ids in, token ids out. It checks requests and hands them to the thread that runs them."""

import contextlib
import os
import shutil
import threading
import traceback
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import msgspec
from numpy.typing import NDArray

from llm_python.contract.admission import admit, check_whole, too_long
from llm_python.contract.channel import private_folder
from llm_python.contract.errors import BulkheadError, InvalidRequestError
from llm_python.contract.events import announce
from llm_python.contract.jobs import Job
from llm_python.contract.options import Options
from llm_python.contract.settings import Settings
from llm_python.steps.envelopes import Row, Ticket
from llm_python.steps.info import describe
from llm_python.steps.metrics import Metrics
from llm_python.steps.request import read_options
from llm_python.steps.stream import Stream
from llm_python.steps.switchboard import Switchboard
from llm_python.steps.triton import Request, Responder, inputs_of, parameters_of, starting
from llm_python.supervisor.supervisor import Supervisor
from llm_python.text.detokenizer import CONTEXT_TOKENS

_TEXT_OPTIONS = ("stop_words", "bad_words")


class Llm:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        with starting(arguments) as settings:
            started: Future[Switchboard] = Future()
            self._thread = threading.Thread(
                target=_serve, args=(settings, arguments["model_name"], started), daemon=True
            )
            self._thread.start()
            self._switchboard = started.result()
        for name, value in self._switchboard.supervisor.summary().items():
            announce("summary", f"{name}: {value}")

    def execute(self, requests: list[Request]) -> None:
        for request in requests:
            responder = Responder(request)
            with responder.guard():
                inputs = inputs_of(request)
                ticket = msgspec.msgpack.decode(inputs["ticket"][0, 0], type=Ticket) if "ticket" in inputs else None
                try:
                    rows, jobs = ([], []) if ticket and ticket.probe else self._admit(request, inputs, ticket)
                    stream = Stream(responder, rows, jobs, ticket)
                except (
                    BulkheadError
                ) as error:  # it goes the same way, so that preprocessing hears that its ticket is used
                    stream = Stream(responder, [], [], ticket, refusal=error)
                self._switchboard.hand_over(stream)

    def is_ready(self) -> bool:
        """Triton asks from release 26.03."""
        return self._switchboard.supervisor.health.state == "ready"

    def finalize(self) -> None:
        self._switchboard.hand_over(None)
        self._thread.join()

    def _admit(
        self, request: Request, inputs: Mapping[str, NDArray[Any]], ticket: Ticket | None
    ) -> tuple[list[Row], list[Job]]:
        limits, prompts = self._switchboard.supervisor.limits, inputs["input_ids"]
        lengths = (
            inputs["input_lengths"][:, 0].tolist() if "input_lengths" in inputs else [prompts.shape[1]] * len(prompts)
        )
        parameters = {} if ticket else parameters_of(request)  # preprocessing has merged them already
        rows, admitted = [], []
        for number, options in enumerate(read_options(inputs, parameters, len(prompts))):
            length = lengths[number]
            if not 0 <= length <= prompts.shape[1]:
                raise InvalidRequestError(f"input_lengths is {length}: input_ids has {prompts.shape[1]} columns")
            kept = min(length, options.truncate or length)
            if kept > limits.max_input_tokens:
                raise too_long(kept, limits)
            options = options if ticket else _for_direct_call(options)
            jobs = admit(prompts[number, length - kept : length].tolist(), options, limits)
            admitted.append((options, jobs))
            prompt, echo = jobs[-1].prompt, ticket.echoes[number] if ticket else ""
            ends, hurried = (prompt[0], prompt[-CONTEXT_TOKENS:]), options.stream or bool(options.stop_words)
            rows.append(Row(options.to_json(), echo, kept, *ends, jobs[-1].sampling.seed, hurried, options.traceparent))
        check_whole(admitted)
        return rows, [job for _, jobs in admitted for job in jobs]


def _for_direct_call(options: Options) -> Options:
    for name in _TEXT_OPTIONS:
        if getattr(options, name):
            raise InvalidRequestError(f"{name} needs text, which this model does not see; call the ensemble")
    return options if "stream" in options.model_fields_set else options.model_copy(update={"stream": True})


def _serve(settings: Settings, name: str, started: "Future[Switchboard]") -> None:
    """Workers die with the thread that starts them, so this one does all of it."""
    with contextlib.ExitStack() as cleanup:
        try:
            folder = private_folder()
            cleanup.callback(shutil.rmtree, folder)
            supervisor = Supervisor(settings, folder)
            cleanup.callback(supervisor.fleet.close)
            metrics = cleanup.enter_context(contextlib.closing(Metrics(name, settings)))
            switchboard = Switchboard(supervisor, folder, metrics, describe(supervisor, settings))
        except Exception as error:
            cleanup.close()
            started.set_exception(error)
            return
        started.set_result(switchboard)
        try:
            switchboard.run()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # a dead stub is noticed; a live one without this thread would leave every request hanging
