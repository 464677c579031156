"""What the launcher shows: progress, the backend's notices, and a summary. The rest of the log waits for a failure."""

import json
import re
from collections import deque
from datetime import datetime

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from llm_python.contract.events import parse_event

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)

# Triton's chatter and tables, and its complaints on a machine without a GPU.
_NOISE = re.compile(
    r"$|I\d{4} |\+-|\| (?!.*UNAVAILABLE)|Signal \(\d+\)|([WE]\d{4} |Error: ).*(CUDA|cuda|pinned|NVML|DCGM|GPU metrics)"
)


class Screen:
    def __init__(self, verbose: bool = False, as_json: bool = False) -> None:
        self._as_json = as_json
        self._live = console.is_terminal and not as_json
        self.error: str | None = None
        self._verbose = verbose
        self._recent: deque[str] = deque(maxlen=30)
        self.summary: dict[str, str] = {}
        self._serving = False
        self._stage = ""
        columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
        self._progress = Progress(*columns, console=console, transient=True, disable=not self._live)
        self._task = self._progress.add_task("", total=None)

    def progress(self, text: str) -> None:
        stage, _, detail = text.partition(": ")
        if stage != self._stage:
            self._progress.remove_task(self._task)
            self._task = self._progress.add_task(text, total=None)
            if not self._live:
                self._say("progress", stage, f"{stage}...")
        self._stage = stage
        self._progress.start()
        if detail.endswith("%"):
            self._progress.update(self._task, total=100, completed=int(detail[:-1]))
        self._progress.update(self._task, description=text)

    def notice(self, text: str, **fields: object) -> None:
        self._say("notice", text, f"{datetime.now():%H:%M:%S} {text}", **fields)

    def fail(self, text: str) -> None:
        self._say("error", text, f"error: {text}")

    def read(self, line: str) -> None:
        """Takes a line of the backend's or of Triton's."""
        match parse_event(line):
            case ("progress", text):
                self.progress(text)
            case ("notice", text):
                self.notice(text)
            case ("error", text):
                self.error = self.error or text
            case ("summary", text):
                name, _, value = text.partition(": ")
                self.summary[name] = value
            case _:
                if not self._verbose and _NOISE.match(line):
                    return
                if self._verbose or self._serving:
                    self._say("triton", line, line)
                else:
                    self._recent.append(line)

    def show_summary(self, more: dict[str, str]) -> None:
        self.close()
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold")
        for name, value in (self.summary | more).items():
            table.add_row(name, value)
        if self._as_json:
            self._say("summary", "ready", "", **self.summary | more)
        else:
            console.print(table, soft_wrap=False)
        self._serving = True

    def failure(self, otherwise: str) -> str:
        """The cause of a failed start: the backend's own word, or else the end of the log."""
        return self.error or "\n".join([otherwise, *self._recent])

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.live.stop()

    def _say(self, kind: str, message: str, plain: str, **fields: object) -> None:
        record = {"time": datetime.now().astimezone().isoformat(), "kind": kind, "message": message, **fields}
        console.print(json.dumps(record) if self._as_json else plain)
