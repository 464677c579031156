"""Turns a stream's chunks into the responses that its client asked for."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_python.contract.jobs import FinishReason, Token, Update
from llm_python.contract.options import Options
from llm_python.contract.results import Details, TokenDetail
from llm_python.steps.envelopes import Row, strings
from llm_python.text.detokenizer import CONTEXT_TOKENS, Detokenizer, Vocabulary
from llm_python.text.stops import StopMatcher

Outputs = dict[str, NDArray[Any]]


class _Transcript:
    """One sequence: what has come and has not been sent. Without a vocabulary there is no text."""

    def __init__(self, row: Row, options: Options, vocabulary: Vocabulary | None, batch_index: int, index: int) -> None:
        self.row, self.options, self.batch_index, self.index = row, options, batch_index, index
        self._vocabulary = vocabulary
        context = [] if options.prompt_format == "messages" else row.last_ids
        # The end of an earlier try is replayed, so that the same text is held back as it was then.
        skipped = max(0, len(options.resume_ids) - 4 * max(map(len, options.stop_words), default=0) - CONTEXT_TOKENS)
        context = [*context, *options.resume_ids[:skipped]][-CONTEXT_TOKENS:]
        self._detokenizer = vocabulary and Detokenizer(vocabulary, context, options.skip_special_tokens)
        self._stops = StopMatcher(options.stop_words)
        self.text: list[str] = []
        self.tokens: list[tuple[Token, str]] = []
        self._prompt: list[Token] = []
        self.count, self._cached, self.log_prob = skipped, 0, 0.0
        self.finish: FinishReason | None = None
        for token in options.resume_ids[skipped:]:
            self._push(Token(token), silent=False)
        self.clear()
        self.text.append(row.echo)

    def add(self, update: Update) -> None:
        """The engine runs ahead of a stop string, so what follows one is dropped."""
        if update.cached_tokens is not None:
            self._cached = update.cached_tokens
            self._prompt = (
                [Token(self.row.first_id), *update.prompt] if self.options.prompt_logprobs and not self.index else []
            )
        for number, token in enumerate(update.tokens, 1):
            if not self.finish:
                self._push(token, silent=number == len(update.tokens) and update.finish in ("eos", "stop"))
        if update.finish and not self.finish:
            self.text.append(self._stops.push(self._detokenizer.flush() if self._detokenizer else ""))
            self.text.append(self._stops.flush())
            self.finish = "stop" if self._stops.matched else update.finish

    def details(self) -> Details:
        return Details(
            tokens=[self._detail(token, text) for token, text in self.tokens],
            seed=self.row.seed,
            num_input_tokens=self.row.prompt_length,
            num_output_tokens=self.count,
            cached_tokens=self._cached,
            prompt=[self._detail(token) for token in self._prompt],
            finish_reason=self.finish,
            stop_string=self._stops.matched,
        )

    def clear(self) -> None:
        self.text, self.tokens, self._prompt = [], [], []

    def _push(self, token: Token, silent: bool) -> None:
        self.count += 1
        self.log_prob += token.log_prob or 0
        piece = "" if silent or not self._detokenizer else self._detokenizer.push(token.id)
        self.tokens.append((token, piece))
        self.text.append(self._stops.push(piece, armed=self.count >= self.options.min_tokens))
        if self._stops.matched:
            self.finish = "stop"

    def _detail(self, token: Token, text: str | None = None) -> TokenDetail:
        special = bool(self._vocabulary and token.id in self._vocabulary.special)
        if self._vocabulary and (text is None or special):
            text = self._vocabulary.spell(token.id)
        return TokenDetail(
            token.id, text or "", token.log_prob, special, [self._detail(Token(*top)) for top in token.top]
        )


class Answer:
    def __init__(self, rows: Sequence[Row], vocabulary: Vocabulary | None) -> None:
        self._has_text = vocabulary is not None
        self._rows: list[list[_Transcript]] = []
        for batch_index, row in enumerate(rows):
            options = Options.model_validate_json(row.options)
            indexes = range(options.num_return_sequences)
            self._rows.append([_Transcript(row, options, vocabulary, batch_index, index) for index in indexes])
        self._sequences = [transcript for row in self._rows for transcript in row]
        self._open = set(range(len(self._sequences)))
        self.error: str | None = None  # one sequence's error ends them all

    @property
    def done(self) -> bool:
        return not self._open or self.error is not None

    def add(self, updates: Sequence[Update]) -> tuple[list[Outputs], list[int]]:
        """The responses to send, and the sequences that a stop string has just ended."""
        responses, stopped = [], []
        for update in (update for update in updates if update.sequence in self._open):
            transcript = self._sequences[update.sequence]
            transcript.add(update)
            options, row = transcript.options, self._rows[transcript.batch_index]
            if transcript.finish:
                self._open.remove(update.sequence)
                stopped += [] if update.finish else [update.sequence]
            if not options.stream:
                responses += [self._outputs(row)] if all(sibling.finish for sibling in row) else []
            elif transcript.finish or any(transcript.text) or (transcript.tokens and self._shows_tokens(options)):
                responses.append(self._outputs([transcript]))
        if self._open:  # an error past a stop string matters only if it has ended other sequences too
            self.error = next((update.error for update in updates if update.error), None)
        return responses, stopped

    def _shows_tokens(self, options: Options) -> bool:
        return options.return_output_ids or options.return_log_probs or options.wants_details or not self._has_text

    def _outputs(self, parts: list[_Transcript]) -> Outputs:
        """Every tensor has one entry for each of the sequences."""
        options, outputs = parts[0].options, {}

        def column(values: list[Any], dtype: type = np.int32) -> NDArray[Any]:
            return np.array(values, dtype)[:, None]

        def padded(rows: list[list[Any]], fill: float, dtype: type) -> NDArray[Any]:
            longest = max(map(len, rows))
            return np.array([row + [fill] * (longest - len(row)) for row in rows], dtype)

        if self._has_text:
            outputs["text_output"] = strings(["".join(part.text) for part in parts])
        if parts[0].finish:
            outputs["finish_reason"] = strings([str(part.finish) for part in parts])
        if options.return_output_ids or options.return_log_probs or not self._has_text:
            outputs["output_ids"] = padded([[t.id for t, _ in part.tokens] for part in parts], options.pad_id, np.int32)
        if options.return_log_probs:
            outputs["output_log_probs"] = padded(
                [[t.log_prob for t, _ in part.tokens] for part in parts], 0, np.float32
            )
            outputs["cum_log_probs"] = column([part.log_prob for part in parts], np.float32)
        if len(self._sequences) > 1:
            outputs["batch_index"] = column([part.batch_index for part in parts])
            outputs["sequence_index"] = column([part.index for part in parts])
        if options.return_num_input_tokens:
            outputs["num_input_tokens"] = column([part.row.prompt_length for part in parts])
        if options.return_num_output_tokens:
            outputs["num_output_tokens"] = column([part.count for part in parts])
        if options.wants_details:
            outputs["details"] = strings([msgspec.json.encode(part.details()) for part in parts])
        for part in parts:
            part.clear()
        return outputs
