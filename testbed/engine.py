"""The engine without Triton: in this process at one rank, or in real workers at any number."""

import contextlib
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from llm_python.contract.channel import private_folder
from llm_python.contract.jobs import Job, Token, Update
from llm_python.contract.settings import Settings
from llm_python.models.resolve import resolve
from llm_python.supervisor.setup import decide_setup
from llm_python.supervisor.supervisor import Supervisor, Totals
from llm_python.worker.device import claim_device
from llm_python.worker.loop import StepLoop
from llm_python.worker.ranks import RankGroup
from llm_python.worker.runner import Runner


def _by_sequence(updates: Iterable[Update], sequences: Iterable[int]) -> list[list[Token]]:
    """Each sequence's scored prompt tokens, if it asked for them, and then its output."""
    tokens: dict[int, list[Token]] = defaultdict(list)
    for update in updates:
        if update.error:
            raise RuntimeError(update.error)
        tokens[update.sequence] += update.prompt + update.tokens
    return [tokens[sequence] for sequence in sequences]


class LocalEngine:
    def __init__(self, model_id: str | Path, **values: Any) -> None:
        settings = Settings(model_id=str(model_id), **{"device": "cpu", "max_batch_total_tokens": 4096} | values)
        setup = decide_setup(settings, resolve(settings.model_id, None, refresh=False))
        with torch.inference_mode():
            self.runner = Runner(setup, RankGroup(0, 1, "", claim_device(setup, 0), lambda: None), lambda _: None)
        self.loop = StepLoop(self.runner, lambda _: None)
        self.totals = Totals()

    def run(self, jobs: Sequence[Job]) -> list[list[Token]]:
        for number, job in enumerate(jobs):
            self.loop.submit(number, job)
        updates = []
        with torch.inference_mode():
            while self.loop.busy:
                updates += self.loop.step()
        load = self.loop.scheduler.load()
        self.totals.preemptions += load.preemptions
        self.totals.draft_tokens += load.drafted
        self.totals.accepted_draft_tokens += load.accepted
        self.totals.prefix_cache_hit_tokens += sum(update.cached_tokens or 0 for update in updates)
        return _by_sequence(updates, range(len(jobs)))


class WorkerEngine:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.totals = supervisor, supervisor.totals

    def run(self, jobs: Sequence[Job]) -> list[list[Token]]:
        sequences, updates = self.supervisor.open(list(jobs)), []
        while self.supervisor.journal:
            updates += self.supervisor.poll()
            self.supervisor.fleet.inbox.socket.poll(20)
        return _by_sequence(updates, sequences)


@contextlib.contextmanager
def engine(model_id: str | Path, ranks: int, **values: Any) -> Iterator[LocalEngine | WorkerEngine]:
    if ranks == 1:
        yield LocalEngine(model_id, **values)
        return
    with contextlib.ExitStack() as cleanup:
        folder = private_folder()
        cleanup.callback(shutil.rmtree, folder)
        values = {"device": "cpu", "max_batch_total_tokens": 4096} | values
        supervisor = Supervisor(Settings(model_id=str(model_id), num_shard=ranks, **values), folder)
        cleanup.callback(supervisor.fleet.close)
        if supervisor.fleet.setup.replaced_ops:
            raise RuntimeError(f"kernels failed their trial: {supervisor.fleet.setup.replaced_ops}")
        yield WorkerEngine(supervisor)
