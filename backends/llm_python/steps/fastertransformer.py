"""FasterTransformer's tensors: read as the ensemble's by preprocessing, and written by postprocessing."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_python.contract.errors import InvalidRequestError, quote
from llm_python.contract.jobs import Update
from llm_python.contract.limits import MAX_PARAMETER_BYTES
from llm_python.contract.options import Options, parse_options
from llm_python.contract.results import Details
from llm_python.contract.tensors import FASTERTRANSFORMER_INPUTS, FASTERTRANSFORMER_PREFIX
from llm_python.steps.answer import Answer, Outputs
from llm_python.steps.envelopes import Row, strings
from llm_python.steps.request import read_cell
from llm_python.text.detokenizer import Vocabulary

_OPTIONS = {
    "INPUT_1": "max_tokens",
    "INPUT_2": "bad_words",
    "INPUT_3": "stop_words",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "len_penalty": "length_penalty",
    "random_seed": "seed",
    "is_return_log_probs": "return_log_probs",
}
_WORD_LISTS = ("INPUT_2", "INPUT_3")


def is_used_by(tensors: Iterable[str]) -> bool:
    return any(name.startswith(FASTERTRANSFORMER_PREFIX) for name in tensors)


def read_rows(inputs: Mapping[str, NDArray[Any]], parameters: Mapping[str, Any]) -> list[tuple[bytes, Options]]:
    tensors = {name: inputs.get(FASTERTRANSFORMER_PREFIX + name) for name in FASTERTRANSFORMER_INPUTS}
    size = sum(len(line) for name in _WORD_LISTS for line in inputs[FASTERTRANSFORMER_PREFIX + name].flat)
    if size > MAX_PARAMETER_BYTES:
        raise InvalidRequestError(f"INPUT_2 and INPUT_3 are {size} bytes: the limit is {MAX_PARAMETER_BYTES}")
    rows = []
    for row, (text,) in enumerate(inputs["text_input"]):
        given = {name: read_cell(name, array[row, 0]) for name, array in tensors.items() if array is not None}
        if rate := given.pop("beam_search_diversity_rate", 0):
            raise InvalidRequestError(f"beam_search_diversity_rate is {rate}: only 0 is accepted, without beam search")
        for name in _WORD_LISTS:
            given[name] = _words(name, given[name])
        start_id = given.pop("start_id", None)
        if not text and start_id is not None:
            text, given["prompt_format"] = b"[%d]" % start_id, "ids"
        values = {"seed": 0} | {_OPTIONS.get(name, name): value for name, value in given.items()}
        try:
            options = parse_options([values, parameters, {"stream": False}])  # so that the prompt is passed on
        except InvalidRequestError as error:
            raise error.in_terms_of(_OPTIONS) from None
        greedy = not (options.top_k or options.top_p)
        rows.append((text, options.model_copy(update={"temperature": 0.0}) if greedy else options))
    return rows


def _words(name: str, line: str) -> list[str]:
    try:
        return next(csv.reader([line]))
    except csv.Error:
        raise InvalidRequestError(f"{name} is {quote(line)}: it should be one short line of CSV") from None


class CumulativeAnswer(Answer):
    """Every response has all the rows, each from the start of its prompt."""

    def __init__(self, rows: Sequence[Row], vocabulary: Vocabulary) -> None:
        options = [Options.model_validate_json(row.options) for row in rows]
        streamed = [given.model_copy(update={"stream": True, "details": True}).to_json() for given in options]
        super().__init__(
            [msgspec.structs.replace(row, echo="", options=text) for row, text in zip(rows, streamed, strict=True)],
            vocabulary,
        )
        self._texts = [row.echo for row in rows]
        self._prompt_lengths = np.array([[row.prompt_length] for row in rows], np.uint32)
        self._counts = np.zeros_like(self._prompt_lengths)
        self._log_probs = np.zeros((len(rows), 1, max(given.max_tokens or 0 for given in options)), np.float32)
        self._shows_log_probs = any(given.return_log_probs for given in options)

    def add(self, updates: Sequence[Update]) -> tuple[list[Outputs], list[int]]:
        increments, stopped = super().add(updates)
        for increment in increments:
            row = increment["batch_index"].item() if "batch_index" in increment else 0
            details = msgspec.json.decode(increment["details"][0], type=Details)
            self._texts[row] += increment["text_output"][0].decode() + (details.stop_string or "")
            log_probs = [token.log_prob or 0 for token in details.tokens]
            self._log_probs[row, 0, self._counts[row, 0] : details.num_output_tokens] = log_probs
            self._counts[row] = details.num_output_tokens
        if not increments:
            return [], stopped
        outputs = {"OUTPUT_0": strings(self._texts), "sequence_length": self._prompt_lengths + self._counts}
        if self._shows_log_probs:
            outputs |= {"cum_log_probs": self._log_probs.sum(-1), "output_log_probs": self._log_probs.copy()}
        return [{FASTERTRANSFORMER_PREFIX + name: array for name, array in outputs.items()}], stopped
