"""Runs a JSON Lines file of requests. Results are appended as they come, and a second run does only what is missing."""

import fcntl
import hashlib
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec
from rich.progress import MofNCompleteColumn, Progress

from bulkhead.client import Client
from bulkhead.screen import console
from bulkhead.wire import Generation, Prompt
from llm_python.contract.errors import BulkheadError, InvalidRequestError, UnavailableError, quote
from llm_python.contract.options import ALIASES


@dataclass(frozen=True)
class Row:
    number: int  # among the lines that are not blank, from 1
    digest: str
    id: Any
    request: tuple[Prompt, dict[str, Any]] | InvalidRequestError


def read_rows(path: Path, defaults: Mapping[str, Any]) -> list[Row]:
    try:
        lines = [line for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except (OSError, UnicodeError) as error:
        raise InvalidRequestError(f"cannot read {path} as UTF-8 text: {error}") from None
    if not lines:
        raise InvalidRequestError(f"{path} holds no requests")
    return [_row(number, line.strip(), defaults) for number, line in enumerate(lines, 1)]


def _row(number: int, line: str, defaults: Mapping[str, Any]) -> Row:
    try:
        values = json.loads(line)
    except (ValueError, RecursionError) as error:
        return Row(
            number, _digest(line), None, InvalidRequestError(f"the row is {quote(line)}: not valid JSON ({error})")
        )
    digest = _digest(json.dumps([values, defaults], sort_keys=True))
    fields = dict(values) if isinstance(values, dict) else {"prompt": values}
    label = fields.pop("id", None)
    prompts = [fields.pop(key) for key in ("prompt", "messages") if key in fields]
    if len(prompts) != 1:
        return Row(
            number, digest, label, InvalidRequestError(f'the row is {quote(line)}: it needs "prompt" or "messages"')
        )
    return Row(
        number, digest, label, (prompts[0], {ALIASES.get(k, k): v for k, v in (*defaults.items(), *fields.items())})
    )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _result(row: Row, outcome: Generation | BulkheadError) -> bytes:
    record: dict[str, Any] = {"row": row.number} | ({} if row.id is None else {"id": row.id})
    if isinstance(outcome, BulkheadError):
        record |= {"error": outcome.wire().partition(" ")[2], "error_type": outcome.kind}
    else:
        record |= _answer(outcome) | ({"others": list(map(_answer, outcome.others))} if outcome.others else {})
    return json.dumps(record | {"digest": row.digest}, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _answer(answer: Generation) -> dict[str, Any]:
    names = ["text", "finish_reason", "num_input_tokens", "num_output_tokens", "seed"]
    names += ["tokens"] * bool(answer.log_probs) + ["prompt_tokens"] * bool(answer.prompt_tokens)
    return {name: msgspec.to_builtins(getattr(answer, name)) for name in names}


def _finished_rows(output: IO[bytes], rows: list[Row]) -> dict[int, bool]:
    """Whether each row in the output failed. A last line that a kill cut short is removed."""
    try:
        fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InvalidRequestError(f"another run is writing to {output.name}") from None
    digests, finished, end = {row.number: row.digest for row in rows}, {}, 0
    output.seek(0)
    for number, line in enumerate(output, 1):
        try:
            if line.strip():
                record = json.loads(line)
                if digests[record["row"]] != record["digest"]:
                    raise KeyError
                finished[record["row"]] = "error" in record
        except (ValueError, KeyError, TypeError) as error:
            if isinstance(error, ValueError) and not line.endswith(b"\n") and b'{"row": '.startswith(line[:8]):
                output.truncate(end)
                break
            raise InvalidRequestError(
                f"line {number} of {output.name} is not a result of these requests and options; if its row has been "
                "changed, delete the line, and otherwise choose another output"
            ) from None
        end += len(line)
        if not line.endswith(b"\n"):
            output.write(b"\n")
    return finished


def run_file(client: Client, rows: list[Row], output_path: Path | None, concurrency: int) -> int:
    """Returns how many rows have an error for their result."""
    try:
        output = output_path.open("a+b") if output_path else sys.stdout.buffer
    except OSError as error:
        raise InvalidRequestError(f"cannot write to {output_path}: {error.strerror}") from None
    finished = _finished_rows(output, rows) if output_path else {}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    quiet = not console.is_terminal or output.isatty()
    with Progress(*columns, console=console, disable=quiet, redirect_stdout=False) as progress:
        task = progress.add_task("generating", total=len(rows), completed=len(finished))

        def save(row: Row, outcome: Generation | BulkheadError) -> None:
            if isinstance(outcome, UnavailableError):  # not the row's fault, so it stays to be done
                raise UnavailableError(f"{outcome}; {len(finished)} of {len(rows)} rows are done")
            output.write(_result(row, outcome))
            output.flush()
            finished[row.number] = isinstance(outcome, BulkheadError)
            progress.advance(task)

        sent, requests = [], []
        for row in (row for row in rows if row.number not in finished):
            if isinstance(row.request, BulkheadError):
                save(row, row.request)
            else:
                sent.append(row)
                requests.append(row.request)
        for number, outcome in client.as_completed(requests, concurrency):
            save(sent[number], outcome)
    return sum(finished.values())
